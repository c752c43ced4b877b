"""`NormalEquations`: the sparse factorisation of JᵀJ for one pattern of J, by cholesky.h.

The pattern is analysed once. Each factorisation then takes the products of J with a few sums of
unit vectors, no two of which meet in a row (Curtis, Powell and Reid, 1974). problem/sparsity.py
supplies both. The C is the same for all problems, so a new pattern compiles nothing.
"""

import ctypes
import functools
from typing import Any, NamedTuple

import numpy
from numpy.typing import NDArray

from ..trace.dependence import NotSparse
from .source import header
from .target import this_cpu
from .toolchain import Library

Integers = NDArray[numpy.int64]
Reals = NDArray[numpy.float64]

MAX_ENTRIES = 2**28
"""Of the factor, and of the products: 2 GB each."""

_MAX_COLOURS = 1024
_OVERREAD = 32  # entries, by which whole vectors may pass the end of an array


@functools.cache
def _library() -> Library:
    target = this_cpu()
    parts = f"#define VECTOR_BYTES {target.vector_bytes}", header("vectors.h"), header("cholesky.h")
    return Library("\n".join(parts), target)


def _call(name: str, *arguments: Any) -> int:
    def in_c(argument: Any) -> Any:
        if isinstance(argument, numpy.ndarray):
            return ctypes.c_void_p(argument.ctypes.data)
        if isinstance(argument, float):
            return ctypes.c_double(argument)
        return None if argument is None else ctypes.c_int64(argument)

    return int(_library().function(name)(*map(in_c, arguments)))


def _zeros(count: int) -> Integers:
    return numpy.zeros(count, numpy.int64)


def _begins(lengths: Any) -> Integers:
    return numpy.concatenate([_zeros(1), numpy.cumsum(lengths, dtype=numpy.int64)])


class _Lists(NamedTuple):
    begins: Integers
    items: Integers

    @property
    def lengths(self) -> Integers:
        return numpy.diff(self.begins)

    @property
    def owners(self) -> Integers:
        """The list of each item."""
        return numpy.repeat(numpy.arange(len(self.begins) - 1), self.lengths)

    def only(self, is_kept: Any) -> "_Lists":
        return _Lists(_begins(is_kept)[self.begins], self.items[is_kept])


def _graph(cliques: _Lists, nodes: int) -> _Lists:
    at_node = _begins(numpy.bincount(cliques.items, minlength=nodes))
    of_nodes = at_node, cliques.owners[numpy.argsort(cliques.items, kind="stable")]
    given = nodes, *of_nodes, *cliques, _zeros(nodes), (begins := _zeros(nodes + 1))
    _call("find_graph", *given, None)
    _call("find_graph", *given, adjacent := _zeros(begins[-1]))
    return _Lists(begins, adjacent)


