"""`Optimizer`, the base of ours: torch's groups and state, around the program of update.py.

A subclass says only how a parameter group becomes a `Rule`.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..compiler import BACKENDS, uncoalesced
from ..driver.solve import isolated
from ..helpers.diagnostics import SlowPathWarner
from ..method.settings import one_of
from .constraints import is_half, manifold_of, mark_again, require_apart
from .member import Entry, Member, State, next_step, stack_of
from .rows import Rows
from .update import Rule, Stack, Update, update

Group = dict[str, Any]

_LACKING = "capturable", "differentiable"


class Optimizer(torch.optim.Optimizer):
    def __init__(self, params: Any, defaults: Group, backend: str, strict: bool) -> None:
        self._choices = one_of("backend", backend, BACKENDS), strict
        self._forget()
        super().__init__(params, defaults)

    def _forget(self) -> None:
        self._members: dict[int, Member] = {}
        self._kinds: dict[Hashable, int] = {}
        self._warner = SlowPathWarner(strict=self._choices[1])
        self._latest: Update | None = None

    def _rule(self, group: Group, sparse_step: int | None) -> Rule:
        """Checks the group's options. For a sparse gradient it gets the number of the step."""
        raise NotImplementedError

    @property
    def backend(self) -> str | None:
        """The back end that has run the last step."""
        return None if self._latest is None else self._latest.backend

    # Groups.

    def add_param_group(self, param_group: Group) -> None:
        """As torch's. The key "manifold" puts all of the group's parameters on that manifold."""
        super().add_param_group(param_group)
        group = self.param_groups.pop()
        self._checked_rule(group)
        mark_again()
        every = [x for each in (*self.param_groups, group) for x in each["params"]]
        ready = (x for x in every if not torch.nn.parameter.is_lazy(x) and x.requires_grad)
        require_apart({x: f"one of shape {tuple(x.shape)}" for x in ready})
        for parameter in group["params"]:
            is_ready = not torch.nn.parameter.is_lazy(parameter) and parameter.numel()
            if is_ready and parameter.requires_grad:
                self._member(parameter, group)
        self.param_groups.append(group)

    def _checked_rule(self, group: Group, sparse_step: int | None = None) -> Rule:
        for name in filter(group.get, _LACKING):
            raise ValueError(f"mo.optim.{type(self).__name__} has no {name}=True. Leave it out.")
        return self._rule(group, sparse_step)

    def _member(self, parameter: Tensor, group: Group) -> Member:
        given = _given(parameter, group)
        member = self._members.get(id(parameter))  # It holds the parameter, so the id is unique.
        if member is not None and member.holds(given):
            return member
        if member is not None:
            mark_again()
        new = Member(parameter, _given(parameter, group), self._kinds)
        new.is_sparse = member is not None and member.is_sparse
        self._members[id(parameter)] = new
        return new

    # Steps.

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step. A `closure` is called first, and its loss is returned."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            # It is compiled already, and Dynamo cannot follow it.
            torch.compiler.disable(self._step)() if torch.compiler.is_compiling() else self._step()
        return loss

    @isolated
    def _step(self) -> None:
        on_devices = defaultdict[torch.device, list[Stack]](list)
        moved, members = list[tuple[State, int]](), list[Member]()
        for group in self.param_groups:
            rule, alike = self._checked_rule(group), defaultdict[int, list[Entry]](list)
            for parameter in group["params"]:
                gradient = parameter.grad
                # One that lacks a gradient for a while keeps its place, so nothing recompiles.
                if (gradient is None and not self.state.get(parameter)) or not parameter.numel():
                    continue
                members.append(member := self._member(parameter, group))
                member.is_sparse = member.is_sparse if gradient is None else gradient.is_sparse
                if not member.is_sparse:
                    alike[member.kind].append((member, gradient, self.state[parameter]))
                elif gradient is not None:
                    self._step_rows(member, gradient, group)
            for entries in alike.values():
                stack = stack_of(entries, rule)
                on_devices[stack.gradients[0].device].append(stack)
                pairs = zip(entries, stack.steps, strict=True)
                moved += [(state, step) for (_, grad, state), step in pairs if grad is not None]
        for stacks in on_devices.values():
            update(stacks, self._choices[0], self._report)
        for state, step in moved:
            state["step"] = step
        for member in members:
            member.note_writes()

    def _step_rows(self, member: Member, gradient: Tensor, group: Group) -> None:
        """Step only the rows that have a gradient, as `torch.optim.SparseAdam` does."""
        if member.layout_of_rows(1) is None or gradient.sparse_dim() != 1:
            raise ValueError(
                f"A parameter on {member.layout.manifold} has a sparse gradient, but its rows "
                "cannot move one by one. Pass sparse=False, or use a manifold of vectors."
            )
        step = next_step(state := self.state[member.parameter])
        names = member.names(rule := self._checked_rule(group, step))
        tables, (indices, values) = member.tensors(state, names), uncoalesced(gradient)
        if len(values):
            rows = Rows(indices[0], member.as_real(values))
            layout = member.layout_of_rows(len(rows.gradients))
            assert layout is not None
            columns: list[Sequence[Tensor]] = [[rows.read(table)] for table in tables]
            stack = Stack(layout, rule, names, [rows.gradients], columns, [step])
            update([stack], self._choices[0], self._report)
            for table, (new,) in zip(tables, columns, strict=True):
                rows.write(table, new)
        state["step"] = step

    def _report(self, chosen: Update) -> None:
        self._latest = chosen
        self._warner.warn(chosen.diagnostics)

    # Saving.

    def state_dict(self) -> dict[str, Any]:
        """As torch's. It holds no manifold, so that `torch.load` reads it with its defaults."""
        saved = super().state_dict()
        groups = [{k: v for k, v in g.items() if k != "manifold"} for g in saved["param_groups"]]
        return saved | {"param_groups": groups}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As torch's. Each group keeps its manifold."""
        earlier = self.param_groups
        for group, saved in zip(earlier, state_dict["param_groups"], strict=False):
            for parameter, index in zip(group["params"], saved["params"], strict=False):
                if state := state_dict["state"].get(index):
                    self._member(parameter, group).require_shapes(state)
        super().load_state_dict(state_dict)
        for old, new, saved in zip(
            earlier, self.param_groups, state_dict["param_groups"], strict=True
        ):
            new |= {key: value for key, value in old.items() if key not in new}
            # torch has rounded these to the dtype of the parameter.
            for parameter, index in zip(new["params"], saved["params"], strict=True):
                for name, value in state_dict["state"].get(index, {}).items():
                    if isinstance(value, Tensor) and value.is_sparse:  # torch's SGD keeps it so
                        value = self.state[parameter][name] = self.state[parameter][name].to_dense()
                    if is_half(parameter) and name != "step" and isinstance(value, Tensor):
                        self.state[parameter][name] = value.to(
                            parameter.device, torch.float32, copy=True
                        )

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_choices": self._choices}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_choices" in state:  # `load_state_dict` comes here too
            self._forget()


def _given(parameter: Tensor, group: Group) -> Any:
    return manifold_of(parameter) if group.get("manifold") is None else group["manifold"]
