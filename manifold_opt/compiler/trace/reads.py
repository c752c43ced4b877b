"""The ways in which a tensor's value reaches Python without an ATen call that shows it."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...helpers.derivatives import frozen
from ...helpers.trees import leaves
from ..torch_private import Operator, is_in_custom_forward, running_autograd_node
from .recurrences import plain_recurrence
from .substitutes import SUBSTITUTES

SHAPE_ONLY = frozenset(
    {"zeros_like", "ones_like", "empty_like", "full_like"}
    | {"new_zeros", "new_ones", "new_empty", "new_empty_strided", "new_full"}
)
"""Operators that do not look at the values of the tensor that they are given."""

INDEXING = frozenset({"index", "index_put", "index_put_", "_index_put_impl_"})

COPIES = frozenset({"_to_copy", "clone"})
"""A function in C++ may make these of an integer tensor, and then read the copy."""

# torch has no rule for their shapes, but those do not depend on any values.
_KEEP_SHAPES = {"copy_", "put", "rot90", "_stack", "_reshape_copy", "_to_dense", "binomial"}
_KEEP_SHAPES |= {"rand_like", "randn_like", "randint_like", "sparse_compressed_tensor"}
_KEEP_SHAPES |= {"multi_margin_loss_backward", "multilabel_margin_loss_backward"}
_KEEP_SHAPES |= {"fractional_max_pool3d_backward", "_sparse_mm_reduce_impl_backward"}
_KEEP_SHAPES |= {"as_strided_scatter", "_trilinear"}
_TAKE_LAYOUT = {"to", "type_as", "view_as", "expand_as", "reshape_as", "new", "new_tensor"}

_SHARE_MEMORY = {"numpy", "__array__", "__dlpack__", "data_ptr", "storage"}
_COPY_VALUES = {
    "tolist",
    "item",
    "__bool__",
    "__float__",
    "__int__",
    "__complex__",
    "__repr__",
    "__format__",
} | {
    "apply_",
    "map_",
    "__reduce_ex__",
}
_CONVERT_LISTS = {"tensor", "as_tensor", "asarray", "new_tensor", "new", "sparse_coo_tensor"}
_INDEX = {"__getitem__", "__setitem__"}
_DETACH = {"detach", "detach_", "data", "tensor", "new_tensor", "register_hook"}
_GIVE_NUMBERS = {"item", "tolist", "__float__", "__complex__", "numpy", "__array__"}
_WATCHED = _SHARE_MEMORY | _COPY_VALUES | _CONVERT_LISTS | _INDEX


class ReadWatcher(TorchFunctionMode):
    """Runs the substitutes, and reports tensors that leave torch or autograd.

    `escape(tensor, shares_memory)` is called before its values leave torch, and `cut(tensor)` when
    it is used in a way that autograd does not follow. `moved()` is called
    when a tensor is given other memory. `run(name, call, tensors)` makes each call, and is told of
    the tensors among its arguments. `met_numpy()` is called when NumPy asks for a tensor as an
    array.
    """

    def __init__(
        self,
        escape: Callable[[Tensor, bool], None] = lambda tensor, shares_memory: None,
        cut: Callable[[Tensor], None] = lambda tensor: None,
        moved: Callable[[], None] = lambda: None,
        run: Callable[[str, Callable[[], Any], list[Tensor]], Any] = lambda name, call, _: call(),
        substitutes: Mapping[Any, Callable[..., Any]] = SUBSTITUTES,
        met_numpy: Callable[[], None] = lambda: None,
    ) -> None:
        super().__init__()
        self._substitutes, self._met_numpy = substitutes, met_numpy
        self._escape, self._cut, self._moved, self._run = escape, cut, moved, run

    def note_unseen_calls(self) -> None:
        """Any of them may have left autograd."""
        self._cut(torch.empty(0))

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if func is frozen:
            return func(*args, **kwargs)
        if plain := plain_recurrence(func, args):
            return self._run(name, lambda: plain(*args, **kwargs), _tensors_in(args, kwargs))
        if name == "__set__" and getattr(func.__self__, "__name__", "") == "data":
            self._moved()
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")
        if name in _WATCHED:
            if name == "__array__":
                self._met_numpy()
            for tensor in _escaping(name, [*args, *kwargs.values()]):
                self._escape(tensor, name in _SHARE_MEMORY)
        for tensor in _cut_off(func, name, args, kwargs):
            self._cut(tensor)
        func = self._substitutes.get(func, func)
        return self._run(name, lambda: func(*args, **kwargs), _tensors_in(args, kwargs))


def _tensors_in(args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    found = []
    for arg in (*args, *kwargs.values()):
        if isinstance(arg, Tensor):
            found.append(arg)
        elif isinstance(arg, (list, tuple)):
            found += _tensors_in(arg, {})
    return found


def is_integer(tensor: Tensor) -> bool:
    """Whether it may hold sizes or positions."""
    dtype = tensor.dtype
    is_whole = not (dtype.is_floating_point or dtype.is_complex or dtype is torch.bool)
    return is_whole and tensor.layout is torch.strided


def may_read_unseen(name: str, result: Any) -> bool:
    """Whether an integer argument that no op has used can have shaped this call of torch."""
    return name not in _TAKE_LAYOUT and bool(_tensors_in([result], {}))


class HeldReads(TorchFunctionMode):
    """Keeps the numbers that code reads out of tensors, and notes whether it stops a gradient.

    Given those of an earlier run, the code gets them in place of its own.
    """

    def __init__(self, earlier: "HeldReads | None" = None) -> None:
        super().__init__()
        self._earlier: list[tuple[Any, Any]] = earlier.reads[::-1] if earlier else []
        self.reads: list[tuple[Any, Any]] = []
        self.stops_gradient = self.pads = False  # the latter by an embedding's padding_idx

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")
        is_stop = bool(_cut_off(func, name, args, kwargs)) and not is_in_custom_forward()
        if func is torch.nn.functional.embedding and args[1].requires_grad:
            self.pads |= kwargs.get("padding_idx") is not None
            is_stop |= self.pads or bool(kwargs.get("scale_grad_by_freq"))
        result = func(*args, **kwargs)
        if name in _GIVE_NUMBERS or (name in _CONVERT_LISTS and _escaping(name, [*args])):
            self.reads.append((func, copy.deepcopy(result)))
            if self._earlier and self._earlier[-1][0] is func:
                return self._earlier.pop()[1]
        elif is_stop:
            self.stops_gradient = True
        return result


def _cut_off(func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """The arguments that autograd does not follow through this call."""
    drops_graph = func is torch.autograd.grad and not kwargs.get("create_graph")
    is_followed = torch.is_grad_enabled() or running_autograd_node() is not None
    if is_followed and not (name in _DETACH or drops_graph):
        return []
    return [arg for arg in leaves(args) if isinstance(arg, Tensor) and arg.requires_grad]


def _escaping(name: str, args: list[Any]) -> list[Tensor]:
    if name in _INDEX:
        # In x[i, j] the indices stay tensors; in x[[i, j]] they are read to make a new one.
        args = list(args[1]) if isinstance(args[1], tuple) else [args[1]]
        scalars = [item for arg in args if isinstance(arg, (list, tuple)) for item in leaves(arg)]
        return [item for item in scalars if isinstance(item, Tensor) and item.numel() == 1]
    if name in _CONVERT_LISTS:
        args = leaves([arg for arg in args if isinstance(arg, (list, tuple))])
    return [arg for arg in args if isinstance(arg, Tensor)]


def tensors_that_decide_shapes(operator: Operator, args: Sequence[Any]) -> list[Tensor]:
    if operator.name.startswith("_to_sparse") and args[0].layout is torch.strided:
        return [args[0]]
    is_sparse = bool(args) and getattr(args[0], "layout", torch.strided) is not torch.strided
    if is_sparse and operator.name.endswith(("values", "indices")):
        return [args[0]]  # their length is no part of a sparse tensor's shape
    if operator.name == "index":
        return [i for i in args[1] if i is not None and i.dtype in (torch.bool, torch.uint8)]
    if operator.name == "masked_select":
        return [args[1]]
    is_dynamic = operator.has_dynamic_shape and operator.name != "linalg_lstsq"
    if not is_dynamic and (operator.has_shape_rule or operator.name in _KEEP_SHAPES):
        return []
    # Of an op that torch says nothing about, any integers may be sizes.
    integers = [tensor for tensor in _tensors_in(args, {}) if is_integer(tensor)]
    return [args[0], *integers] if is_dynamic else integers
