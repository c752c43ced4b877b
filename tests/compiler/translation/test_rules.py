"""Each rule against the operator that it replaces, with first and second derivatives."""

import itertools
import math

import pytest
import torch
from torch.nn import functional as F

from manifold_opt.compiler.ir.program import POINTWISE
from manifold_opt.compiler.translation.rules import RULES
from manifold_opt.compiler.translation.rules.table import Rule

from ...support.programs import (
    BACKENDS,
    FLOATS,
    INTEGERS,
    Case,
    Compiled,
    Draw,
    all_pairs,
    check,
    closely,
    exactly,
    special_values,
    with_derivatives,
)

floats = pytest.mark.parametrize("dtype", FLOATS, ids=str)
aten, linalg, special, inf = torch.ops.aten, torch.linalg, torch.special, math.inf

ACTIVATIONS = [
    *(F.relu, F.relu6, F.elu, F.selu, F.celu, F.leaky_relu, F.gelu, F.logsigmoid, F.silu, F.mish),
    *(F.hardshrink, F.softshrink, F.tanhshrink, F.softsign, F.softplus, F.hardswish, F.hardtanh),
    *(torch.sigmoid, torch.tanh),
    lambda x: F.elu(x, 0.7),
    lambda x: F.elu(x.clone(), 0.7, inplace=True),
    lambda x: F.celu(x, 0.7),
    lambda x: F.leaky_relu(x.clone(), 0.3, inplace=True),
    lambda x: F.gelu(x, approximate="tanh"),
    lambda x: F.softplus(x, 2.0, 3.0),
    lambda x: F.hardtanh(x, -0.5, 2.0),
    lambda x: (F.hardshrink(x, 1.0), F.softshrink(x, 2.0)),
    lambda x: F.threshold(x, 0.5, -2.0),
]
UNARY = [
    *(torch.abs, torch.neg, torch.sign, torch.sgn, torch.frac, torch.square, torch.nan_to_num),
    *(torch.deg2rad, torch.rad2deg, torch.sin, torch.cos, torch.atan, torch.asinh, torch.erf),
    *(torch.isnan, torch.isinf, torch.isfinite, torch.isposinf, torch.isneginf, torch.signbit),
    lambda x: x.nan_to_num(1.0, 2.0, -3.0),
    lambda x: (x.clamp(-1, 2), x.clamp(min=0.5), x.clamp(max=0), x.clamp(1, -1)),
    lambda x: (x.clamp_min(0), x.clamp_max(1)),
    lambda x: (x**0, x**1, x**2, x**3),
    lambda x: (1 - x, x + 2, 3 * x, x / 4, x % 2, x.masked_fill(x > 1, 3.0)),
]
OF_FRACTIONS = [
    *(torch.reciprocal, torch.rsqrt, torch.sqrt, torch.log, torch.log1p, torch.log2, torch.exp),
    *(torch.expm1, torch.tan, torch.acos, torch.atanh, torch.logit, special.entr),
    lambda x: x.logit(0.25),
    lambda x: (x**4, 2**x, x**1.5),
    lambda x: (x**0.5, x**-0.5, x**-1, x**-2, 3 / x),
]
BINARY = [
    *(torch.maximum, torch.minimum, torch.max, torch.min, torch.fmax, torch.fmin, torch.copysign),
    *(torch.logaddexp, torch.logaddexp2, torch.logical_and, torch.logical_xor),
    lambda x, y: (x.add(y, alpha=2), x.sub(y, alpha=0.5), torch.rsub(x, y, alpha=-1)),
    lambda x, y: torch.where(x > y, x, 2.0),
    lambda x, y: x.clamp(y, y + 1),
    lambda x, y: x.addcmul(x, y, value=0.5),
    lambda x, y: torch.heaviside(x.detach(), y.detach()),
    lambda x, y: aten._prelu_kernel(x, y),
]
WITH_POSITIVE_SECOND = [
    *(torch.div, torch.xlogy, special.xlog1py, torch.remainder, torch.fmod, torch.atan2),
    torch.hypot,
    lambda x, y: (x.div(y, rounding_mode="floor"), x.div(y, rounding_mode="trunc")),
    lambda x, y: x.detach() // -y.detach(),
    lambda x, y: x.addcdiv(x, y, value=2),
]
ALONG_AXES = [
    *(torch.sum, torch.mean, torch.nansum, torch.nanmean, torch.amax, torch.amin, torch.var),
    *(torch.std, torch.var_mean, torch.std_mean, torch.logsumexp, torch.count_nonzero),
    lambda x, dim: (x.sum(dim, keepdim=True), x.var(dim, correction=0, keepdim=True)),
    lambda x, dim: ((x > 1).any(dim), (x > -1).all(dim)),
    *(lambda x, dim, p=p: linalg.vector_norm(x, p, dim) for p in (0, 1, 2, 3, inf, -inf)),
]
ALONG_ONE_AXIS = [
    *(torch.softmax, torch.log_softmax, F.softmin, torch.argmax, torch.argmin),
    lambda x, dim: torch.ops.aten._safe_softmax(x, dim),
    lambda x, dim: F.normalize(x, dim=dim),
    lambda x, dim: [*x.detach().max(dim), *x.detach().min(dim, keepdim=True)],
    lambda x, dim: [*x.detach().aminmax(dim=dim), x.detach().prod(dim)],
]
LOSSES = [
    *(F.mse_loss, F.l1_loss, F.huber_loss, F.smooth_l1_loss, F.binary_cross_entropy_with_logits),
    lambda x, y, **how: F.huber_loss(x, y, delta=0.3, **how),
    lambda x, y, **how: F.smooth_l1_loss(x, y, beta=0.3, **how),
    lambda x, y, **how: F.binary_cross_entropy(x.sigmoid(), y.sigmoid(), **how),
    lambda x, y, **how: F.binary_cross_entropy(x.sigmoid(), y.sigmoid(), y.detach()[0], **how),
    lambda x, y, **how: F.binary_cross_entropy_with_logits(
        x, y, y.detach()[0], pos_weight=y.detach()[1], **how
    ),
    lambda x, y, **how: F.soft_margin_loss(x, y.detach().sign(), **how),
    lambda x, y, **how: F.cross_entropy(x, y.softmax(1), **how),
    lambda x, y, **how: F.poisson_nll_loss(x, y, **how),
    lambda x, y, **how: F.triplet_margin_loss(x, y, x * y, **how),
]
# Of two 4×6 matrices.
COMPOSITES = [
    lambda x, y: (x.max(), y.min(), x.argmax(), x.sum(), x.var(), y.std(), x.mean()),
    lambda x, y: (x.norm(), linalg.norm(y, 1), linalg.matrix_norm(x), torch.dist(x, y, 3)),
    lambda x, y: (F.cosine_similarity(x, y), F.pairwise_distance(x, y), torch.dist(x, y)),
    lambda x, y: (F.layer_norm(x, (6,)), F.layer_norm(x, (6,), y[0], y[1], 0.1)),
    lambda x, y: (F.layer_norm(x, (4, 6), y), F.layer_norm(x.detach(), (6,), None, y[0])),
    lambda x, y: F.batch_norm(x, None, None, y[0], y[1], training=True, eps=0.1),
    lambda x, y: (F.rms_norm(x, (6,), y[0]), F.glu(x), F.glu(y, 0), F.prelu(x, y[0])),
    lambda x, y: (x.lerp(y, 0.3), x.lerp(y, 0.9), x.lerp(y, y), y.abs().add(1) ** x),
    lambda x, y: (F.hardsigmoid(4 * x.detach()), (y + 3).sinc(), aten.trace(x.detach()), y.trace()),
    lambda x, y: (F.linear(x, y, y[:, 0]), x @ y[0], x[0] @ y[0], x[0].vdot(y[0])),
    lambda x, y: (x[:, :4].addmm(x, y.T, beta=0.5, alpha=2), x[:, 0].addmv(y, x[0], beta=2)),
    lambda x, y: x[0, :2].baddbmm(x.view(2, 2, 6), y.view(2, 6, 2), alpha=-1),
    lambda x, y: (x.addr(y[:, 0], y[0]), x[0].addr(y[:, 0], y[0], beta=2, alpha=0.5)),
    lambda x, y: (torch.outer(x[0], y[1]), torch.kron(x[:2], y), torch.tensordot(x, y)),
    lambda x, y: (torch.einsum("ij,kj->ik", x, y), torch.einsum("ij,ij,ik->k", x, y, x)),
    lambda x, y: (linalg.cross(x[:, :3], y[:1, 3:]), linalg.cross(x[1:], y[:3], dim=0)),
    lambda x, y: (x.diff(), torch.trapezoid(y), *x.chunk(2, 1), *y.unbind(), x.cov()),
]
MOVES = [
    lambda x, y: (torch.cat([x, y, x[:0]]), torch.cat([x[:, :1], y.T[:4], x], -1)),
    lambda x, y: (torch.cat([x.new_zeros(0), y], 1), torch.cat([x.float(), y.double()])),
    lambda x, y: (torch.stack([x, y], -1), torch.stack([x, y, x], 1), torch.stack([*x[0]])),
    lambda x, y: (F.pad(x, (1, 2)), F.pad(y, (0, 1, 2, 0), value=3.0), F.pad(x, (-1, 2, 1, -2))),
    lambda x, y: (F.pad(x, (2, 1), "circular"), F.pad(y, (-6, 2), value=1.0)),
    lambda x, y: (x.roll(5), x.roll(-1, 0), y.roll((6, 7), (1, 0)), x[0, 0].roll(1)),
    lambda x, y: (x[:, 1:] * x[:, :-1], x[::2] - y[1::2], x[-3:9, 1::4], x[3:1], y[-1, -2]),
    lambda x, y: (x.diagonal(), x.diagonal(3), y.diagonal(-1), x.diagonal(9), x.diag(1)),
    lambda x, y: (x.diag_embed(), y.diag_embed(-1, 0, 2), x[0].diag(2)),
    lambda x, y: (x.tril(), x.tril(-1), y.triu(2), y.view(2, 3, 4).triu()),
    lambda x, y: (x.unfold(1, 3, 1), y.unfold(0, 2, 2), y.unfold(-1, 2, 3)),
    lambda x, y: (x.repeat(2, 1), y.T.repeat(2, 1, 3), x.repeat(0, 2), x.repeat_interleave(2, 1)),
    lambda x, y: (x.slice_scatter(y[:2], 0, -3, None, 2), x.select_scatter(y[:, 0], 1, -2)),
    lambda x, y: (x.diagonal_scatter(y[0, :3], 3), torch.block_diag(x, y[0], y[0, 0], y.T)),
]
FACTORIES = [
    lambda x: (torch.zeros(3), torch.zeros_like(x), x.new_zeros(2, 0), x.clone().zero_()),
    lambda x: (torch.ones(2, 3), torch.ones_like(x, dtype=torch.bool), x.new_ones(())),
    lambda x: (torch.full((3,), 2.5), torch.full_like(x, 7), x.new_full((2,), -3)),
    lambda x: (torch.scalar_tensor(1.5), x.clone().fill_(x[0]), torch.full((2,), 2**62 + 1)),
    lambda x: [y.fill_(1) for y in (torch.empty(2), torch.empty_like(x), x.new_empty(3))],
    lambda x: torch.empty_strided((2, 3), (1, 4)).copy_(x[:3]),
    lambda x: (x.new_empty_strided((2, 3), (1, 2)).copy_(x[0]), aten.lift_fresh_copy(x)),
    lambda x: (torch.arange(5), torch.arange(2, 20, 3, dtype=x.dtype), torch.arange(0)),
    lambda x: (torch.arange(1, -1, -0.25), torch.eye(3, dtype=x.dtype), torch.eye(2, 19)),
    lambda x: [torch.linspace(-1, 2, steps) for steps in (0, 1, 2, 13)],
]


