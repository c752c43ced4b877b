"""`Optimizer`, the base of ours: torch's groups and state, around the program of update.py.

A subclass says only how a parameter group becomes a `Rule`.
"""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..compiler import BACKENDS, copy_each
from ..driver.solve import isolated
from ..helpers.diagnostics import SlowPathWarner
from ..method.settings import one_of
from .constraints import is_half, manifold_of
from .member import Member, facts_of, next_step
from .update import Rule, Stack, Update, updated

Group = dict[str, Any]

_LACKING = "capturable", "differentiable"
_FEWEST_ROWS = 64


class Optimizer(torch.optim.Optimizer):
    def __init__(self, params: Any, defaults: Group, backend: str, strict: bool) -> None:
        self._choices = one_of("backend", backend, BACKENDS), strict
        self._forget()
        super().__init__(params, defaults)

    def _forget(self) -> None:
        self._members: dict[Tensor, Member] = {}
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
        given = manifold_of(parameter) if group.get("manifold") is None else group["manifold"]
        member = self._members.get(parameter)
        if member is None or member.facts != facts_of(parameter, given):
            member = self._members[parameter] = Member(parameter, given)
        return member

    # Steps.

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step. A `closure` is called first, and its loss is returned."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            self._step()
        return loss

    @isolated
    def _step(self) -> None:
        on_devices = defaultdict[torch.device, list[tuple[list[Member], Rule]]](list)
        for group in self.param_groups:
            rule, alike = self._checked_rule(group), defaultdict[Hashable, list[Member]](list)
            for parameter in group["params"]:
                gradient = parameter.grad
                # One that lacks a gradient for a while keeps its place, so nothing recompiles.
                if (gradient is None and not self.state.get(parameter)) or not parameter.numel():
                    continue
                member = self._member(parameter, group)
                member.is_sparse = member.is_sparse if gradient is None else gradient.is_sparse
                if not member.is_sparse:
                    alike[member.kind].append(member)
                elif gradient is not None:
                    self._step_rows(member, gradient.coalesce(), group)
            for members in alike.values():
                on_devices[members[0].parameter.device].append((members, rule))
        for work in on_devices.values():
            self._step_whole(work)

    def _step_whole(self, work: Sequence[tuple[list[Member], Rule]]) -> None:
        states = [[self.state[member.parameter] for member in members] for members, _ in work]
        stacks, places = [], []
        for (members, rule), own in zip(work, states, strict=True):
            names, steps = members[0].names(rule), [*map(next_step, own)]
            places.append(
                tensors := [m.tensors(s, names) for m, s in zip(members, own, strict=True)]
            )
            weights, *moments = map(_stacked, zip(*tensors, strict=True))
            gradients = _stacked([member.gradient() for member in members])
            by_name = dict(zip(names, moments, strict=True))
            stacks.append(Stack(members[0].layout, rule, weights, gradients, by_name, steps))
        targets, values = list[Tensor](), list[Tensor]()
        with self._updated(stacks) as new:
            for (members, _), own, old, stack, stacked in zip(
                work, states, places, stacks, new, strict=True
            ):
                for i, row in enumerate(zip(*map(torch.unbind, stacked), strict=True)):
                    if members[i].parameter.grad is not None:
                        targets += old[i]
                        values += row
                        own[i]["step"] = stack.steps[i]
            copy_each(targets, values)

    def _step_rows(self, member: Member, gradient: Tensor, group: Group) -> None:
        """Only those that have a gradient, as `torch.optim.SparseAdam` does."""
        parameter, state = member.parameter, self.state[member.parameter]
        count, step = len(gradient.values()), next_step(state)
        # The last row is repeated up to a power of two, so that few sizes are compiled.
        size = max(_FEWEST_ROWS, 1 << (count - 1).bit_length())
        if (layout := member.layout.of_rows(size)) is None or gradient.sparse_dim() != 1:
            raise ValueError(
                f"A parameter on {member.layout.manifold} has a sparse gradient, but its rows "
                "cannot move one by one. Pass sparse=False, or use a manifold of vectors."
            )
        names = member.names(rule := self._checked_rule(group, step))
        whole = member.tensors(state, names)
        if count:
            padded = torch.arange(size, device=parameter.device).clamp(max=count - 1)
            rows = gradient.indices()[0].index_select(0, padded)
            weights, *moments = (tensor.index_select(0, rows)[None] for tensor in whole)
            gradients = member.as_real(gradient.values()).index_select(0, padded)[None]
            by_name = dict(zip(names, moments, strict=True))
            with self._updated([Stack(layout, rule, weights, gradients, by_name, [step])]) as (
                new,
            ):
                for target, value in zip(whole, new, strict=True):
                    target.index_copy_(0, rows[:count], value[0, :count].to(target.dtype))
        state["step"] = step

    @contextlib.contextmanager
    def _updated(self, stacks: list[Stack]) -> Iterator[list[list[Tensor]]]:
        with updated(stacks, self._choices[0]) as (new, self._latest):
            self._warner.warn(self._latest.diagnostics)
            yield new

    # Saving.

    def state_dict(self) -> dict[str, Any]:
        """As torch's. It holds no manifold, so that `torch.load` reads it with its defaults."""
        saved = super().state_dict()
        groups = [{k: v for k, v in g.items() if k != "manifold"} for g in saved["param_groups"]]
        return saved | {"param_groups": groups}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As torch's. Each group keeps its manifold."""
        earlier = self.param_groups
        super().load_state_dict(state_dict)
        for old, new, saved in zip(
            earlier, self.param_groups, state_dict["param_groups"], strict=True
        ):
            new |= {key: value for key, value in old.items() if key not in new}
            # torch has rounded these to the dtype of the parameter.
            for parameter, index in zip(new["params"], saved["params"], strict=True):
                for name, value in state_dict["state"].get(index, {}).items():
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


def _stacked(tensors: Sequence[Tensor]) -> Tensor:
    return (torch.stack(tuple(tensors)) if len(tensors) > 1 else tensors[0][None]).as_subclass(
        Tensor
    )
