"""`Member`: one parameter of an optimizer, with its manifold and its state.

optimizer.py reads the parameter's tensors through it.
"""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..compiler import count_of_writes
from ..manifolds import Euclidean
from ..manifolds.layout import flat_layout, layout_for
from .constraints import is_half, on_manifold, project_in_place
from .update import PRECISE, VECTORS, Rule, Stack

State = dict[str, Any]

_MAX_STACKED = 2**15


class Member:
    """It is valid while the parameter keeps its manifold, shape, dtype and device.

    A constrained one must also be written to by nothing else, which could take it off its manifold.
    """

    def __init__(self, parameter: Tensor, given: Any, kinds: dict[Hashable, int]) -> None:
        """`kinds` numbers the kinds of parameters that an optimizer has met."""
        self.parameter, self._facts = parameter, _facts_of(parameter, given)
        self.is_sparse = False  # as its last gradient was
        # As in torch, a complex entry with no constraint counts as two real ones.
        self._is_split = given is None and parameter.is_complex()
        if given is None:
            self.layout = flat_layout((*parameter.shape, *[2] * self._is_split))
        else:
            name = f"A parameter of shape {tuple(parameter.shape)}"
            self.layout = layout_for(given, parameter, name, for_optimizer=True)
            project_in_place(self.layout, parameter, name)
        # Those of one kind are stacked, unless the copy would cost more than a kernel's launch.
        is_shared = parameter.numel() <= _MAX_STACKED and self.layout.key
        kind = is_shared or self.layout, parameter.dtype, parameter.device
        self.kind = kinds.setdefault(kind, len(kinds))
        self.layout_of_rows = functools.cache(self.layout.of_rows)
        is_curved = not isinstance(self.layout.manifold, Euclidean)
        self._extra = (PRECISE,) * (is_half(parameter) and is_curved)
        self._is_watched, self._writes = is_curved and not parameter.is_inference(), 0
        self.note_writes()

    def holds(self, given: Any) -> bool:
        is_written = self._is_watched and self._writes != count_of_writes(self.parameter)
        return not is_written and self._facts == _facts_of(self.parameter, given)

    def note_writes(self) -> None:
        """Note that all writes to the parameter so far are the optimizer's own."""
        if self._is_watched:
            self._writes = count_of_writes(self.parameter)

    def require_shapes(self, state: State) -> None:
        for name, tensor in state.items():
            is_moment = name != "step" and isinstance(tensor, Tensor)
            if is_moment and tensor.shape != (wanted := self._first(name).shape):
                raise ValueError(
                    f"The saved {name!r} has shape {tuple(tensor.shape)}, but a parameter on "
                    f"{self.layout.manifold} needs {tuple(wanted)}. Load a state that was saved "
                    "for the same parameters and manifolds."
                )

    def as_real(self, tensor: Tensor) -> Tensor:
        return torch.view_as_real(tensor.resolve_conj()) if self._is_split else tensor

    def names(self, rule: Rule) -> tuple[str, ...]:
        """The names of the tensors in its state."""
        return rule.moments + self._extra

    def tensors(self, state: State, names: tuple[str, ...]) -> list[Tensor]:
        """The parameter, and the state's own tensors, which are made at their first use."""
        found = [self.parameter]
        for name in names:
            if (tensor := state.get(name)) is None:
                tensor = state[name] = self._first(name)
            found.append(tensor)
        return list(map(self.as_real, found)) if self._is_split else found

    def _first(self, name: str) -> Tensor:
        layout, weight = self.layout, self.parameter.detach().as_subclass(Tensor)
        if name == PRECISE:
            return on_manifold(layout, weight, "A parameter", warn=False)
        weight = weight.to(torch.promote_types(weight.dtype, torch.float32))
        if name in VECTORS or type(layout.manifold) is Euclidean:
            return torch.zeros_like(weight)
        x = layout.point(weight)
        return layout.manifold.squared_component_norms(x, torch.zeros_like(x))


Entry = tuple[Member, Tensor | None, State]  # with its dense gradient


def stack_of(entries: Sequence[Entry], rule: Rule) -> Stack:
    """Stack members of one kind. One that has no gradient is stepped as a copy, and so stays."""
    first = entries[0][0]
    names, gradients, rows, steps = first.names(rule), [], [], []
    for member, gradient, state in entries:
        steps.append(next_step(state))
        tensors = member.tensors(state, names)
        if gradient is None:
            gradient, tensors = torch.zeros_like(member.parameter), [*map(torch.clone, tensors)]
        gradients.append(member.as_real(gradient))
        rows.append(tensors)
    return Stack(first.layout, rule, names, gradients, [*zip(*rows, strict=True)], steps)


def _facts_of(parameter: Tensor, given: Any) -> tuple[Any, ...]:
    return given, parameter.shape, parameter.dtype, parameter.device


def next_step(state: State) -> int:
    """The number of the step that is being taken. torch's own SGD does not count them."""
    return int(state["step"]) + 1 if "step" in state else 1 + ("momentum_buffer" in state)
