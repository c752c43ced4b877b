"""Runs a closure with other values standing in for the parameters that it reads."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..compiler import graph_leaves, tensor_tables
from ..helpers.trees import leaves, map_leaves

_GRAD: Any = Tensor.grad


class _StandIns(TorchFunctionMode):
    def __init__(self, values: dict[int, Tensor]) -> None:
        super().__init__()
        self._values = values

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is Tensor.backward:
            raise ValueError("The loss of fit must not call backward. Just return the loss.")
        if func in (_GRAD.__get__, _GRAD.__set__) and not args[0].is_leaf:
            return None  # closures for torch.optim begin with zero_grad
        args, kwargs = map_leaves(lambda arg: self._values.get(id(arg), arg), (args, kwargs or {}))
        return func(*args, **kwargs)


def modules_run_by(closure: Callable[[], Any]) -> nn.Module:
    """Runs `closure`, and puts back the buffers of those modules."""
    modules: dict[nn.Module, None] = {}
    saved: dict[Tensor, Tensor] = {}

    def note(module: nn.Module, _inputs: object) -> None:
        modules[module] = None
        saved.update((b, b.detach().clone()) for b in module.buffers() if b not in saved)

    try:
        with nn.modules.module.register_module_forward_pre_hook(note), _StandIns({}):
            closure()
    finally:
        for buffer, original in saved.items():
            buffer.data.copy_(original)
    return nn.ModuleList(modules)


def call_with(
    closure: Callable[[], Any],
    module: nn.Module,
    originals: Sequence[Tensor],
    values: Sequence[Tensor],
) -> Any:
    stand_ins = dict(zip(map(id, originals), values, strict=True))
    # A module's own entries are replaced too, since no mode sees what Function.apply is given.
    with _replaced_in(module, stand_ins), _StandIns(stand_ins):
        result = closure()
    outputs = [output for output in leaves(result) if isinstance(output, Tensor)]
    if any(id(leaf) in stand_ins for output in outputs for leaf in graph_leaves(output)):
        raise ValueError(
            "The loss uses a parameter where fit cannot put another value in its place: through a "
            "tensor made from it outside the loss, or as an argument of an autograd.Function. "
            "Make such tensors inside the loss, and give a Function parameter.clone()."
        )
    return result


@contextlib.contextmanager
def _replaced_in(module: nn.Module, stand_ins: dict[int, Tensor]) -> Iterator[None]:
    places = [
        (table, name, tensor)
        for table in tensor_tables(module)
        for name, tensor in table.items()
        if id(tensor) in stand_ins
    ]
    try:
        for table, name, tensor in places:
            table[name] = stand_ins[id(tensor)]
        yield
    finally:
        for table, name, tensor in places:
            table[name] = tensor
