"""Runs a closure with other values standing in for the parameters that it reads.

That makes the loss a function of a point, which can be recorded. Where it cannot be done,
`NeedsPlainBackward` tells fit.py to use the parameters themselves.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..compiler import graph_leaves, leaves_used_before, newest_autograd_node, tensor_tables
from ..helpers.diagnostics import Diagnostic
from ..helpers.trees import Tree, leaves, map_leaves, variable

_GRAD: Any = Tensor.grad
_OF_GRAD = _GRAD.__get__, _GRAD.__set__
_CONTAINERS = list, tuple, dict

Entry: TypeAlias = tuple[dict[str, Any], str, Any]
"""A module's table of parameters or buffers, a name in it, and the tensor by that name."""


class NeedsPlainBackward(Exception):
    """Stand-ins would give another cost or gradient than the user's own training loop does."""

    def __init__(self, reason: str, remedy: str, line: str | None = None) -> None:
        consequence = "it runs in Python on each step, with plain backward on the model itself"
        self.diagnostic = Diagnostic("plain_backward", reason, remedy, consequence, line)


class _StandIns(TorchFunctionMode):
    def __init__(self, values: dict[int, Tensor]) -> None:
        super().__init__()
        self._values = values

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is Tensor.backward:
            raise ValueError("The loss of fit must not call backward. Just return the loss.")
        if func in _OF_GRAD and (id(args[0]) in self._values or not args[0].is_leaf):
            return None  # closures for torch.optim begin with zero_grad
        # This runs for each argument of each call of torch, and few of them are containers.
        get = self._values.get
        args = [self._replaced(x) if isinstance(x, _CONTAINERS) else get(id(x), x) for x in args]
        return func(*args, **self._replaced(kwargs)) if kwargs else func(*args)

    def _replaced(self, tree: Tree) -> Tree:
        return map_leaves(lambda leaf: self._values.get(id(leaf), leaf), tree)


def modules_run_by(closure: Callable[[], Any], parameters: Sequence[Tensor]) -> nn.Module:
    """Runs `closure` on copies of the parameters, and puts back the buffers of those modules."""
    copies = {id(tensor): variable(tensor).clone() for tensor in parameters}
    entries: list[Entry] = []
    modules: dict[nn.Module, None] = {}
    saved: dict[Tensor, Tensor] = {}

    def note(module: nn.Module, _inputs: object) -> None:
        if module not in modules:
            entries.extend(entries_of(module))
        modules[module] = None
        saved.update((b, b.detach().clone()) for b in module.buffers() if b not in saved)

    try:
        with nn.modules.module.register_module_forward_pre_hook(note), _StandIns(copies):
            closure()
    finally:
        put_back(reversed(entries))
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
    newest = newest_autograd_node()
    for original, value in zip(originals, values, strict=True):
        vars(value).update(vars(original))  # such as the `manifold` of geoopt's parameters
    # A module's own entries are replaced too, since no mode sees what Function.apply is given.
    with _replaced_in(module, stand_ins), _StandIns(stand_ins):
        result = closure()
    outputs = [output for output in leaves(result) if isinstance(output, Tensor)]
    if any(id(leaf) in stand_ins for output in outputs for leaf in graph_leaves(output)):
        if any(id(leaf) in stand_ins for y in outputs for leaf in leaves_used_before(y, newest)):
            raise ValueError(
                "The loss uses a tensor that was made from a parameter outside the loss, and that "
                "would keep its value as the parameter changes. Make it inside the loss."
            )
        raise NeedsPlainBackward(
            "passes a parameter itself to an autograd.Function, or to code that fit cannot see",
            "Pass parameter.clone() there.",
        )
    return result


@contextlib.contextmanager
def _replaced_in(module: nn.Module, stand_ins: dict[int, Tensor]) -> Iterator[None]:
    places = [entry for entry in entries_of(module) if id(entry[2]) in stand_ins]
    try:
        for table, name, tensor in places:
            table[name] = stand_ins[id(tensor)]
        yield
    finally:
        put_back(places)


def entries_of(module: nn.Module) -> list[Entry]:
    return [(table, *item) for table in tensor_tables(module) for item in table.items()]


def put_back(entries: Iterable[Entry]) -> None:
    for table, name, tensor in entries:
        table[name] = tensor
