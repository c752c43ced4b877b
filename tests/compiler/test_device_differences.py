"""Where torch behaves differently on CUDA, imitated on the CPU from a reading of its source."""

import contextlib
import functools
from unittest import mock

import pytest
import torch
from torch import Tensor, distributed, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import manifold_opt as mo
from manifold_opt.compiler import PlainRecurrences, as_when_recorded
from manifold_opt.compiler.translation.rules import RULES
from manifold_opt.compiler.translation.rules.table import Rule
from manifold_opt.driver.groups import Ranks
from manifold_opt.helpers.trees import leaves

from ..support.manifold_examples import assert_near
from ..support.problems import normal

aten = torch.ops.aten
PLANE, X0 = mo.Euclidean(3, 4), normal(3, 4)


def logistic(x):
    return x.square().sum() - F.logsigmoid(x).sum()


def assert_solves_as_eager(backend):
    mo.clear_cache()
    solve = mo.compile(mo.trust_regions, PLANE, logistic, None, X0, backend=backend, strict=True)
    expected = mo.trust_regions(PLANE, logistic, x0=X0, backend="eager")
    assert_near(solve().history.cost, expected.history.cost, 1e-12)
    return [call.op for call in solve.explain().callbacks]


class NoLogSigmoidBuffer(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is aten.log_sigmoid_forward.default:
            return func(*args)[0], args[0].new_empty(0)
        if func is aten.log_sigmoid_backward.default:
            return args[0] * torch.sigmoid(-args[1])
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("backend", ["replay", "native"])
def test_a_result_that_is_empty_on_cuda(backend):
    with NoLogSigmoidBuffer():
        assert "log_sigmoid_forward" not in assert_solves_as_eager(backend)


@pytest.mark.parametrize(
    "results",
    [
        lambda out, x: x,
        lambda out, x: (x, x, x),
        lambda out, x: (x, x.view(x.window.narrow(0, 0, 2))),
        lambda out, x: (x, x.expand((2, 3, 4))),
    ],
    ids=["too few", "too many", "too short", "an axis too many"],
)
def test_an_op_stays_a_call_if_its_rule_does_not_fit(results):
    with mock.patch.dict(RULES, log_sigmoid_forward=Rule(results, "floats")):
        assert "log_sigmoid_forward" in assert_solves_as_eager("native")
    mo.clear_cache()


def test_normalisations_are_recorded_without_cudnn():
    seen = []

    class Watcher(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func in (F.batch_norm, F.instance_norm):
                seen.append(torch.backends.cudnn.enabled)
            return func(*args, **kwargs or {})

    with Watcher(), as_when_recorded():
        F.instance_norm(F.batch_norm(normal(2, 3, 4), None, None, training=True))
    assert (seen, torch.backends.cudnn.enabled) == ([False, False], True)


class OnCudnn(TorchFunctionMode):
    """Tensors say that they are on CUDA, and it is an error to reach cuDNN or a fused cell."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func == Tensor.is_cuda.__get__:
            return True
        name = getattr(func, "__name__", "")
        assert name not in ("lstm", "gru", "rnn_tanh", "rnn_relu", "lstm_cell", "gru_cell")
        return func(*args, **kwargs or {})


@contextlib.contextmanager
def on_cudnn():
    with (
        mock.patch("torch.backends.cudnn.is_acceptable", return_value=True),
        mock.patch("torch.cuda.device_of", side_effect=AssertionError("it flattens the weights")),
        OnCudnn(),
    ):
        yield


LAYERS = {
    "lstm": nn.LSTM,
    "projected lstm": functools.partial(nn.LSTM, proj_size=2),
    "gru": nn.GRU,
    "tanh": nn.RNN,
    "relu": functools.partial(nn.RNN, nonlinearity="relu"),
}
OPTIONS = [
    {},
    {"bias": False, "batch_first": True},
    {"num_layers": 2, "bidirectional": True},
    {"num_layers": 3, "dropout": 0.5},
]
INPUTS = {
    "batch": lambda x: x,
    "one sequence": lambda x: x[0],
    "packed": lambda x: pack_padded_sequence(x, [2, 5, 1, 2], enforce_sorted=False),
}


def assert_same_in_plain_ops(module, *inputs):
    def results():
        torch.manual_seed(0)
        outputs = [x for x in leaves(module(*inputs)) if isinstance(x, Tensor) and x.requires_grad]
        total = sum(x.sin().sum() for x in outputs)
        return outputs, torch.autograd.grad(total, list(module.parameters()))

    expected = results()
    with on_cudnn(), PlainRecurrences():
        found = results()
    assert_near(found, expected, 1e-12)


@pytest.mark.parametrize("form", INPUTS)
@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("layer", LAYERS)
def test_a_recurrent_layer_in_plain_ops(layer, options, form):
    module, x = LAYERS[layer](2, 3, **options).double(), INPUTS[form](normal(5, 4, 2))
    assert_same_in_plain_ops(module, x)
    with torch.no_grad():
        _, state = module(x)
    assert_same_in_plain_ops(module.eval(), x, state)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("cell", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_a_recurrent_cell_in_plain_ops(cell, bias):
    module, x = cell(2, 3, bias).double(), normal(4, 2)
    with torch.no_grad():
        state = module(x)
    assert_same_in_plain_ops(module, x, state)


@pytest.mark.parametrize("backend", ["eager", "replay"])
@pytest.mark.parametrize("layer", ["lstm", "gru", "tanh"])
def test_a_recurrent_layer_is_fitted_without_cudnn(layer, backend):
    def fit(context):
        torch.manual_seed(0)
        model, x = LAYERS[layer](2, 2).double().eval(), normal(3, 4, 2)

        def loss():
            model.flatten_parameters()
            return (model(x)[0] - x).square().sum()

        options = {"backend": backend, "strict": True, "max_iterations": 3}
        with context:
            return mo.fit(model, loss, solver=mo.trust_regions, **options)

    expected, result = fit(contextlib.nullcontext()), fit(on_cudnn())
    assert_near(result.history.cost, expected.history.cost, 1e-9)


def test_objects_travel_by_the_device_of_the_start():
    current, seen, second = [], [], torch.device("cuda", 1)

    @contextlib.contextmanager
    def selecting(device):
        current.append(device)
        yield
        current.pop()

    def collective(*_, **__):
        seen.extend(current)

    group = mock.Mock(distributed.ProcessGroup, **{"rank.return_value": 0, "size.return_value": 1})
    with (
        mock.patch("torch.cuda.device", selecting),
        mock.patch("torch.distributed.all_gather_object", collective),
        mock.patch("torch.distributed.broadcast_object_list", collective),
    ):
        Ranks(group, None, second).gathered(1)
        Ranks(group, None, second).from_first(int)
        Ranks(group, {"part": mock.Mock(Tensor, device=second)}).from_first(int)
        Ranks(group, torch.zeros(1), second).gathered(1)
    assert seen == [second] * 3
