"""Lets products with one square matrix of data share their work.

The gradient of tr(XᵀAXN) is AᵀXNᵀ + AXN. Small factors commute with A, which leaves AᵀX and AX.
Those are equal if A is symmetric, which is a matter of its values, and so is tested in each solve.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..windows import Window, compose, whole
from .builder import Builder
from .passes import optimize
from .program import SYMMETRIC, Block, Node, Operand, Program, Value

_LEAST_ROWS = 32


class _Matrix(NamedTuple):
    base: Value
    window: Window

    @classmethod
    def of(cls, value: Value, window: Window | None = None) -> "_Matrix":
        window = window or whole(value.shape)
        while (view := value.made_by("view")) and (direct := compose(window, view.attribute)):
            value, window = view.inputs[0], direct
        return cls(value, window)

    def transposed(self) -> "_Matrix":
        return _Matrix(self.base, self.window.permute([1, 0]))


class _Factor(NamedTuple):
    """An op that may as well be applied after the product with the square matrix."""

    op: str
    operands: tuple[_Matrix, ...] = ()

    @property
    def is_scalar(self) -> bool:
        return self.op != "matmul" and not any(any(m.window.strides) for m in self.operands)


class _Product(NamedTuple):
    """square·thin, or for a node with the square matrix on its right, the transpose of that."""

    node: Node
    square: _Matrix  # as it lies in memory, whichever way the product reads it
    reads_transpose: bool
    scalings: list[_Factor]  # of the square matrix
    thins: list[_Matrix]  # each is the next with one of `factors` applied
    factors: list[_Factor]
    is_mirrored: bool = False


def share_products(program: Program) -> None:
    if program.shares_products:
        return
    body, program.shares_products = program.body, True
    found = {b: [p for node in b.nodes for p in _as_product(node)] for b in body.blocks()}
    # The test of symmetry pays only for a matrix that all steps use.
    constant = {*body.parameters, *(value for node in body.nodes for value in node.outputs)}
    stepping = set(program.main_loop.blocks[0].walk())
    for subroutine in {node.attribute for node in stepping if node.op == "apply"}:
        stepping.update(subroutine.block.walk())
    data = {p.square.base for ps in found.values() for p in ps if p.node in stepping} & constant
    changes = [_share(b, [p for p in ps if p.square.base in data]) for b, ps in found.items()]
    if any(changes):
        optimize(program)  # which hoists the tests, and merges the products that are now equal


def _as_product(node: Node) -> Iterator[_Product]:
    if node.op == "sparse_matmul":
        conversion, thin = node.inputs[0].made_by("call"), _Matrix.of(node.inputs[1])
        assert conversion is not None
        source, reads_transpose = conversion.inputs[0], conversion.attribute.args[1]
        if source.shape[0] == source.shape[1]:
            yield _Product(node, _Matrix.of(source), reads_transpose, [], *_unwound(thin))
    elif node.op == "matmul" and len(node.outputs[0].shape) == 2:
        (rows, inner), columns = node.inputs[0].shape, node.inputs[1].shape[1]
        if inner < _LEAST_ROWS or inner != max(rows, columns) or 2 * min(rows, columns) > inner:
            return
        square, thin = map(_Matrix.of, node.inputs)
        if is_mirrored := columns == inner:
            square, thin = thin.transposed(), square.transposed()
        scalings: list[_Factor] = []
        while (peeled := _peel(square)) and peeled[1].is_scalar:
            square, scalings = peeled[0], [*scalings, peeled[1]]
        if reads_transpose := square.window.strides[0] < square.window.strides[1]:
            square = square.transposed()
        yield _Product(node, square, reads_transpose, scalings, *_unwound(thin), is_mirrored)


def _unwound(thin: _Matrix) -> tuple[list[_Matrix], list[_Factor]]:
    thins, factors = [thin], []
    while peeled := _peel(thins[-1]):
        thins.append(peeled[0])
        factors.append(peeled[1])
    return thins, factors


def _peel(matrix: _Matrix) -> tuple[_Matrix, _Factor] | None:
    """What `matrix` is made from, if that is by scaling or mixing its columns."""
    (base, window), node = matrix, matrix.base.node
    if node is None:
        return None
    if node.op == "neg":
        return _Matrix.of(node.inputs[0], window), _Factor("neg")
    if node.op in ("mul", "div"):
        for rest, factor in (node.inputs, node.inputs[::-1])[: 1 + (node.op == "mul")]:
            spread = compose(window, whole(factor.shape).expand(base.shape))
            if rest.size == base.size and spread and spread.strides[0] == 0:
                row = _Matrix(factor, spread.without_repeats())
                return _Matrix.of(rest, window), _Factor(node.op, (row,))
    if node.op == "matmul" and len(base.shape) == 2:
        thin, mixing = map(_Matrix.of, node.inputs)
        if window == whole(base.shape).permute([1, 0]):
            thin, mixing = mixing.transposed(), thin.transposed()
        elif window != whole(base.shape):
            return None
        if thin.window.shape == window.shape:
            return thin, _Factor("matmul", (mixing,))
    return None


def _share(block: Block, products: Sequence[_Product]) -> bool:
    counts = Counter((p.square, thin) for p in products for thin in p.thins)
    groups: dict[tuple[_Matrix, _Matrix], list[_Product]] = defaultdict(list)
    for p in products:
        groups[max(((p.square, thin) for thin in p.thins), key=counts.__getitem__)].append(p)
    shared = {p.node: (p, key[1], ps) for key, ps in groups.items() if len(ps) > 1 for p in ps}
    builder, nodes, block.nodes = Builder(block), block.nodes, []
    for node in nodes:
        if node not in shared:
            block.nodes.append(node)
            continue
        product, thin, group = shared[node]
        builder.site = node.site
        if len({p.reads_transpose for p in group}) == 2:
            result = _both_products(builder, product, thin)[product.reads_transpose]
        else:
            result = _times(builder, product, thin, product.reads_transpose)
        for op, operands in [
            *product.factors[: product.thins.index(thin)][::-1],
            *product.scalings,
        ]:
            others = [builder.view(*operand) for operand in operands]
            is_product = op == "matmul"
            result = (
                builder.matmul(result, *others)
                if is_product
                else builder.pointwise(op, result, *others)
            )
        window = whole(result.shape).permute([1, 0] if product.is_mirrored else [0, 1])
        builder.add(Node("view", [result], node.outputs, window))
    return bool(shared)


def _both_products(builder: Builder, product: _Product, thin: _Matrix) -> list[Value]:
    """A·thin and Aᵀ·thin."""
    pair = [_square(builder, product, transposed) for transposed in (False, True)]
    if product.node.op == "matmul":
        is_symmetric = builder.reduce("all", builder.pointwise("eq", *pair), [0, 1])
    else:
        is_symmetric = builder.call(_same_entries, pair, pair[0].like((), torch.bool))
    same, other = Block(), Block()
    with builder.inside(same):
        same.results = [_times(builder, product, thin, False, SYMMETRIC)] * 2
    with builder.inside(other):
        other.results = [_times(builder, product, thin, transposed) for transposed in (False, True)]
    condition, results = builder.reshape(is_symmetric, ()), [v.like() for v in other.results]
    return builder.add(Node("branch", [condition], results, blocks=(same, other)))


def _times(
    builder: Builder, product: _Product, thin: _Matrix, transposed: bool, hint: str | None = None
) -> Value:
    operands = [_square(builder, product, transposed), builder.view(*thin)]
    return builder.emit(product.node.op, operands, operands[1].like(), hint)


def _square(builder: Builder, product: _Product, transposed: bool) -> Value:
    if product.node.op == "matmul":
        return builder.view(*(product.square.transposed() if transposed else product.square))
    csr = product.node.inputs[0]
    assert csr.node is not None
    conversion = csr.node.attribute._replace(args=(Operand(0), transposed))
    copy = Value(csr.shape, csr.dtype, csr.device, csr.layout)
    return builder.add(Node("call", [product.square.base], [copy], conversion))[0]


def _same_entries(a: Tensor, b: Tensor) -> Tensor:
    parts = Tensor.crow_indices, Tensor.col_indices, Tensor.values
    return torch.tensor(all(torch.equal(part(a), part(b)) for part in parts), device=a.device)
