"""torch's random generators, as a recording and the checks of it need them.

The recorder tells `Draws` of each random op. Staging compares evaluations under `SameDraws`.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ...helpers.trees import leaves, map_leaves
from ..torch_private import Interceptor, Operator


def default_generators(device: torch.device) -> list[torch.Generator]:
    if device.type != "cuda":
        return [torch.default_generator]
    index = torch.cuda.current_device() if device.index is None else device.index
    return [torch.default_generator, *torch.cuda.default_generators[index : index + 1]]


class Draws:
    """Notices code that sets a generator's state, which a tape would not do."""

    def __init__(self) -> None:
        self.generators: dict[torch.Generator, None] = {}
        self._states: dict[torch.Generator, Tensor] = {}

    def begin(self) -> None:
        self._states = {each: each.get_state() for each in (torch.default_generator, *self._states)}

    def before(self, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        """Whether the op's generator is as the last draw has left it."""
        given = leaves([args, kwargs])
        device = kwargs.get("device") or next(
            (arg.device for arg in given if isinstance(arg, Tensor)), torch.device("cpu")
        )
        own = [arg for arg in given if isinstance(arg, torch.Generator)]
        self._current = generator = (own or default_generators(device))[-1]
        self.generators[generator] = None
        state = self._states.get(generator)
        return state is None or torch.equal(state, generator.get_state())

    def after(self) -> None:
        self._states[self._current] = self._current.get_state()


class SameDraws:
    """Code inside it draws the same numbers each time, and the generators end as they were."""

    def __init__(self, generators: Iterable[torch.Generator] = ()) -> None:
        self._first = {generator: generator.get_state() for generator in generators}
        self.has_drawn = False

    def __enter__(self) -> None:
        self._outside = {generator: generator.get_state() for generator in self._first}
        for generator, state in self._first.items():
            generator.set_state(state)

    def __exit__(self, *_: object) -> None:
        for generator, state in self._outside.items():
            self.has_drawn |= not torch.equal(generator.get_state(), self._first[generator])
            generator.set_state(state)


@contextlib.contextmanager
def drawing_row_by_row() -> Iterator[None]:
    """As a program does. In torch, which entry gets which number depends on a tensor's strides."""

    def draw(operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if not operator.is_random:
            return operator.function(*args, **kwargs)
        rows = map_leaves(lambda arg: arg.contiguous() if isinstance(arg, Tensor) else arg, args)
        result = operator.function(*rows, **kwargs)
        for key in operator.written:
            if isinstance(key, int):
                args[key].copy_(rows[key])
        return args[0] if 0 in operator.written else result

    with Interceptor(draw):
        yield
