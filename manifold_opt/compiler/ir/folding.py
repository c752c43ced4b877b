"""Collects the coefficients in a loop that applies a linear map, as CG does the Hessian.

Autograd gives a second derivative as long chains of products, such as v·a·b + v·c. With a, b and c
fixed during the loop that is v·(ab + c): one coefficient, computed beforehand.
"""

from collections import Counter
from typing import NamedTuple

from ..windows import broadcast_shapes, whole
from .builder import Builder
from .program import Block, Node, Value

_MAX_TERMS = 8


class _LinearTerm(NamedTuple):
    variable: Value
    coefficient: Value | None = None
    is_negated: bool = False


def fold_coefficients(body: Block) -> None:
    """Invariants must have been hoisted. What this leaves unused is dead code."""
    blocks = [block for block in body.blocks() if any(map(_is_linear_loop, block.nodes))]
    uses = body.uses() if blocks else Counter()
    for block in blocks:
        builder, nodes, block.nodes = Builder(block), block.nodes, []
        for node in nodes:
            if _is_linear_loop(node):
                _Folding(builder, node.blocks[0], uses).run()
            block.nodes.append(node)


def _is_linear_loop(node: Node) -> bool:
    return node.op == "loop" and any(inner.is_linear for inner in node.blocks[0].nodes)


class _Folding:
    def __init__(self, before: Builder, loop: Block, uses: Counter[Value]) -> None:
        self._before, self._inside, self._uses = before, Builder(loop), uses
        self._varying = {*loop.parameters, *(v for node in loop.nodes for v in node.outputs)}
        self._sums: dict[Value, list[_LinearTerm]] = {}
        self._coefficients: dict[tuple[str, *tuple[Value, ...]], Value] = {}
        self._made: set[Value] = set()

    def run(self) -> None:
        loop = self._inside.block
        nodes, loop.nodes = loop.nodes, []
        for node in nodes:
            self._before.site = self._inside.site = node.site
            if node.is_linear and self._improves(node):
                result = self._inside.expand(self._total(node.outputs[0]), node.outputs[0].shape)
                self._inside.add(Node("view", [result], node.outputs, whole(result.shape)))
            else:
                loop.nodes.append(node)

    def _improves(self, node: Node) -> bool:
        """Notes what sum of terms the node gives, and says whether that is less work."""
        if node.op not in ("neg", "add", "sub", "mul", "div"):
            return False
        (a, *others), result = node.inputs, node.outputs[0]
        if not result.dtype.is_floating_point:
            return False
        if node.op == "neg":
            self._sums[result] = _negated(self._terms(a))
            return False
        if node.op in ("add", "sub"):
            if not self._varying.issuperset(node.inputs):
                return False
            more = self._terms(others[0])
            terms = self._terms(a) + (_negated(more) if node.op == "sub" else more)
            self._sums[result] = self._merged(terms)
            return len(self._sums[result]) < len(terms)
        is_swapped = node.op == "mul" and others[0] in self._varying
        a, factor = node.inputs[::-1] if is_swapped else node.inputs
        if factor in self._varying:
            return False
        term, *rest = self._terms(a)
        if rest or not self._may_join(term.coefficient, factor):
            term = _LinearTerm(a)
        product = self._scaled(node.op, term.coefficient, factor)
        self._sums[result] = [term._replace(coefficient=product)]
        return product is not factor

    def _terms(self, value: Value) -> list[_LinearTerm]:
        """A sum that others use too is computed once."""
        terms = self._sums.get(value, [])
        is_open = len(terms) == 1 or (1 < len(terms) <= _MAX_TERMS and self._uses[value] == 1)
        return terms if is_open else [_LinearTerm(value)]

    def _may_join(self, coefficient: Value | None, factor: Value) -> bool:
        """Not if that would only add a large array to those which the loop reads."""
        if coefficient is None or coefficient.shape == factor.shape:
            return True
        joined = broadcast_shapes(coefficient.shape, factor.shape)
        return coefficient in self._made and joined == coefficient.shape

    def _merged(self, terms: list[_LinearTerm]) -> list[_LinearTerm]:
        merged: list[_LinearTerm] = []
        for term in terms:
            twins = (i for i, other in enumerate(merged) if _are_alike(term, other))
            if (at := next(twins, None)) is None:
                merged.append(term)
                continue
            first = merged[at]
            a, b = (t.coefficient or self._one(t.variable) for t in (first, term))
            op = "add" if first.is_negated == term.is_negated else "sub"
            merged[at] = first._replace(coefficient=self._coefficient(op, a, b))
        return merged

    def _scaled(self, op: str, coefficient: Value | None, factor: Value) -> Value:
        if coefficient is None and op == "mul":
            return factor
        return self._coefficient(op, coefficient or self._one(factor), factor)

    def _one(self, like: Value) -> Value:
        return self._before.full(like.like(()), 1)

    def _coefficient(self, op: str, a: Value, b: Value) -> Value:
        if (op, a, b) not in self._coefficients:
            self._coefficients[op, a, b] = self._before.pointwise(op, a, b)
            self._made.add(self._coefficients[op, a, b])
        return self._coefficients[op, a, b]

    def _total(self, value: Value) -> Value:
        total = None
        for variable, coefficient, is_negated in self._sums[value]:
            term = self._inside.pointwise("mul", variable, coefficient) if coefficient else variable
            if total is None:
                total = self._inside.pointwise("neg", term) if is_negated else term
            else:
                total = self._inside.pointwise("sub" if is_negated else "add", total, term)
        assert total is not None
        return total


def _negated(terms: list[_LinearTerm]) -> list[_LinearTerm]:
    return [term._replace(is_negated=not term.is_negated) for term in terms]


def _are_alike(a: _LinearTerm, b: _LinearTerm) -> bool:
    """Whether they have one variable, and coefficients whose sum is no larger than both."""
    shapes = [term.coefficient.shape if term.coefficient else () for term in (a, b)]
    return a.variable is b.variable and broadcast_shapes(*shapes) in shapes