def label(function):
    code = getattr(function, "__code__", None)
    return f"line {code.co_firstlineno}" if function.__name__ == "<lambda>" else function.__name__


def values_of(functions, *args, compare=closely):
    return [Case(label(f), f, args, compare) for f in functions]


def derivatives_of(functions, *args, compare=closely):
    return [Case(label(f), with_derivatives(f), args, compare) for f in functions]


def with_options(functions, *args, **options):
    return [
        Case((label(f), options), with_derivatives(lambda *a, f=f: f(*a, **options)), args, closely)
        for f in functions
    ]


def entry_by_entry(actual, expected):
    """As `closely`, but a huge entry excuses no other."""
    if not expected.is_floating_point():
        return exactly(actual, expected)
    limit = 8 * torch.finfo(expected.dtype).eps * expected.abs().nan_to_num(0, 0).clamp_min(1)
    return ((actual - expected).abs() <= limit) | exactly(actual, expected)


def pointwise_cases(draw):
    kinks = torch.tensor([-3, -2, -1, -0.5, 0, 0.5, 1, 2, 3], dtype=draw.dtype)
    x, y = torch.cat([kinks, 2 * draw.normal(28)]), torch.cat([kinks, draw.normal(28)])
    return [
        *derivatives_of(ACTIVATIONS + UNARY, x),
        *derivatives_of(OF_FRACTIONS, draw.uniform(0.1, 0.9, 37)),
        *derivatives_of(BINARY, x, y),
        *derivatives_of(WITH_POSITIVE_SECOND, x, draw.uniform(0.5, 2, 37)),
    ]


