"""Derivatives that are written from stencils are those of torch's engine."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint

import manifold_opt as mo
from manifold_opt.compiler import differentiate
from manifold_opt.compiler.trace import backward

from ...support.problems import normal
from ...support.programs import Compiled
from ...support.random_costs import RandomCost
from ...support.sampling import one_in

W, DATA = 0.4 * normal(4, 4, seed=1), normal(6, 3, 4, seed=2)
FROZEN = normal(4, seed=3).requires_grad_()


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """Of the engine, and of the method that runs a node."""
    counts = {"engine": 0, "stencils": 0}

    def count(owner, name, key):
        function = getattr(owner, name)

        def counted(*args, **kwargs):
            counts[key] += 1
            return function(*args, **kwargs)

        monkeypatch.setattr(owner, name, counted)

    monkeypatch.setattr(backward, "LONG_COST", 0)
    count(backward, "pull_back", "engine")
    count(backward._Backward, "_record", "stencils")
    return counts


def derivatives_of(cost):
    def derivatives(x, v):
        x = x.detach().requires_grad_()
        value = cost(x.clone())
        gradient, product = differentiate(value, [x], twice=True)
        return [t.detach() for t in (value, *gradient, *product([v]))]

    return derivatives


def compare(cost, start, point, direction, calls, tolerance=1e-10):
    """Gives how often the recording has called the engine."""
    derivatives = derivatives_of(cost)
    compiled = Compiled(derivatives, [start, direction])
    by_engine = calls["engine"]
    actual, expected = compiled.run_on("replay", [point, direction]), derivatives(point, direction)
    for a, b in zip(actual, expected, strict=True):
        size = b.abs().sum().item() + 1
        torch.testing.assert_close(a, b, rtol=0, atol=tolerance * size)
    return by_engine


def compare_loop(step, calls, steps=6):
    def cost(x):
        h = x[0]
        for i in range(steps):
            h = step(h, x[1 + i % 6], i % 6)
        return h.square().sum()

    return compare(cost, *(normal(7, 3, 4, seed=seed) for seed in (4, 5, 6)), calls)


def same_or_other_operand(h, w, i):
    return (h * (h if i % 2 else w)).sin() + (h * (h.detach() if i % 3 else h)).cos()


def numbers_that_change(h, w, i):
    return (h.sin() + 2) ** (2, 3, 2, 0.5, 2, 3)[i] * (0.0, 0.1, -0.0, 0.2, 0.1, 1)[i] + w * h.cos()


def windows_of_one_tensor(h, w, i):
    return h.tanh() + w[i % 3] * w[(2 * i) % 3] * h[:, i % 4, None]


def written_views(h, w, i):
    y, z, u = h @ W + w, h + w, h - w
    y[i % 3].tanh_()
    z[:, 1:3] *= w[:, :2]
    return y + z.sin() + u.view(-1).relu_().view(3, 4).sin()


def written_after_use(h, w, i):
    y = h * w
    return y.sigmoid_() + h if i % 2 else y.sigmoid() + h


def constant_masks(h, w, i):
    y = h.clone()
    y[DATA[i] > 0] = (w * h)[DATA[i] > 0].sin()
    return y.tanh()


def complex_and_mixed_dtypes(h, w, i):
    z = torch.complex(h, w)
    return (z.conj() * z.sin()).imag.tanh() * DATA[i, 0].float() + torch.view_as_real(z)[..., i % 2]


def lazy_signs(h, w, i):
    z = torch.complex(h, w)
    return h.sin() + (z[i % 3].conj() * z[1]).imag.sin() + (z.conj().imag[i % 3] * z.real[1]).sin()


def foreach_then_constants(h, w, i):
    torch._foreach_mul_([y := h * w], 0.1 * (i + 1))
    return (y + DATA[i] * 2).sin()


def packed_sequences(h, w, i):
    packed = pack_padded_sequence((h * w)[:, :3], [3, 3, 1] if i % 2 else [3, 2, 2]).data
    return h.sin() + packed.sin() @ DATA.flatten()[:7]


def other_leaves(h, w, i):
    return (h * FROZEN + FROZEN.sin() * w).tanh()


def inner_derivative(h, w, i):
    (slope,) = torch.autograd.grad((h * w).sin().sum(), h, create_graph=True)
    return h + 0.3 * slope


def several_results(h, w, i):
    first, _, last = (h * w).unbind()
    return h.sin() * first + (h.sort(1).values if i % 2 else h.max(0).values) * last.tanh()


@pytest.mark.parametrize(
    "step",
    [
        *(same_or_other_operand, numbers_that_change, windows_of_one_tensor, written_views),
        *(written_after_use, constant_masks, complex_and_mixed_dtypes, other_leaves),
        *(inner_derivative, several_results, lazy_signs, foreach_then_constants, packed_sequences),
    ],
)
def test_steps_that_are_nearly_alike_keep_their_own_derivatives(step, calls):
    assert compare_loop(step, calls) == 0


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, cotangent: -cotangent)


def hooked(h, w, i):
    (y := h * w).register_hook(lambda cotangent: (i + 1) * cotangent)
    return y.sin()


def hooked_node(h, w, i):
    (y := h * w).grad_fn.register_prehook(lambda cotangents: tuple(2 * c for c in cotangents))
    return y.sin()


def custom(h, w, i):
    return Reversed.apply(h * w).sin()


def checkpointed(h, w, i):
    return checkpoint(lambda h: (h * w).sin(), h, use_reentrant=False, preserve_rng_state=False)


@pytest.mark.parametrize("step", [hooked, hooked_node, custom, checkpointed])
def test_hooks_and_custom_functions_go_to_the_engine(step, calls):
    assert compare_loop(step, calls) == 2


def test_no_op_is_asked_for_the_gradient_of_fixed_weights(calls):
    kernel = normal(3, 3, 1, seed=7).requires_grad_()
    assert compare_loop(lambda h, w, i: F.conv1d(h * w, kernel).sin(), calls) == 2


def test_a_saved_tensor_that_only_a_later_step_overwrites_is_refused():
    def cost(x):
        for i in range(4):
            x = x.exp().mul_(0.1) if i == 1 else x.exp() * 0.1
        return x.sum()

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        mo.compile(mo.trust_regions, mo.Euclidean(3), cost, check=False)


def test_a_cotangent_that_has_no_complex_view_is_refused():
    def cost(x):
        pairs = torch.view_as_real(torch.complex(x, x.sin())).flatten()
        return torch.cat([x[:1], pairs]).square().sum()

    with pytest.raises(RuntimeError, match="divisible by 2"):
        Compiled(derivatives_of(cost), [W[0], W[1]])


def test_a_missing_second_derivative_is_reported():
    def cost(x):
        return sum(F.multi_margin_loss(x[None] * i, torch.tensor([0])) for i in (1, 2))

    with pytest.warns(mo.SlowPathWarning, match="cannot be had from autograd"):
        mo.compile(mo.trust_regions, mo.Sphere(3), cost, backend="replay", check=False)


def test_a_longer_loop_runs_no_more_nodes(calls):
    counts = []
    for steps in (18, 36):
        calls["stencils"] = 0
        compare_loop(lambda h, w, i: h + 0.1 * (h @ W * w).tanh(), calls, steps)
        counts.append(calls["stencils"])
    assert counts[0] == counts[1] > 0


@one_in(4)
@pytest.mark.filterwarnings("ignore:.*(0-D tensors|degrees of freedom):UserWarning")
@pytest.mark.parametrize("first", range(0, 200, 25))
def test_repeats_of_random_costs(first, calls):
    by_engine = 0
    for drawn in map(RandomCost, range(first, first + 25)):
        start, direction = (torch.stack([x, x, x]) for x in (drawn.start, drawn.direction))
        point = torch.stack([drawn.point, 1.001 * drawn.point, 0.999 * drawn.point])
        calls["engine"] = 0
        by_engine += bool(
            compare(
                lambda x, f=drawn.value: sum(map(f, x)),
                start,
                point,
                direction,
                calls,
                drawn.tolerance,
            )
        )
    assert by_engine <= 2
