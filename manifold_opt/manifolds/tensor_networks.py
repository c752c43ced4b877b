"""The geometry of tensors of fixed rank, which the Tucker and tensor-train formats share.

Both are trees of small tensors, the nodes. Every node but the root has a last axis that joins it to
its parent, and is orthonormal along that axis. Cut there, the tensor is a matrix U·Rᵀ·Qᵀ, where U
comes from the subtree and Q·R from the rest, and both U and Q have orthonormal columns.

The metric is that of the full tensors. A tangent vector has a part W for each node B, orthogonal to
B's columns, along which B changes by W·R⁻ᵀ. The root changes freely. These changes of the tensor
are orthogonal to one another, and each is as long as its W (Koch and Lubich, 2010; Holtz, Rohwedder
and Schneider, 2012).
"""

import functools
import math
import operator
from abc import abstractmethod
from collections.abc import Hashable, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor

from ..helpers.trees import Tree, leaves
from .bonds import Bond, Dual, damped_qr, product, rounded
from .coordinates import Complement, end_to_end
from .internal import conform_tree, converting_arguments, not_real
from .manifold import Device, Manifold, spread_over, standard_normal
from .matrices import or_one, symmetric_part
from .observed import by_mode, observations
from .orthonormal import q_factor
from .stiefel import Stiefel

Nodes = list[Tensor]  # children before their parents, and so the root last
Shapes = list[tuple[int, ...]]


class _Frame:
    """A point's nodes, and the factors Q and R at each bond."""

    def __init__(self, bonds: Sequence[Bond], nodes: Nodes) -> None:
        self.bonds, self.nodes = bonds, nodes
        self.centres = list(nodes)  # B·Rᵀ
        self.q, self.r, self.inverse = {}, {}, {}
        for t, lower, parent, upper in reversed(bonds):
            self.q[t], self.r[t], self.inverse[t] = damped_qr(upper.unfold(self.centres[parent]))
            self.centres[t] = lower.times(nodes[t], self.r[t].mT)

    def velocity(self, parts: Nodes) -> Nodes:
        below = [lower.times(parts[t], self.inverse[t].mT) for t, lower, _, _ in self.bonds]
        return [*below, parts[-1]]

    def gradient(self, derivatives: Nodes) -> Nodes:
        """The adjoint of `velocity`."""
        below = [lower.times(derivatives[t], self.inverse[t]) for t, lower, _, _ in self.bonds]
        return _tangent_parts(self.bonds, self.nodes, [*below, derivatives[-1]])

    def rates_of_r(self, parts: Nodes) -> dict[int, Tensor]:
        """Qᵀ times the rate of Q·R along a tangent vector, at each bond."""
        rates, centres = {}, list(parts)
        for t, lower, parent, upper in reversed(self.bonds):
            rates[t] = self.q[t].mT @ upper.unfold(centres[parent])
            centres[t] = parts[t] + lower.times(self.nodes[t], rates[t].mT)
        return rates

    def projected(self, duals: list[Dual]) -> Nodes:
        """Project the rate of change of another network, whose ranks may differ.

        That is the gradient of its inner product with this one: a sweep up, and then its adjoint.
        """
        duals, before, inner = list(duals), {}, {}
        for t, lower, parent, upper in self.bonds:
            inner[t], before[t] = product(lower.overlap, duals[t], self.nodes[t]), duals[parent]
            duals[parent] = product(upper.times, duals[parent], inner[t])
        derivatives = [node.rate for node in duals]
        adjoints: list[Dual | Tensor] = list(self.nodes)
        for t, lower, parent, upper in reversed(self.bonds):
            outer = product(upper.overlap, before[t], adjoints[parent])
            derivatives[t] = product(lower.times, duals[t], outer).rate
            for node, axis, matrix in ((t, lower, outer), (parent, upper, inner[t])):
                adjoints[node] = product(axis.times, adjoints[node], matrix.mT)
        return self.gradient(derivatives)


def _tangent_parts(bonds: Sequence[Bond], nodes: Nodes, parts: Nodes) -> Nodes:
    below = [
        parts[t] - lower.times(nodes[t], lower.overlap(nodes[t], parts[t]))
        for t, lower, _, _ in bonds
    ]
    return [*below, parts[-1]]


