"""The kernels that training needs agree with torch, and values pass between its calls intact."""

import math
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import manifold_opt as mo
from manifold_opt.compiler.cpu import Native, pooling
from manifold_opt.compiler.trace import recurrences

from ..support.programs import FLOATS, Case, Compiled, Draw, check, closely, with_derivatives

WINDOWS = [
    {"kernel_size": 2},
    {"kernel_size": 3, "stride": 2, "padding": 1},
    {"kernel_size": (2, 3), "stride": (3, 2), "ceil_mode": True},
    {"kernel_size": 2, "stride": 1, "dilation": (2, 3), "padding": (1, 0)},
]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_max_pooling_picks_the_entries_that_torch_picks(dtype):
    ties = Draw(dtype).whole(2, 3, 7, 8, limit=2)
    ties[0, 0, :3], ties[1, 2, 2:4, 1] = -math.inf, math.nan
    x, cases = Draw(dtype).normal(2, 2, 5, 6), []
    for window in WINDOWS:
        pool = partial(F.max_pool2d, **window)
        cases.append(Case(str(window), partial(pool, return_indices=True), [ties]))
        cases.append(Case(f"slope {window}", with_derivatives(pool), [x], closely))
    for name, form in {
        "1d": lambda x: F.max_pool1d(x[0], 2),
        "turned": lambda x: pool(x[0].mT),
    }.items():
        cases.append(Case(name, with_derivatives(form), [x], closely))
    check(cases)


def test_large_pooling_stays_with_torch(monkeypatch):
    monkeypatch.setattr(pooling, "MAX_ENTRIES", 15)
    case = Case("pool", partial(F.max_pool2d, kernel_size=2), [Draw(torch.float64).normal(1, 4, 4)])
    check([case], callbacks={"max_pool2d_with_indices"})


def test_attention_gives_zeros_where_a_mask_leaves_nothing():
    mask = torch.ones(3, 3, dtype=torch.bool).tril(-1)
    attend = partial(F.scaled_dot_product_attention, attn_mask=mask)

    def slopes(*args):
        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
            return with_derivatives(attend)(*args)

    check(
        [
            Case(
                "masked",
                slopes,
                [Draw(torch.float64).normal(2, 3, 4) + i for i in range(3)],
                closely,
            )
        ]
    )


def test_stacks_of_long_products_and_their_cholesky_factors():
    def factor(x):
        return torch.linalg.cholesky_ex(
            x.mT @ x + torch.eye(x.shape[-1], dtype=x.dtype), upper=True
        ).L

    shapes = [(9, 37, 5), (5, 40, 33), (6, 32, 1)]
    check(Case(s, factor, [Draw(torch.float64).normal(*s)], closely) for s in shapes)


def test_erf_in_float32_is_right_to_a_few_ulps():
    x = torch.cat([torch.linspace(-6, 6, 20_001), torch.logspace(-37, 0, 200)])
    found, exact = Compiled(torch.erf, [x]).run_on("native", [x]), x.double().erf()
    assert ((found - exact).abs() <= 2 * torch.finfo(x.dtype).eps * exact.abs()).all()


def test_an_lstm_may_take_its_inputs_in_blocks(monkeypatch):
    monkeypatch.setattr(recurrences, "_IN_CACHE", 2 * 2 * 12)  # two steps of the five
    torch.manual_seed(0)
    lstm, x = nn.LSTM(2, 3, bidirectional=True), Draw(torch.float32).normal(5, 2, 2)
    check([Case("lstm", lambda x: lstm(x)[0], [x], closely)])


@pytest.mark.parametrize("options", [{"bias": False, "batch_first": True}, {"bidirectional": True}])
def test_a_gru_agrees_with_torchs_and_drops_the_same_entries(options):
    torch.manual_seed(0)
    gru, x = nn.GRU(2, 3, 2, dropout=0.5, **options).double(), Draw(torch.float64).normal(3, 2, 2)
    compiled = Compiled(gru, [x])
    assert compiled.callbacks() == {"bernoulli_"}
    torch.manual_seed(1)
    found = compiled.run_on("native", [x])
    torch.manual_seed(1)
    torch.testing.assert_close(tuple(found), gru(x))


def test_a_value_between_two_calls_of_torch_takes_no_workspace():
    def twice(x):
        return torch.cumprod(torch.lgamma(x.expand(300, 300)), 0).median()

    x = Draw(torch.float64).uniform(3, 3.2, 300)
    compiled = check([Case("chain", twice, [x])], callbacks={"lgamma", "cumprod", "median"})
    assert Native(compiled.program).held_bytes < 8 * 300 * 300


def test_such_values_serve_a_batch_of_solves_with_hessians():
    images = Draw(torch.float64).normal(2, 1, 64, 64)

    def cost(kernel):
        smooth = F.avg_pool2d(F.conv2d(images, kernel.view(1, 1, 3, 3)), 2)
        return F.avg_pool2d(smooth, 2).sub(0.1).pow(4).mean()

    starts = F.normalize(Draw(torch.float64).normal(2, 9))
    solve = partial(mo.trust_regions, mo.Sphere(9), cost, None, max_iterations=4, strict=True)
    ours = solve(starts, batch=True)
    assert ours.backend == "native"
    torch.testing.assert_close(ours.point[1], solve(starts[1], backend="eager").point)