def _ordering(graph: _Lists, sizes: Integers) -> Integers:
    """Landmarks first, and the rest by nested dissection. Gives the place of each node.

    A landmark has at most half the neighbours that each of those has, so no two are adjacent.
    """
    import pymetis  # only here, since few solves need it

    nodes, owners, degrees = len(sizes), graph.owners, graph.lengths
    rivals = numpy.bincount(owners, 2 * degrees[owners] > degrees[graph.items], nodes)
    first, rest = numpy.flatnonzero(rivals == 0), numpy.flatnonzero(rivals)
    if len(first):
        # To eliminate a landmark joins its neighbours. Each other edge is a clique of two.
        joined, is_left = graph.only(rivals[owners] == 0), rivals[owners] * rivals[graph.items] > 0
        pairs = numpy.stack([owners[is_left], graph.items[is_left]], 1).ravel()
        begins = _begins(numpy.concatenate([joined.lengths, numpy.full(len(pairs) // 2, 2)]))
        items = _begins(rivals > 0)[numpy.concatenate([joined.items, pairs])]
        graph = _graph(_Lists(begins, items), len(rest))
    if len(graph.items):
        adjacency = pymetis.CSRAdjacency(*graph)
        rest = rest[numpy.asarray(pymetis.nested_dissection(adjacency)[0])]
    return numpy.argsort(numpy.concatenate([first, rest]))


def _renumbered(graph: _Lists, places: Integers) -> _Lists:
    order = numpy.argsort(places)
    begins = _begins(lengths := graph.lengths[order])
    taken = numpy.arange(begins[-1]) + numpy.repeat(graph.begins[order] - begins[:-1], lengths)
    return _Lists(begins, places[graph.items[taken]])


class NormalEquations:
    def __init__(self, pattern: NDArray[numpy.int32], sizes: Integers) -> None:
        """`pattern` is as `dependence` gives it. `sizes` are the numbers of variables by block."""
        nodes, count = len(sizes), len(pattern)
        starts = numpy.flatnonzero(numpy.r_[True, (pattern[1:] != pattern[:-1]).any(1)])
        runs = pattern[starts].astype(numpy.int64) - 1
        cliques = _Lists(_begins((runs >= 0).sum(1)), runs[runs >= 0])
        graph = _graph(cliques, nodes)
        limit, first = min(_MAX_COLOURS, MAX_ENTRIES // count), _zeros(nodes)
        passes = _call("colour", nodes, *graph, sizes, limit, _zeros(limit), first)
        if passes < 0:
            raise NotSparse(f"their Jacobian would take more than {limit:,} products")
        within = numpy.arange(sizes.sum()) - numpy.repeat(_begins(sizes)[:-1], sizes)
        self.colours: Integers = numpy.repeat(first, sizes) + within
        """Of each variable. Row k of `products` must be J times the sum of those of colour k."""
        self.products: Reals = numpy.zeros((passes, count))
        self.jacobian_entries = int(numpy.r_[0, sizes][pattern].sum())

        places = _ordering(graph, sizes)
        parent, below = _zeros(nodes), _zeros(nodes)
        in_order = nodes, *_renumbered(graph, places), sizes[numpy.argsort(places)]
        if not _call("eliminate", *in_order, MAX_ENTRIES, _zeros(nodes), parent, below):
            raise NotSparse(f"the factor of JᵀJ would take over {8 * MAX_ENTRIES // 2**30} GB")
        _call("postorder", nodes, parent, _zeros(nodes), _zeros(nodes), later := _zeros(nodes))
        order, places = numpy.argsort(later), later[places]
        parent = numpy.r_[later, -1][parent[order]]
        own_sizes = sizes[numpy.argsort(places)]
        self._column = numpy.repeat(_begins(own_sizes)[places], sizes) + within  # of each variable
        runs = numpy.sort(numpy.r_[places, -1][runs], 1)
        cliques = cliques._replace(items=runs[runs >= 0])
        rows = starts, numpy.r_[starts[1:], count]
        self._lay_out(_renumbered(graph, places), own_sizes, parent, below[order], cliques, rows)

    def _lay_out(
        self,
        graph: _Lists,
        sizes: Integers,
        parent: Integers,
        below: Integers,
        cliques: _Lists,
        rows: tuple[Integers, Integers],
    ) -> None:
        """Fills `struct factor`."""
        nodes, columns = len(sizes), _begins(sizes)
        _call("find_supernodes", nodes, parent, below, sizes, owner := _zeros(nodes))
        last = numpy.flatnonzero(numpy.r_[numpy.diff(owner), 1])
        first_column = numpy.r_[0, columns[last + 1]]
        widths, count, total = numpy.diff(first_column), len(last), int(columns[-1])
        heights = widths + below[last]
        at_rows, at_panel = _begins(heights), _begins(widths * heights)
        self.operations = float(((heights**3.0 - below[last] ** 3.0) / 3).sum())
        self.factor_entries = int(at_panel[-1])
        self._diagonal, colours = numpy.zeros(total), _zeros(total)
        colours[self._column] = self.colours
        widest = int(cliques.lengths.max() * sizes.max())
        self._arrays = [
            *(first_column, at_rows, at_panel, _zeros(at_rows[-1])),
            *(owner, numpy.repeat(owner, sizes), columns, colours, *cliques, *rows),
            _zeros((cliques.lengths * (cliques.lengths + 1) // 2).sum()),
            *(numpy.zeros(self.factor_entries + _OVERREAD), self._diagonal),
            numpy.zeros(max(heights.max(), 9 * (widest + _OVERREAD))),
            *map(_zeros, (total, total, count, count, count)),
        ]
        addresses = (array.ctypes.data for array in self._arrays)
        self._factor = numpy.array([count, len(rows[0]), *addresses], numpy.int64)
        _call("find_rows", self._factor, nodes, *graph, numpy.r_[owner, -1][parent[last]])

    def factorise(self, shift: float, damping: Reals | float = 0.0) -> float:
        """JᵀJ + shift·diag(JᵀJ) + diag(damping).

        Gives the least pivot as a share of its entry in JᵀJ, or 0 on failure.
        """
        least, added = numpy.zeros(1), numpy.empty_like(self._diagonal)
        added[self._column] = damping
        products = self.products, self.products.shape[1]
        return _call("factorise", self._factor, *products, shift, added, least) * float(least[0])

    @property
    def diagonal(self) -> Reals:
        """Of JᵀJ, as it was last factorised."""
        return self._diagonal[self._column]

    def solve(self, vector: Reals) -> Reals:
        x = numpy.empty_like(self._diagonal)
        x[self._column] = vector
        _call("solve", self._factor, x)
        return x[self._column]
