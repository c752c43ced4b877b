"""Every call of torch's private API, and all that we assume of torch's own Python source.

Look here first when a new release of torch breaks something. Other files of the compiler name
ATen operators, private ones included, but call no private function.
"""

import contextlib
import heapq
from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.utils import _python_dispatch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from ..helpers.frames import is_inside, torch_caller

# These write to their running statistics, though their schemas do not say so.
_UNDECLARED_WRITES = dict.fromkeys(
    ["native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"], (3, 4)
)

_UNDECLARED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}

_NEVER_DRAW = {"_scaled_dot_product_flash_attention_for_cpu"}  # it refuses dropout

_SHAPED_BY_SHAPES = {torch.Tag.pointwise, torch.Tag.core, torch.Tag.view_copy, torch.Tag.generated}

METADATA_QUERIES = frozenset(
    {"dense_dim", "sparse_dim", "is_same_size", "is_pinned"}
    | {"_fused_sdp_choice", "_use_cudnn_ctc_loss", "_use_miopen_ctc_loss"}
)
"""Operators that return a Python value, but look at no entry of a tensor."""

AUTOGRAD_PROPERTIES = frozenset(
    getattr(Tensor, name).__get__
    for name in ("grad", "grad_fn", "is_leaf", "requires_grad", "_base")
)
"""The getters by which code can tell whether it runs under autograd."""

# Most of these read their flag by `if x.all()`, which no mode can tell from a user's own branch.
_VALIDATORS = {
    "torch.distributions.distribution.Distribution.__init__",
    "torch.distributions.distribution.Distribution._validate_sample",
    "torch.distributions.constraints._Symmetric.check",
    "torch.distributions.constraints._PositiveSemidefinite.check",
    "torch.distributions.constraints._PositiveDefinite.check",
    "torch.distributions.continuous_bernoulli.ContinuousBernoulli.__init__",
    "torch.distributions.geometric.Geometric.__init__",
    "torch.distributions.wishart.Wishart.__init__",
    "torch.nn.functional.gaussian_nll_loss",
}


@dataclass(frozen=True, eq=False)
class Operator:
    """What the schema of one ATen overload says."""

    function: Callable[..., Any]
    any_overload: Callable[..., Any]
    namespace: str
    name: str
    takes_number: dict[int | str, bool]  # by position and by name: data, and not a size or an axis
    written: tuple[int | str, ...]
    out_names: tuple[str, ...]
    is_view: bool
    is_random: bool
    is_pointwise: bool
    has_dynamic_shape: bool
    has_shape_rule: bool  # whether torch can tell its results' shapes without its arguments' values


_operators: dict[int, Operator] = {}


def operator_of(overload: Any) -> Operator:
    if (known := _operators.get(id(overload))) is None:
        known = _operators[id(overload)] = _describe(overload)
    return known


def _describe(overload: Any) -> Operator:
    schema, tags = overload._schema, overload.tags
    namespace, name = schema.name.split("::")
    takes_number: dict[int | str, bool] = {}
    written: list[int | str] = list(_UNDECLARED_WRITES.get(name, ()))
    for position, argument in enumerate(schema.arguments):
        kind = str(argument.type).removeprefix("Optional[").removesuffix("]")
        takes_number[position] = takes_number[argument.name] = kind in ("number", "float", "Tensor")
        if argument.alias_info is not None and argument.alias_info.is_write:
            written.append(argument.name if argument.kwarg_only else position)
    return Operator(
        function=overload,
        any_overload=overload.overloadpacket,
        namespace=namespace,
        name=name,
        takes_number=takes_number,
        written=tuple(written),
        out_names=tuple(argument.name for argument in schema.arguments if argument.is_out),
        is_view=overload.is_view or torch.Tag.inplace_view in tags or name in _UNDECLARED_VIEWS,
        is_random=torch.Tag.nondeterministic_seeded in tags and name not in _NEVER_DRAW,
        is_pointwise=torch.Tag.pointwise in tags,
        has_dynamic_shape=torch.Tag.dynamic_output_shape in tags,
        has_shape_rule=_has_shape_rule(overload),
    )


def _has_shape_rule(overload: Any) -> bool:
    if not overload._schema.returns or not _SHAPED_BY_SHAPES.isdisjoint(overload.tags):
        return True
    try:
        return bool(torch._C._dispatch_has_kernel_for_dispatch_key(overload.name(), "Meta"))
    except RuntimeError:  # the dispatcher does not know it
        return False