class TensorNetwork(Manifold):
    """The base of `FixedRankTucker` and `FixedRankTensorTrain`, which say what their tree is."""

    shape: tuple[int, ...]
    """The shape of the full tensor."""
    ranks: tuple[int, ...]
    """The ranks. Those of a tensor train are the inner ones, without the outer 1s."""

    def __init__(self, shape: tuple[int, ...], ranks: tuple[int, ...], bonds: list[Bond]) -> None:
        self.shape, self.ranks, self._bonds = shape, ranks, bonds
        self._shapes = self._node_shapes(ranks)
        if (feasible := self._feasible(ranks)) != ranks:
            raise ValueError(
                f"No tensor of shape {shape} has the ranks {ranks} of {type(self).__name__}: "
                f"{self._rule}. Use lower ranks, such as {feasible}."
            )
        self.dim = sum(map(math.prod, self._shapes)) - sum(rank**2 for rank in ranks)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.shape}, {self.ranks})"

    # What a format gives.

    _rule: str  # which ranks are feasible, in words

    @abstractmethod
    def _node_shapes(self, ranks: Sequence[int]) -> Shapes: ...

    @abstractmethod
    def _nodes(self, tree: Tree) -> Nodes:
        """The tensors of a point or a tangent vector."""

    @abstractmethod
    def _point(self, nodes: Nodes) -> Tree: ...

    @abstractmethod
    def _tangent(self, parts: Nodes) -> Tree: ...

    @abstractmethod
    def _entries(self, nodes: Nodes, indices: Sequence[Tensor]) -> Tensor:
        """The tensor's entries, at one vector of indices for each mode."""

    @abstractmethod
    def _full(self, nodes: Nodes) -> Tensor: ...

    @abstractmethod
    def _decomposed(self, tensor: Tensor) -> Nodes:
        """The nodes of a full tensor, by truncated SVDs."""

    @abstractmethod
    def _estimated(self, indices: Sequence[Tensor], values: Tensor) -> Nodes:
        """As `_decomposed`, from some entries, and up to a factor."""

    # Reading a tensor, and making one.

    @converting_arguments
    def entries(self, point: Tree, indices: Any) -> Tensor:
        """Chosen entries of the tensor, which is not formed. Use this in a cost.

        `indices` has a row for each entry, as `mask.nonzero()` does. Or it is a tuple with a tensor
        of indices for each mode, as in `tensor[i, j, k]`.
        """
        nodes = self._network(point)
        vectors, shape = by_mode(self, indices, len(self.shape))
        found = self._entries(nodes, vectors)
        return found.reshape(found.shape[:-1] + shape)

    @converting_arguments
    def full(self, point: Tree) -> Tensor:
        """The full tensor. It takes the memory of all its entries."""
        return self._full(self._network(point))

    @converting_arguments
    def spectral_start(self, indices: Any, values: Any) -> Tree:
        """A start for completion, from the entries `values` at `indices`, which lie at random.

        Its subspaces are the leading ones of the unfoldings, estimated from those entries alone.
        `indices` is as for `entries`. The point has the dtype and the device of `values`.
        """
        vectors, values = observations(self, self.shape, indices, values)
        unit = or_one(values.abs().amax())  # so that no square overflows
        *below, root = self._estimated(vectors, values / unit)
        guess = self._entries([*below, root], vectors)
        best = guess @ (values / unit) / or_one(guess @ guess)
        return self.project_point(self._point([*below, root * best * unit]))

    def project_point(self, point: Tree) -> Tree:
        """A point near a full tensor, or near one in this format with any factors and ranks.

        It truncates SVDs. The error is at most √order times that of the nearest point.
        """
        is_full = isinstance(point, Tensor)
        given = [*map(self._real, [self._with_shape(point)] if is_full else self._network(point))]
        remedy = "For a tensor with unknown entries, use spectral_start(indices, values)."
        if any(tensor.layout is not torch.strided for tensor in given):
            raise TypeError(f"project_point of {self} takes no sparse tensor. {remedy}")
        if not all(tensor.isfinite().all() for tensor in given):
            raise ValueError(f"project_point of {self} got NaN or infinite entries. {remedy}")
        nodes = rounded(self._bonds, self._decomposed(*given) if is_full else given, self.ranks)
        return self._point([node.contiguous() for node in nodes])

    def random_point(
        self,
        *,
        generator: torch.Generator | None = None,
        dtype: torch.dtype = torch.float64,
        device: Device = None,
    ) -> Tree:
        return self._random_points((), generator, dtype, device)

    def _random_points(
        self,
        counts: tuple[int, ...],
        generator: torch.Generator | None,
        dtype: torch.dtype,
        device: Device,
    ) -> Tree:
        *nodes, size = (
            standard_normal(counts + shape, generator, dtype.to_real(), device)
            for shape in (*self._shapes, ())
        )
        # Orthonormalising along each bond in turn evens out the singular values.
        ends = [(parent, upper) for _, _, parent, upper in self._bonds]
        ends += [(t, lower) for t, lower, _, _ in self._bonds]
        for t, axis in ends * 3:
            nodes[t] = axis.fold(q_factor(axis.unfold(nodes[t])), nodes[t])
        size = (1 + size.sigmoid()) * math.sqrt(max(self.ranks, default=1))
        nodes[-1] = nodes[-1] * spread_over(size / self._flat(nodes)[-1].norm(dim=-1), nodes[-1])
        return self._point([node.contiguous() for node in nodes])

    def contains(self, point: Tree) -> Tensor:
        nodes = self._nodes(point)
        pairs = zip(nodes, self._shapes, strict=True)
        if any(node.shape[-len(shape) :] != shape or node.is_complex() for node, shape in pairs):
            return torch.tensor(False, device=nodes[-1].device)
        at = _Frame(self._bonds, [*map(self._real, nodes)])
        tests = [self._flat(nodes)[-1].isfinite().all(-1)]
        for t, lower, _, _ in self._bonds:
            columns = lower.unfold(nodes[t])
            has_rank = at.q[t].square().sum((-2, -1)) > self.ranks[t] - 0.5
            tests += [Stiefel(*columns.shape[-2:]).contains(columns), has_rank]
        return functools.reduce(torch.logical_and, tests)

    # The geometry.

    def inner_product(self, point: Tree, tangent_vector_a: Tree, tangent_vector_b: Tree) -> Tensor:
        parts = zip(self._nodes(tangent_vector_a), self._nodes(tangent_vector_b), strict=True)
        first, *rest = (
            (a * b).sum(tuple(range(-len(shape), 0)))
            for (a, b), shape in zip(parts, self._shapes, strict=True)
        )
        return sum(rest, first)

    def projection(self, point: Tree, vector: Tree) -> Tree:
        if isinstance(vector, Tensor):
            return self.euclidean_to_riemannian_gradient(point, self._pulled_back(point, vector))
        # The tensor is linear in its root, so it is its own rate of change as that grows.
        *below, root = self._network(vector)
        duals = [*(Dual(node, torch.zeros_like(node)) for node in below), Dual(root, root)]
        return self._tangent(self._frame(point).projected(duals))

    def to_tangent_space(self, point: Tree, vector: Tree) -> Tree:
        return self._tangent(_tangent_parts(self._bonds, self._nodes(point), self._nodes(vector)))

    def embedding(self, point: Tree, tangent_vector: Tree) -> Tree:
        """The tangent vector as a tensor in the format of a point, with twice the ranks."""
        duals = self._duals(self._frame(point), tangent_vector)
        for t, _, parent, upper in self._bonds:
            (value, rate), rank = duals[parent], self.ranks[t]
            rate = upper.padded(rate, 0, rank) + upper.padded(value, rank, 0)
            duals[parent] = Dual(upper.padded(value, 0, rank), rate)
        below = [torch.cat(torch.broadcast_tensors(*node), -1) for node in duals[:-1]]
        return self._point([*below, duals[-1].rate])

    def zero_vector(self, point: Tree) -> Tree:
        return self._tangent([*map(torch.zeros_like, self._nodes(point))])

    def euclidean_to_riemannian_gradient(self, point: Tree, euclidean_gradient: Tree) -> Tree:
        """`euclidean_gradient` holds the cost's derivatives by the tensors of the point."""
        return self._tangent(self._frame(point).gradient(self._nodes(euclidean_gradient)))

    def euclidean_to_riemannian_hessian(
        self, point: Tree, euclidean_gradient: Tree, euclidean_hessian: Tree, tangent_vector: Tree
    ) -> Tree:
        """`euclidean_hessian` is the change of those derivatives as the nodes follow the vector.

        Let Z be the Riemannian gradient. The function ⟨Z, ·⟩ has no Hessian here, and the cost less
        that function is stationary. So its Hessian may be taken along any curves, and we take those
        that keep the nodes orthonormal. A cost may therefore count on that.
        """
        at, derivatives = self._frame(point), self._nodes(euclidean_gradient)
        Z, V = at.gradient(derivatives), self._nodes(tangent_vector)
        result = self._nodes(euclidean_hessian)
        z, v = at.velocity(Z), at.velocity(V)
        r_along_z, r_along_v = at.rates_of_r(Z), at.rates_of_r(V)
        # The Euclidean Hessian of ⟨Z, X⟩ couples a node only with its ancestors and descendants.
        # The terms from above come through the rates of R, and those from below are passed up.
        from_below: dict[int, Tensor] = {}
        for t, lower, parent, upper in self._bonds:
            node, r = at.nodes[t], at.r[t]
            multipliers = symmetric_part(lower.overlap(node, derivatives[t]) - r_along_z[t].mT @ r)
            result[t] = result[t] - lower.times(v[t], multipliers) - lower.times(Z[t], r_along_v[t])
            overlap = lower.overlap(z[t], v[t])
            if t in from_below:
                result[t] = result[t] - lower.times(from_below[t], r.mT @ r)
                overlap = overlap + lower.overlap(from_below[t], node)
            from_below[parent] = upper.times(at.nodes[parent], overlap) + from_below.get(parent, 0)
        result[-1] = result[-1] - from_below.get(len(self._bonds), 0)
        return self._tangent(at.gradient(result))

    def retraction(self, point: Tree, tangent_vector: Tree) -> Tree:
        """X + V projected, at each bond, onto the span of (X + V)·Q. This is of second order."""
        at = self._frame(point)
        duals, rates = self._duals(at, tangent_vector), at.rates_of_r(self._nodes(tangent_vector))
        below = []
        for t, lower, parent, upper in self._bonds:
            value, rate = map(lower.unfold, duals[t])
            basis = q_factor(value + rate + value @ (at.inverse[t] @ rates[t]).mT)
            below.append(lower.fold(basis, at.nodes[t]))
            overlap = Dual(value.mT @ basis, rate.mT @ basis)
            duals[parent] = product(upper.times, duals[parent], overlap)
        return self._point([*below, duals[-1].value + duals[-1].rate])

    def inverse_retraction(self, point_a: Tree, point_b: Tree) -> Tree:
        *below, root = self._nodes(self.projection(point_a, point_b))
        return self._tangent([*below, root - self._nodes(point_a)[-1]])

    def transport(self, point_a: Tree, point_b: Tree, tangent_vector_a: Tree) -> Tree:
        # As the base class does, but without the embedding, whose core has 2^order times the size.
        duals = self._duals(self._frame(point_a), tangent_vector_a)
        return self._tangent(self._frame(point_b).projected(duals))

    def point_velocity(self, point: Tree, tangent_vector: Tree) -> Tree:
        return self._point(self._frame(point).velocity(self._nodes(tangent_vector)))

    def point_as_tangent(self, point: Tree) -> Tree:
        return self._tangent(self._frame(point).centres)

    def point_magnitude(self, point: Tree) -> Tensor:
        return self._nodes(point)[-1].abs().amax()

    def point_invariants(self, point: Tree) -> Tensor:
        return self.full(point).flatten()

    def _in_closed_basis(self, point: Tree, vector: Tree) -> Tensor:
        nodes, parts = self._nodes(point), self._nodes(vector)
        below = [
            Complement(lower.unfold(nodes[t])).coordinates(lower.unfold(parts[t])).flatten(-2)
            for t, lower, _, _ in self._bonds
        ]
        root, _ = torch.broadcast_tensors(self._flat(parts)[-1], self._flat(nodes)[-1])
        return end_to_end([*below, root])

    def _from_closed_basis(self, point: Tree, coordinates: Tensor) -> Tree:
        nodes, root = self._nodes(point), self._shapes[-1]
        leading = numpy.broadcast_shapes(nodes[-1].shape[: -len(root)], coordinates.shape[:-1])
        rest, below = coordinates.expand(*leading, self.dim), []
        for t, lower, _, _ in self._bonds:
            rows, rank = (columns := lower.unfold(nodes[t])).shape[-2:]
            own, rest = rest.tensor_split([(rows - rank) * rank], -1)
            part = Complement(columns).columns(own.unflatten(-1, (rows - rank, rank)))
            below.append(lower.fold(part, nodes[t]))
        return self._tangent([*below, rest.unflatten(-1, root)])

    def _frame(self, point: Tree) -> _Frame:
        return _Frame(self._bonds, self._nodes(point))

    def _duals(self, at: _Frame, tangent_vector: Tree) -> list[Dual]:
        return [*map(Dual, at.nodes, at.velocity(self._nodes(tangent_vector)))]

    def _flat(self, nodes: Nodes) -> Nodes:
        return [node.flatten(-len(shape)) for node, shape in zip(nodes, self._shapes, strict=True)]

    def _pulled_back(self, point: Tree, tensor: Tensor) -> Tree:
        """The derivatives of ⟨tensor, X⟩ by the nodes of X, for a dense or a sparse tensor."""
        nodes = self._nodes(point)
        leading = tuple(self._with_shape(tensor).shape[: -len(self.shape)])
        if tensor.is_sparse and not leading:
            tensor = tensor.coalesce()
            read: Any = functools.partial(self._entries, indices=tensor.indices().unbind())
            weights = tensor.values()
        else:
            read, weights = self._full, tensor.to_dense()
        leading = numpy.broadcast_shapes(leading, self._flat(nodes)[-1].shape[:-1])
        nodes = [n.expand(*leading, *shape) for n, shape in zip(nodes, self._shapes, strict=True)]
        image, pull = torch.func.vjp(read, nodes)[:2]
        return self._point(*pull(weights.to(image.dtype).expand_as(image)))

    # Arguments.

    def _feasible(self, ranks: tuple[int, ...]) -> tuple[int, ...]:
        """`ranks`, lowered until no bond's axis is longer than the rest of its node is large."""
        sizes = [*map(math.prod, self._node_shapes(ranks))]
        for t, _, parent, _ in self._bonds:
            if (most := min(sizes[t], sizes[parent]) // ranks[t]) < ranks[t]:
                return self._feasible((*ranks[:t], most, *ranks[t + 1 :]))
        return ranks

    def _network(self, tree: Tree) -> Nodes:
        """The nodes of a tensor of this shape and format, with any ranks."""
        nodes = self._nodes(tree)
        pairs = zip(nodes, self._shapes, strict=True)
        found = [tuple(node.shape[-len(shape) :]) for node, shape in pairs]
        ranks = [shape[-1] if shape else 0 for shape in found[:-1]]
        if found != self._node_shapes(ranks):
            raise ValueError(
                f"Tensors of shapes {found} do not make one of shape {self.shape} in the format of "
                f"{self}. Apart from the ranks, they need the shapes {self._shapes}."
            )
        return nodes

    def _with_shape(self, tensor: Tensor) -> Tensor:
        if tensor.shape[-len(self.shape) :] != self.shape:
            raise ValueError(
                f"The tensor has shape {tuple(tensor.shape)}, but {self} needs last axes of shape "
                f"{self.shape}."
            )
        return tensor

    def _real(self, tensor: Tensor) -> Tensor:
        if tensor.is_complex():
            raise not_real(self, "The tensor")
        return tensor if tensor.is_floating_point() else tensor.double()

    def _conform(self, value: object, name: str, counts: tuple[int, ...] = ()) -> Tree:
        like = self._point([torch.empty(shape, device="meta") for shape in self._shapes])
        try:
            self._nodes(value)
        except TypeError as error:
            raise TypeError(f"{name} is no point. {error}") from None
        point = conform_tree(value, like, counts, name, self)
        if any(node.is_complex() for node in leaves(point)) and not self.has_complex_points:
            raise not_real(self, name)
        return point

    def _conform_tangent(self, value: object, name: str, counts: tuple[int, ...] = ()) -> Tree:
        like = self._tangent([torch.empty(shape, device="meta") for shape in self._shapes])
        return conform_tree(value, like, counts, name, self)

    def _constructor_key(self) -> Hashable | None:
        return self.shape, self.ranks


def sizes_in(owner: object, name: str, value: Any, copies: int | None = None) -> tuple[int, ...]:
    """Check a constructor's sequence of sizes. With `copies`, one integer stands for that many."""
    kind = "a sequence of positive integers" + ", or one for all" * (copies is not None)
    complaint = f"The {name} of {type(owner).__name__} must be {kind}, but got {value!r}."
    try:
        is_one = copies is not None and numpy.ndim(value) == 0
        sizes = tuple(map(operator.index, [value] if is_one else value))
    except (TypeError, ValueError):
        raise TypeError(complaint) from None
    if any(size < 1 for size in sizes) or (copies is None and not sizes):
        raise ValueError(complaint)
    return sizes * copies if is_one and copies is not None else sizes
