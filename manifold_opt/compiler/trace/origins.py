"""Where each node of autograd comes from: the op that made it, and the user's line.

The recorder notes each op here. backward.py then asks which nodes have the same derivative.
"""

from collections.abc import Hashable, Sequence
from typing import Any

from ...helpers.frames import Line
from .. import torch_private
from ..torch_private import Operator


class Origins:
    def __init__(self) -> None:
        # Both go by the number of the node.
        self._ops: dict[int, tuple[Operator, Hashable]] = {}
        self._lines: dict[int, Line | None] = {}
        self.has_saved_tensor_hooks = False

    def note_op(self, operator: Operator, origin: Hashable) -> None:
        """Only the first op after a node counts. A later one may be given copies of what it saved.

        So it is with lazily conjugated operands, which torch clones below autograd.
        """
        self.has_saved_tensor_hooks |= torch_private.has_saved_tensor_hooks()
        if operator.name.startswith("as_strided"):  # whose derivative depends on offsets
            origin = None
        self._ops.setdefault(torch_private.newest_autograd_node(), (operator, origin))

    def note_view(self, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """A view has no entry on the tape, and its derivative reads no tensor."""
        if (base := args[0]).requires_grad:
            self.note_op(operator, (operator, base.shape, base.dtype, repr((args[1:], kwargs))))

    def note_line(self, line: Line | None) -> None:
        self._lines.setdefault(torch_private.newest_autograd_node(), line)

    def line_of(self, number: int) -> Line | None:
        return self._lines.get(number)

    def of(self, node: Any) -> Hashable:
        """The entry of its op, or all that decides a view. None if that is not known."""
        operator, origin = self._ops.get(torch_private.number_of(node), (None, None))
        return origin if operator and torch_private.is_derivative_of(node, operator) else None