class Interceptor(TorchDispatchMode):
    """Hands every ATen call, those of autograd included, to `handle`."""

    def __init__(self, handle: Callable[[Operator, Sequence[Any], dict[str, Any]], Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._handle = handle

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True would import Dynamo, which takes over a second

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        # Or else a function mode would see, and slow down, each of the handler's own calls.
        with torch._C.DisableTorchFunction():
            return self._handle(operator_of(func), args, kwargs or {})


def is_validating() -> bool:
    """Whether the call being handled comes from a function of torch's that checks its arguments.

    A validator that is not listed counts as any other code that reads a value, which is safe.
    """
    return torch_caller() in _VALIDATORS


def is_flattening_weights() -> bool:
    """Whether the call being handled comes from a recurrent layer that prepares for cuDNN."""
    return is_inside(torch.nn.RNNBase.flatten_parameters)


def is_in_custom_forward() -> bool:
    """Whether an `autograd.Function` runs its forward, which turns off both modes of autograd."""
    return not (torch.is_grad_enabled() or torch._C._is_fwd_grad_enabled())


def is_plain(tensor: Tensor) -> bool:
    """Whether torch's own kernels compute with `tensor`, and no subclass does."""
    dispatch: object = type(tensor).__torch_dispatch__
    return dispatch is Tensor.__torch_dispatch__ and not (tensor.is_nested or tensor.is_quantized)


def unwrap(tensor: Tensor) -> Tensor:
    """The tensor beneath the wrappers of `torch.func` transforms."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def without_sign_flags(tensor: Tensor) -> Tensor:
    """The numbers in the tensor's memory, before any lazy conjugation or negation."""
    return with_sign_flags(tensor, tensor.is_conj(), tensor.is_neg())


def abandon_pool(device: torch.device, pool: Any) -> None:
    """Stop allocating from the pool of a capture that has failed."""
    torch._C._cuda_endAllocateToPool(device.index, pool)
    torch._C._cuda_releasePool(device.index, pool)


def compile_with_inductor(
    function: Callable[..., Sequence[Tensor]], examples: Sequence[Tensor]
) -> Callable[..., Sequence[Tensor]]:
    """Through inductor's cache on disk, but without Dynamo's guards and its limit on recompiles."""
    from torch._inductor import standalone_compile
    from torch.fx.experimental.proxy_tensor import make_fx

    with torch.no_grad():
        graph = make_fx(function, tracing_mode="fake")(*examples)
        return standalone_compile(graph, list(examples), dynamic_shapes="from_example_inputs")


def _autograd_nodes(output: Tensor) -> Iterator[Any]:
    with torch._C.DisableTorchFunction():
        pending = [output.grad_fn]
    seen = set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            yield node
            pending += [parent for parent, _ in node.next_functions]


def has_custom_backward(output: Tensor) -> bool:
    """Whether an `autograd.Function` takes part in the derivative of `output`."""
    custom = torch.autograd.function.BackwardCFunction
    return any(isinstance(node, custom) for node in _autograd_nodes(output))


def has_reentrant_checkpoint(output: Tensor) -> bool:
    """Whether torch's `CheckpointFunction`, or a library's copy of it, takes part in `output`."""
    return any("Checkpoint" in node.name() for node in _autograd_nodes(output))


def has_saved_tensor_hooks() -> bool:
    """Whether hooks would pack what an op now saves for its derivative, as in checkpointing."""
    autograd: Any = torch._C._autograd
    return autograd._top_saved_tensors_default_hooks(True) is not None


def graph_leaves(output: Tensor) -> list[Tensor]:
    """The leaves that `output.backward()` would give a gradient."""
    return [node.variable for node in _autograd_nodes(output) if hasattr(node, "variable")]


def leaves_used_before(output: Tensor, newest: int) -> list[Tensor]:
    """Those of `graph_leaves` that an op had read by the time of `newest_autograd_node`."""
    early = (node for node in _autograd_nodes(output) if node._sequence_nr() <= newest)
    parents = (parent for node in early for parent, _ in node.next_functions)
    return [parent.variable for parent in parents if hasattr(parent, "variable")]


def hooks_of(leaf: Tensor) -> list[str]:
    """The methods by which hooks have been put on it."""
    hooks = {
        "register_hook": leaf._backward_hooks,
        "register_post_accumulate_grad_hook": leaf._post_accumulate_grad_hooks,
    }
    return [method for method, registered in hooks.items() if registered]


def memory_of(item: object) -> int | None:
    """The address of a tensor's storage, which its views share. None if it has no plain one."""
    if not (isinstance(item, Tensor) and item.layout is torch.strided and is_plain(item)):
        return None
    return None if item._is_zerotensor() else item.untyped_storage().data_ptr() or None


def tensor_tables(module: torch.nn.Module) -> list[dict[str, Any]]:
    """The dicts in which a module and its children keep their parameters and buffers."""
    return [table for part in module.modules() for table in (part._parameters, part._buffers)]


def inside_a_transform() -> bool:
    """Whether `vmap` or another function of `torch.func` is running."""
    return torch._C._functorch.peek_interpreter_stack() is not None


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


def without_dispatch_modes() -> contextlib.AbstractContextManager[None]:
    """Far quicker than `unobserved`, but only for plain tensors, and it leaves function modes."""
    return torch._C._DisableTorchDispatch()


def without_function_modes() -> contextlib.AbstractContextManager[None]:
    return torch._C.DisableTorchFunction()


@contextlib.contextmanager
def without_modes(is_unwanted: Callable[[object], bool]) -> Iterator[list[object]]:
    """Takes some function modes and dispatch modes off torch's stacks, and gives them."""
    stacks: list[Any] = [torch.overrides, _python_dispatch]
    depths = torch._C._len_torch_function_stack, torch._C._len_torch_dispatch_stack

    def exchange(new: list[list[object]]) -> list[list[object]]:
        pairs = zip(stacks, depths, strict=True)
        old = [[stack._pop_mode() for _ in range(depth())][::-1] for stack, depth in pairs]
        for stack, modes in zip(stacks, new, strict=True):
            for mode in modes:
                stack._push_mode(mode)
        return old

    before = exchange([[], []])
    try:
        exchange([[mode for mode in modes if not is_unwanted(mode)] for modes in before])
        yield [mode for modes in before for mode in modes if is_unwanted(mode)]
    finally:
        exchange(before)


def newest_autograd_node() -> int:
    return torch._C._autograd._get_sequence_nr() - 1


def running_autograd_node() -> int | None:
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def number_of(node: Any) -> int:
    """As `newest_autograd_node` was just after the node was made."""
    return int(node._sequence_nr())


def is_derivative_of(node: Any, operator: Operator) -> bool:
    """By their names, as `LogSoftmaxBackward0` is that of `_log_softmax`."""
    return type(node).__name__.rpartition("Backward")[0].lower() == operator.name.replace("_", "")


Edge: TypeAlias = tuple[Any, int]
"""A node of autograd, and which result of its op is meant."""


def edge_of(tensor: Tensor) -> Edge | None:
    """Where the cotangent of `tensor` goes."""
    if not tensor.requires_grad:
        return None
    with without_dispatch_modes(), torch.enable_grad():
        if tensor.grad_fn is not None:
            return tensor.grad_fn, tensor.output_nr
        node: Any = tensor.view_as(tensor).grad_fn
        edge: Edge = node.next_functions[0]
        return edge


def results_of(node: Any) -> Sequence[Any]:
    """The shape, dtype and device of each result of its op."""
    return node._input_metadata


def nodes_in_order(roots: Sequence[Edge], ends: Container[Any] = ()) -> list[Any]:
    """Those from `roots` up to `ends`, in the engine's order: the newest that is ready."""
    parents: dict[Any, list[Any]] = {}
    pending = [node for node, _ in roots]
    while pending:
        if (node := pending.pop()) not in parents:
            parents[node] = [p for p, _ in node.next_functions if p is not None and p not in ends]
            pending += parents[node]
    waiting = Counter(parent for each in parents.values() for parent in each)
    # Leaves have equal numbers, and nodes cannot be compared.
    ready = sorted((-node._sequence_nr(), id(node), node) for node in parents if not waiting[node])
    order = []
    while ready:
        order.append(node := heapq.heappop(ready)[2])
        for parent in parents[node]:
            waiting[parent] -= 1
            if not waiting[parent]:
                heapq.heappush(ready, (-parent._sequence_nr(), id(parent), parent))
    return order


def run_node(
    node: Any, cotangents: Sequence[Tensor | None], results_of: Callable[[Any], Sequence[Any]]
) -> Iterator[tuple[Edge, Tensor]]:
    """What it sends along its edges. As in the engine, that undoes broadcasting and promotion."""
    results = node(*cotangents)
    results = results if isinstance(results, tuple) else [results]
    for (parent, position), result in zip(node.next_functions, results, strict=True):
        if parent is not None and result is not None:
            wanted = results_of(parent)[position]
            summed = result.sum_to_size(wanted.shape)
            yield (parent, position), summed.to(wanted.device, wanted.dtype)


def with_sign_flags(tensor: Tensor, conjugated: bool, negated: bool) -> Tensor:
    tensor = tensor.conj() if conjugated else tensor
    return torch._neg_view(tensor) if negated else tensor


def pull_back(
    outputs: Sequence[Tensor],
    cotangents: Sequence[Tensor],
    inputs: Sequence[Tensor],
    differentiable: bool,
    *,
    keep_graph: bool = True,
) -> list[Tensor]:
    """As `torch.autograd.grad`, with zeros for what is unused, and by default keeping the graph.

    That function imports sympy when it is given cotangents, and hides from a recorder what
    a custom backward does.
    """
    pairs = [(y, w) for y, w in zip(outputs, cotangents, strict=True) if y.requires_grad]
    gradients: Sequence[Tensor | None] = [None] * len(inputs)
    if pairs:
        roots, seeds = zip(*pairs, strict=True)
        gradients = torch.autograd.Variable._execution_engine.run_backward(
            roots, seeds, keep_graph, differentiable, tuple(inputs), True, False
        )
    return [
        torch.zeros_like(x) if g is None else g.to_dense()
        for x, g in zip(inputs, gradients, strict=True)
    ]


def count_of_writes(tensor: Tensor) -> int:
    """To this tensor or to any view of the same base."""
    return int(tensor._version)


def uncoalesced(sparse: Tensor) -> tuple[Tensor, Tensor]:
    """Its indices and values as they are stored, with any repeats."""
    return sparse._indices(), sparse._values()


def copy_each(targets: list[Tensor], values: list[Tensor]) -> None:
    """`copy_` for each pair, in a few launches on a GPU."""
    if targets:
        torch._foreach_copy_(targets, values)


def extension_path() -> str:
    """The file of torch's compiled extension."""
    return torch._C.__file__
