"""`Wrapped`: a pymanopt manifold that has no counterpart here, behind our interface.

foreign.py makes it. Each method turns tensors into arrays, calls the manifold's own NumPy method,
and turns the result back. It cannot be compiled, so its solves run eagerly.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from ..helpers.trees import Tree, as_tensor, leaves, map_leaves, unflatten
from .internal import conform_tree, restore_pickled
from .manifold import Device, Manifold

# What a method takes or gives. A Euclidean gradient has the form of a point.
_POINT, _TANGENT, _AMBIENT, _NUMBER = "point", "tangent", "ambient", "number"


class Forms(NamedTuple):
    """A point and a tangent vector, in the containers that a pymanopt manifold counts on."""

    point: Tree
    tangent: Tree

    @classmethod
    def of(cls, given: Any) -> "Forms":
        with _numpy_seeded(0):
            point = given.random_point()
        forms = cls(point, given.zero_vector(point))
        for leaf in leaves(forms):
            if as_tensor(leaf) is None:
                raise TypeError(
                    f"Points and tangent vectors of {type(given).__name__} must be arrays, or "
                    f"lists or tuples of them, but one has a part of type {type(leaf).__name__}."
                )
        return forms


@contextlib.contextmanager
def _numpy_seeded(seed: int) -> Iterator[None]:
    """Seed NumPy's global generator, which pymanopt draws from, and restore it afterwards."""
    state = numpy.random.get_state()
    numpy.random.seed(seed)
    try:
        yield
    finally:
        numpy.random.set_state(state)


def _its_own(name: str, *takes: str, gives: str) -> Callable[..., Any]:
    """A method that calls pymanopt's of this name, or `Manifold`'s if that one is missing."""

    def method(self: "Wrapped", *trees: Tree) -> Any:
        try:
            return self._call(name, takes, gives, trees)
        except NotImplementedError:
            if name in Manifold.__abstractmethods__:
                raise
            return getattr(Manifold, name)(self, *trees)

    return method


