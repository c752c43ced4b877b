"""Decides whether stand-ins give the loss and the gradient that a training loop would get.

Before a closure is recorded, `examine` watches one pass with stand-ins for signs that the model
itself is read, and then compares with plain `backward` near the start. Afterwards
`compare_far_off` compares at a second point. Each returns if all is well, and otherwise raises
`NeedsPlainBackward`, or a refusal.

Most passes run only the first steps of a long scan, which show what it touches. One comparison runs
them all, and so does any that settles a doubt.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from ..compiler import PlainRecurrences, abridged_scans, hooks_of, memory_of, pull_back
from ..helpers.trees import Tree, add_scaled, dot, leaves, variable
from ..manifolds.nearby import point_near
from ..problem import Iterate, Needs
from .in_place import Generators, InPlace, tensors_in, weights_for
from .parameters import Parameters
from .standing_in import NeedsPlainBackward, call_with
from .watcher import Watcher

_NEAR, _FAR = 0.03, 0.3  # of a parameter's size, by which the points of comparison leave the start
_TOLERANCE = {torch.float64: 1e-10, torch.float32: 1e-4}  # both sides run the same eager ops


def examine(
    model: InPlace, closure: Callable[[], Any], start: Tree, *, needs: Needs, compare: bool
) -> bool:
    """Whether the closure depends on a buffer that it also changes."""
    with _with_plain_recurrences(model):
        # At the start, since a closure may keep what it finds on its first call.
        reads_buffers = _watch_briefly(model, closure, start, needs)
        if Needs.GRADIENT in needs:
            _require_no_hooks(model.trained)
        if compare:
            _Comparison(model, closure, point_around(model.trained, start, _NEAR), needs).require()
    return reads_buffers


def compare_far_off(
    model: InPlace, closure: Callable[[], Any], start: Tree, needs: Needs, probe: Iterate | None
) -> bool:
    """Whether the model gives the cost and gradient of `probe`, which serves as the point if far.

    `probe` is what the closure has given with stand-ins, with its scans at full length.
    """
    trained, agrees, is_far = model.trained, False, False
    with _with_plain_recurrences(model):
        if probe:
            is_far = _distance(probe.point, start) >= _FAR * _size(trained, start)
            gradients = trained.values(probe.euclidean_gradient) if Needs.GRADIENT in needs else []
            at_probe = _Comparison(model, closure, probe.point, needs)
            agrees = at_probe.agrees([probe.cost, *gradients])
            if not (agrees or is_far):
                at_probe.require_at_full_length()
        if not (agrees and is_far):
            _Comparison(model, closure, point_around(trained, start), needs).require()
    return agrees


def point_around(trained: Parameters, start: Tree, share: float = _FAR) -> Tree:
    """At the start, the model itself has the values of the stand-ins, and hides all faults."""
    generator = torch.Generator().manual_seed(int(share == _NEAR))  # each has its own direction
    return point_near(trained.manifold, start, share * _size(trained, start), generator)


def _size(trained: Parameters, point: Tree) -> float:
    return max(trained.manifold.point_magnitude(point).item(), 0.1)


def _distance(a: Tree, b: Tree) -> float:
    difference = add_scaled(a, -1, b)
    return dot(difference, difference).sqrt().item()


def _with_plain_recurrences(model: InPlace) -> contextlib.AbstractContextManager[object]:
    return PlainRecurrences() if model.trained.tensors[0].is_cuda else contextlib.nullcontext()


def _require_no_hooks(trained: Parameters) -> None:
    for tensor in trained.tensors:
        for method in hooks_of(tensor):
            raise NeedsPlainBackward(
                f"has a hook on {trained.name_of(tensor)}, from {method}",
                "To compile it, remove the hook. Freeze a parameter with requires_grad_(False).",
            )


def _watch_briefly(model: InPlace, closure: Callable[[], Any], start: Tree, needs: Needs) -> bool:
    with abridged_scans() as abridged:
        try:
            return _watch(model, closure, start, needs)
        except Exception:
            if not abridged:
                raise
    return _watch(model, closure, start, needs)


def _watch(model: InPlace, closure: Callable[[], Any], start: Tree, needs: Needs) -> bool:
    trained = model.trained
    with Generators(trained.tensors[0].device), model.kept():
        variables = variable(start)
        stand_ins = [value.clone() for value in trained.values(variables)]
        copies = [buffer.clone() for buffer in model.buffers]
        memories, watcher = [*map(memory_of, stand_ins)], Watcher(model, stand_ins, copies)
        originals, assigned, gradients = trained.tensors + model.buffers, set[int](), []

        def noting_assignments() -> Any:
            result = closure()
            kept = set(map(id, model.module.buffers() if copies else ()))
            assigned.update(i for i, copy in enumerate(copies) if id(copy) not in kept)
            return result

        def changed_buffers() -> set[int]:
            return assigned | {i for i, x in enumerate(copies) if memory_of(x) in watcher.written}

        try:
            with watcher.forward():
                result = call_with(noting_assignments, model.module, originals, stand_ins + copies)
            outputs = tensors_in(result)
            if Needs.GRADIENT in needs:
                with watcher.backward(outputs, changes_buffers=bool(changed_buffers())):
                    gradients = _gradients(outputs, leaves(variables))
        except NeedsPlainBackward as fault:
            raise watcher.refusal or fault from None
        finally:
            watcher.undo()
            model.written |= dict.fromkeys(watcher.overwritten)
            model.leaves |= dict.fromkeys(watcher.gradients)
    for tensor, stand_in, memory in zip(trained.tensors, stand_ins, memories, strict=True):
        if memory_of(stand_in) != memory:  # by an assignment to .data
            raise model.writes_parameter(tensor)
    if error := watcher.refusal or watcher.fault:
        raise error
    changed = changed_buffers()
    model.changed |= {model.buffers[i]: i in watcher.read_in_python for i in sorted(changed)}
    if Needs.NOISE in needs:
        _require_unread(model, [model.buffers[index] for index in changed & watcher.read_in_python])
    sources = (watcher.sources.get(memory_of(x), ()) for x in outputs + gradients)
    return bool(changed) and not all(map(changed.isdisjoint, sources))


def _gradients(outputs: list[Tensor], variables: list[Tensor]) -> list[Tensor]:
    try:
        return _pulled_back(outputs, variables)
    except Exception as error:  # if plain backward fails too, the slow path will raise that
        raise NeedsPlainBackward(
            f"has a gradient that only plain backward gives ({error!r})",
            "Look for sparse gradients, or for an autograd.Function that calls backward.",
        ) from None


def _pulled_back(outputs: list[Tensor], variables: list[Tensor]) -> list[Tensor]:
    return pull_back(outputs, weights_for(outputs), variables, False, keep_graph=False)


def _require_unread(model: InPlace, buffers: list[Tensor]) -> None:
    """Each new value of a buffer that Python reads would need a new recording."""
    for name, buffer in model.module.named_buffers():
        # With momentum=None BatchNorm reads this counter, but only for its statistics.
        if any(buffer is each for each in buffers) and not name.endswith("num_batches_tracked"):
            raise NeedsPlainBackward(
                f"reads the buffer {name!r} in Python, and also changes it",
                "Keep its value in torch, with torch.where in place of an if.",
            )


class _Comparison:
    """Of the outputs and gradients at one point: with stand-ins, and on the model's own."""

    def __init__(
        self, model: InPlace, closure: Callable[[], Any], point: Tree, needs: Needs
    ) -> None:
        self._model, self._closure, self._point = model, closure, point
        self._values, self._with_backward = model.trained.values(point), Needs.GRADIENT in needs
        self._eps = torch.finfo(self._values[0].dtype).eps

    def require(self) -> None:
        with abridged_scans():
            if self.agrees(self._with_stand_ins()):
                return
        self.require_at_full_length()

    def require_at_full_length(self) -> None:
        if self._differs():
            raise NeedsPlainBackward(
                "gives another value or gradient on the model's own parameters than on copies",
                "Look for a hook, or for code that tells the parameters by their type, their "
                "identity or their attributes.",
            )

    def agrees(self, ours: list[Tensor] | None) -> bool:
        """Beyond doubt. Where the loss is flat or overflows, it could hide a difference."""
        if not (ours and ours[0].isfinite().all() and (own := self._own(self._values))):
            return False
        if not any(x.any() for x in own[-len(self._values) :]):
            return False
        ours = [ours[0].to(own[0].device), *ours[1:]]  # a probe's cost is where its point is
        if len(ours) == len(own) and all(map(torch.equal, ours, own)):
            return True
        allowed = self._allowed(own)
        return bool((allowed.isfinite() & (_distances(ours, own) <= allowed)).all())

    def _differs(self) -> bool:
        own = self._own(self._values)
        if not (own and _largest_entries(own).isfinite().all()):
            return False
        errors, allowed = _distances(self._with_stand_ins(), own), self._allowed(own)
        if (errors <= allowed).all():
            return False
        # A chaotic loss amplifies its last digits, and one with state does not even repeat itself.
        nudged = self._own([(1 + 16 * self._eps) * value for value in self._values])
        return not (errors <= allowed + 10 * _distances(nudged, own)).all()

    def _allowed(self, own: list[Tensor]) -> Tensor:
        sizes, count = _largest_entries(own), len(self._values)
        allowed = _TOLERANCE[self._values[0].dtype.to_real()] * sizes
        if self._with_backward:  # a gradient that is 0 in theory has the roundoff of the others
            allowed[-count:] += 16 * self._eps * sizes[-count:].max()
        return allowed

    def _own(self, values: list[Tensor]) -> list[Tensor] | None:
        evaluate = functools.partial(self._model.evaluate, with_backward=self._with_backward)
        with Generators(values[0].device), contextlib.suppress(Exception):
            return leaves(evaluate(self._closure, values))
        return None  # the solver may never go there

    def _with_stand_ins(self) -> list[Tensor] | None:
        model = self._model
        with Generators(self._values[0].device), contextlib.suppress(Exception), model.kept():
            stand_ins = model.trained.values(variable(self._point))
            copies = [buffer.clone() for buffer in model.buffers]
            originals = model.trained.tensors + model.buffers
            result = call_with(self._closure, model.module, originals, stand_ins + copies)
            outputs = tensors_in(result)
            gradients = _pulled_back(outputs, stand_ins) if self._with_backward else []
            return [y.detach() for y in outputs] + gradients
        return None


def _distances(these: list[Tensor] | None, those: list[Tensor]) -> Tensor:
    """The largest difference in each pair. Infinite, if the two lists cannot be compared."""
    if these is None or [x.shape for x in these] != [x.shape for x in those]:
        return torch.full((len(those),), torch.inf, dtype=torch.float64, device="cpu")
    return _largest_entries(map(torch.sub, these, those))


def _largest_entries(tensors: Iterable[Tensor]) -> Tensor:
    sizes = [x.abs().max().item() if x.numel() else 0.0 for x in tensors]
    return torch.tensor(sizes, dtype=torch.float64, device="cpu")