def reduction_cases(draw):
    x = draw.normal(3, 5, 2)
    return [
        *(case for dim in (1, (0, -1)) for case in with_options(ALONG_AXES, x, dim=dim)),
        *(case for dim in (0, -2) for case in with_options(ALONG_ONE_AXIS, x, dim=dim)),
    ]


def loss_cases(draw):
    x, y = draw.normal(4, 6), draw.normal(4, 6)
    reductions = "none", "mean", "sum"
    return [case for how in reductions for case in with_options(LOSSES, x, y, reduction=how)]


def composite_cases(draw):
    return derivatives_of(COMPOSITES, draw.normal(4, 6), draw.normal(4, 6))


def structure_cases(draw):
    moves = derivatives_of(MOVES, draw.whole(4, 6), draw.whole(4, 6), compare=exactly)
    return moves + values_of(FACTORIES, draw.whole(5), compare=exactly)


FAMILIES = [pointwise_cases, reduction_cases, loss_cases, composite_cases, structure_cases]


@floats
@pytest.mark.parametrize("family", FAMILIES)
def test_values_and_derivatives_need_no_callback(family, dtype):
    check(family(Draw(dtype)))


@floats
def test_pointwise_rules_on_special_values(dtype, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # its gelu(inf) is NaN
    values = special_values(dtype)
    values = values[values.abs() != torch.finfo(dtype).max]  # where torch's steps may overflow
    x = torch.cat([values, torch.tensor([-800, -100, -30, 30, 100, 800], dtype=dtype)])
    normal = x[(x == 0) | ~(x.abs() <= torch.finfo(dtype).tiny)]
    check(
        values_of(ACTIVATIONS + UNARY + OF_FRACTIONS, x, compare=entry_by_entry)
        + values_of(BINARY, *all_pairs(x), compare=entry_by_entry)
        + values_of(WITH_POSITIVE_SECOND, *all_pairs(normal), compare=entry_by_entry)
    )


@floats
def test_saturated_activations_have_torchs_derivatives(dtype):
    x = torch.tensor([-800, -100, -30, 30, 100, 800], dtype=dtype)

    def gradient(x, f):
        x = x.detach().requires_grad_()
        y = f(x)
        return torch.autograd.grad(sum(y).sum() if isinstance(y, tuple) else y.sum(), x)

    def at_the_ends(p):
        return F.binary_cross_entropy(p, torch.full_like(p, 0.25), reduction="none")

    ends = torch.tensor([0, 1e-30, 1], dtype=dtype)
    cases = [Case(label(f), gradient, [x, f], entry_by_entry) for f in ACTIVATIONS]
    cases += [Case("gradient", gradient, [ends, at_the_ends], entry_by_entry)]
    check([*cases, Case("value", at_the_ends, [ends], entry_by_entry)])


@floats
def test_reductions_of_special_values_and_ties(dtype):
    values = torch.tensor([0, 1, -2, inf, -inf, math.nan], dtype=dtype)
    x = torch.cartesian_prod(values, values, values)
    functions = [
        f for f in ALONG_AXES + ALONG_ONE_AXIS if f not in (torch.var_mean, torch.std_mean)
    ]
    check(Case(label(f), lambda x, f=f: f(x, dim=1), [x], entry_by_entry) for f in functions)


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
def test_reductions_of_no_entry_or_one():
    draw = Draw(torch.float64)
    may_be_empty = [torch.sum, torch.mean, torch.prod, torch.var, torch.softmax, torch.any]
    may_be_empty += [torch.all, torch.logsumexp, lambda x, dim: linalg.vector_norm(x, 3, dim)]
    pairs = [
        *itertools.product(may_be_empty, [(0,), (0, 3)]),
        *itertools.product(ALONG_AXES + ALONG_ONE_AXIS, [(), (1, 3), (3, 0)]),
    ]
    check(
        Case((label(f), shape), lambda x, f=f: f(x, dim=0), [draw.normal(*shape)], closely)
        for f, shape in pairs
    )


def test_derivatives_of_products_and_extremes_need_no_callback():
    functions = [
        lambda x: (x.prod(1), torch.prod(x, dim=0, keepdim=True), x[:2].prod(), x[:1].prod(0)),
        lambda x: (*x.max(1), *torch.min(x, dim=0, keepdim=True), x.max(dim=-1).values),
    ]
    x = Draw(torch.float64).whole(5, 7, limit=2)  # with zeros and ties
    check(derivatives_of(functions, x, compare=exactly))


def mixed_type_cases():
    functions = [torch.add, torch.mul, torch.div, torch.maximum, torch.lt, torch.eq]
    functions += [torch.logical_or, lambda a, b: torch.where(a > 0, a, b)]
    cases = []
    for first, second in itertools.product([*FLOATS, *INTEGERS, torch.bool], repeat=2):
        a, b = Draw(first).whole(9), Draw(second, seed=1).whole(9)
        cases += values_of(functions, a, b, compare=exactly)
        cases += values_of(functions, a, b[2].clone(), compare=exactly)
    for dtype in [*FLOATS, *INTEGERS, torch.bool]:
        with_numbers = [
            lambda x: (x + 1, x * 0.5, x * True, x / 2, x > 0.5, x == 1, x <= -1.5),
            lambda x: (x.sum(), x.prod(), x.any(), x.amax(), x.sum(dtype=torch.bool), x.clamp(0.5)),
            lambda x: (x.masked_fill(x > 0, 0), torch.where(x > 0, 1, 0.5), x.logical_not()),
            lambda x: (x.isnan(), x.double().mean(), x.count_nonzero(), x.max(x[0]), x**2.0),
        ]
        with_numbers.append(lambda x: x.view(2, 4).index_put((x[:2] > 0,), x[3]))
        cases += values_of(with_numbers, Draw(dtype).whole(8), compare=exactly)
    masks = Draw(torch.bool).whole(9), Draw(torch.bool, seed=1).whole(9)
    cases += values_of([lambda x: x.bitwise_right_shift(1)], Draw(torch.int64).whole(9))
    return cases + values_of([lambda a, b: (a & b, a | b, a ^ b, ~a)], *masks)


def test_type_promotion():
    check(mixed_type_cases())


def test_numbers_are_compared_in_the_dtype_that_torch_uses():
    single, large = torch.tensor([0.1, 0.2]), torch.tensor([2**53, 2**53 + 1, 2**24 + 1])
    check(
        [
            Case("float32", lambda x: (x == 0.1, x > 0.1, x.double() > 0.1), [single]),
            Case("int64", lambda x: (x == 2**53 + 1, x > 2**24, x > 2.0**24, x + 2**60), [large]),
        ]
    )


def test_a_zero_beta_ignores_nan():
    def products(x, a):
        return x.addmm(a, a, beta=0), x[0].addmv(a, a[0], beta=0), x.addr(a[0], a[1], beta=0)

    check([Case("beta", products, [torch.full((3, 3), math.nan), Draw(torch.float32).whole(3, 3)])])


@pytest.mark.parametrize("backend", BACKENDS)
def test_python_numbers_are_inputs(backend):
    def function(x, p):
        scaled = x.addmm(x, x, beta=p), x * p, x.clamp(max=p), x.abs() ** p, torch.full_like(x, p)
        return *scaled, linalg.vector_norm(x, p)

    x = Draw(torch.float64).normal(3, 3)
    compiled = Compiled(lambda x: function(x, 3.5), [x])
    assert not compiled.program.baked_numbers
    for p in (4.0, 2.0, 1.0, 0.0, -1.0, inf, -inf):
        results = compiled.run_on(backend, [x], [p] * len(compiled.numbers))
        for result, expected in zip(results, function(x, p), strict=True):
            assert closely(result, expected).all(), p


def test_a_number_that_chooses_a_formula_is_baked():
    x = torch.ones(3)
    for function in (lambda x: x**2, lambda x: linalg.vector_norm(x, 2.0 * inf)):
        compiled = Compiled(function, [x])
        assert compiled.program.baked_numbers == {0: float(compiled.numbers[0]).hex()}


def test_operators_without_a_rule_are_called():
    x = Draw(torch.float64).normal(4, 6)
    cases = derivatives_of([lambda x: x.sort(1).values], x)
    cases += values_of([lambda x: x.round(decimals=1), lambda x: x.long() << 2], x)
    check(cases, callbacks={"sort", "scatter", "round", "__lshift__"})


def test_every_rule_is_tested(monkeypatch):
    unused = set(RULES)
    for name, (function, accepts) in RULES.items():

        def noted(*args, name=name, function=function, **kwargs):
            unused.discard(name)
            return function(*args, **kwargs)

        monkeypatch.setitem(RULES, name, Rule(noted, accepts))
    cases = [case for family in FAMILIES for case in family(Draw(torch.float64))]
    Compiled(lambda: [case.function(*case.args) for case in cases + mixed_type_cases()], [])
    assert unused - POINTWISE == {"_sparse_addmm"}  # these are tested with their kernels