class Wrapped(Manifold):
    """If `given` subclasses one of pymanopt's manifolds, `relative` makes our version of that."""

    def __init__(self, given: Any, relative: Callable[[], Manifold] | None = None) -> None:
        self.given, self.dim, self._forms = given, int(given.dim), Forms.of(given)
        self._point, self._tangent = map_leaves(as_tensor, self._forms)
        self.has_complex_points = any(leaf.is_complex() for leaf in leaves(self._point))
        # pymanopt has no method that says how factors such as (u, s, vt) follow a tangent vector.
        self._is_factored = _shapes(self._point) != _shapes(self._tangent)
        if not self._is_factored:  # its zero may be real where its points are not
            self._tangent = unflatten(self._tangent, map(torch.zeros_like, leaves(self._point)))
        self._relative = relative() if relative and self._is_factored else None

    __setstate__ = restore_pickled

    def __repr__(self) -> str:
        return f"{type(self.given).__name__}({str(self.given)!r})"

    @property
    def typical_dist(self) -> float:
        try:
            return float(self.given.typical_dist)
        except NotImplementedError:
            return super().typical_dist

    inner_product = _its_own("inner_product", _POINT, _TANGENT, _TANGENT, gives=_NUMBER)
    norm = _its_own("norm", _POINT, _TANGENT, gives=_NUMBER)
    projection = _its_own("projection", _POINT, _AMBIENT, gives=_TANGENT)
    embedding = _its_own("embedding", _POINT, _TANGENT, gives=_AMBIENT)
    zero_vector = _its_own("zero_vector", _POINT, gives=_TANGENT)
    retraction = _its_own("retraction", _POINT, _TANGENT, gives=_POINT)
    transport = _its_own("transport", _POINT, _POINT, _TANGENT, gives=_TANGENT)
    exp = _its_own("exp", _POINT, _TANGENT, gives=_POINT)
    log = _its_own("log", _POINT, _POINT, gives=_TANGENT)
    dist = _its_own("dist", _POINT, _POINT, gives=_NUMBER)
    pair_mean = _its_own("pair_mean", _POINT, _POINT, gives=_POINT)
    euclidean_to_riemannian_gradient = _its_own(
        "euclidean_to_riemannian_gradient", _POINT, _POINT, gives=_TANGENT
    )
    _hessian = _its_own(
        "euclidean_to_riemannian_hessian", _POINT, _POINT, _POINT, _TANGENT, gives=_TANGENT
    )
    _to_tangent_space = _its_own("to_tangent_space", _POINT, _TANGENT, gives=_TANGENT)

    def to_tangent_space(self, point: Tree, vector: Tree) -> Tree:
        # An alias stays with the class that made it, even where a subclass has its own projection.
        if getattr(self.given.to_tangent_space, "__name__", "") == "projection":
            return super().to_tangent_space(point, vector)
        return self._to_tangent_space(point, vector)

    def euclidean_to_riemannian_hessian(
        self, point: Tree, euclidean_gradient: Tree, euclidean_hessian: Tree, tangent_vector: Tree
    ) -> Tree:
        trees = point, euclidean_gradient, euclidean_hessian, tangent_vector
        if self._is_factored:  # pymanopt's formulas are for ambient derivatives
            return super().euclidean_to_riemannian_hessian(*trees)
        return self._hessian(*trees)

    def squared_dist(self, point_a: Tree, point_b: Tree) -> Tensor:
        return self._call("dist", (_POINT, _POINT), _NUMBER, (point_a, point_b)) ** 2

    def inverse_retraction(self, point_a: Tree, point_b: Tree) -> Tree:
        if self._relative:
            return unflatten(
                self._tangent, leaves(self._relative.inverse_retraction(point_a, point_b))
            )
        return (self.log if self._is_factored else super().inverse_retraction)(point_a, point_b)

    def random_point(
        self,
        *,
        generator: torch.Generator | None = None,
        dtype: torch.dtype = torch.float64,
        device: Device = None,
    ) -> Tree:
        source = generator.device if generator else "cpu"
        seed = torch.randint(2**32, (), generator=generator, device=source)
        with _numpy_seeded(int(seed)):
            point = self.given.random_point()
        return _as_tensors(point, self._point, torch.empty((), dtype=dtype, device=device))

    def point_velocity(self, point: Tree, tangent_vector: Tree) -> Tree:
        if self._relative:
            return unflatten(
                self._point, leaves(self._relative.point_velocity(point, tangent_vector))
            )
        return super().point_velocity(point, tangent_vector)

    def point_as_tangent(self, point: Tree) -> Tree:
        if self._is_factored and not self._relative:
            return self.zero_vector(point)
        position = self._relative.point_as_tangent(point) if self._relative else point
        return unflatten(self._tangent, leaves(position))

    def point_invariants(self, point: Tree) -> Tensor:
        return (
            self._relative.point_invariants(point)
            if self._relative
            else super().point_invariants(point)
        )

    def _conform(self, value: object, name: str, counts: tuple[int, ...] = ()) -> Tree:
        return conform_tree(value, self._point, counts, name, self)

    def _conform_tangent(self, value: object, name: str, counts: tuple[int, ...] = ()) -> Tree:
        return conform_tree(value, self._tangent, counts, name, self)

    def _constructor_key(self) -> Hashable | None:
        return None  # the methods of `given` may read anything

    @functools.cached_property
    def _has_hessian(self) -> bool:
        x, zero = self._point, map_leaves(torch.zeros_like, self._point)
        try:
            self.euclidean_to_riemannian_hessian(x, zero, zero, self._tangent)
        except NotImplementedError:
            return False
        return True

    def _call(self, name: str, takes: tuple[str, ...], gives: str, trees: tuple[Tree, ...]) -> Tree:
        """pymanopt's methods take one point at a time, so this loops over the leading axes."""
        forms = [self._tangent if kind == _TANGENT else self._point for kind in takes]
        firsts = [
            (leaves(tree)[0], leaves(form)[0]) for tree, form in zip(trees, forms, strict=True)
        ]
        axes = [leaf.shape[: leaf.ndim - example.ndim] for leaf, example in firsts]
        counts = torch.broadcast_shapes(*axes)
        stacks = [_as_arrays(tree, len(own), counts) for tree, own in zip(trees, axes, strict=True)]
        stacks = [
            stack if kind == _AMBIENT else unflatten(form, leaves(stack))
            for stack, form, kind in zip(stacks, forms, takes, strict=True)
        ]
        form = {_POINT: self._point, _TANGENT: self._tangent, _NUMBER: torch.zeros(())}.get(gives)
        results = []
        for index in numpy.ndindex(*counts):
            # Copies, which a method may change in place.
            arguments = map_leaves(lambda stack, at=index: numpy.array(stack[at]), stacks)
            result = self._call_once(name, arguments, form)
            results.append(_as_tensors(result, form, firsts[0][0]))
        if not counts:
            return results[0]
        return map_leaves(lambda *rows: torch.stack(rows).unflatten(0, counts), *results)

    def _call_once(self, name: str, arguments: list[Tree], form: Tree) -> Tree:
        """Gives NaN where an input that is not finite makes it raise. Solvers reject such steps."""
        try:
            with numpy.errstate(all="ignore"):
                return getattr(self.given, name)(*arguments)
        except ValueError:  # LinAlgError is one
            if form is None or all(numpy.isfinite(leaf).all() for leaf in leaves(arguments)):
                raise
            return map_leaves(lambda example: numpy.full(example.shape, numpy.nan), form)


def _shapes(tree: Tree) -> list[torch.Size]:
    return [leaf.shape for leaf in leaves(tree)]


def _as_arrays(tree: Tree, leading: int, counts: tuple[int, ...]) -> Tree:
    def broadcast(leaf: Tensor) -> numpy.ndarray:
        return numpy.broadcast_to(leaf.numpy(force=True), (*counts, *leaf.shape[leading:]))

    return map_leaves(broadcast, tree)


def _as_tensors(arrays: Tree, form: Tree, like: Tensor) -> Tree:
    """With the precision and device of `like`, and in the containers of `form` if there is one."""
    real = like.dtype.to_real()

    def convert(array: Any, example: Tensor | None = None) -> Tensor:
        tensor = torch.from_numpy(numpy.array(array, order="C"))
        if (tensor if example is None else example).is_complex():
            return tensor.to(like.device, real.to_complex())
        return tensor.real.to(like.device, real)

    if form is None:
        return map_leaves(convert, arrays)
    return map_leaves(convert, unflatten(form, leaves(arrays)), form)
