"""Loops and branches, and what the passes may and may not do to a program."""

import random

import pytest
import torch

from manifold_opt.helpers.control import branch, while_loop

from ...support.programs import BACKENDS, FLOATS, Case, Compiled, Draw, check, with_derivatives

backends = pytest.mark.parametrize("backend", BACKENDS)


def repeat(count, body, *state):
    def trip(carried):
        return carried[0] + 1, tuple(body(*carried[1]))

    return while_loop(lambda carried: carried[0] < count, trip, (torch.zeros_like(count), state))[1]


def depths(compiled, name):
    """The number of loops around each node of that name."""

    def visit(block, depth):
        for node in block.nodes:
            yield from [depth] * (node.name == name)
            for inner in node.blocks:
                yield from visit(inner, depth + (node.op == "loop"))

    return list(visit(compiled.program.body, 0))


def swapped(n, a, b):
    return repeat(n, lambda a, b, c: (b, c, a), a, b, a + b)


def fibonacci(n, a, b):
    return repeat(n, lambda a, b: (b, a + b), a, b)


def transposed(n, a, b):
    return repeat(n, lambda a, b: (a.T, a - b.T), a, b)


def shifted(n, a, b):
    return repeat(n, lambda a, b: (a.roll(1, 0) + a, b[1].expand_as(b) - b), a, b)


def one_value_in_two_carries(n, a, b):
    return repeat(n, lambda a, b: (a + b,) * 2, a, a)


def start_is_read_inside_and_after(n, a, b):
    start = a + b
    return repeat(n, lambda x, y: (x + start, start), start, b), start


def carries_a_constant_and_a_mask(n, a, b):
    return repeat(n, lambda x, mask: (torch.ones_like(x), mask ^ (x > 0)), a, b > 0)


def nested(n, a, b):
    def outer(x, y, count):
        inner = repeat(count, lambda u, v: (v - x, u + y.amax(0)), y, a)
        return *inner, count + 1

    return repeat(n, outer, a, b, torch.zeros_like(n))


def products(n, a, b):
    return repeat(n, lambda x, y: ((b @ x).clamp(-3, 3), (x.T @ y).clamp(-3, 3)), a, b)


def branches(n, a, b):
    def trip(x, y, odd):
        def inner():
            return branch(x.sum() > 0, lambda: (x, x), lambda: repeat(n, lambda *s: s[::-1], x, -y))

        return *branch(odd, lambda: (y.T, x + y), inner), ~odd

    return repeat(n, trip, a, b, n > 2)


def both_arms_need_a_copy(n, a, b):
    def flat():
        return (a + b).T.flatten()

    return branch(n > 1, lambda: flat() + 1, lambda: flat() * 2), flat()


def writes_in_place(n, a, b):
    def trip(x, y):
        z = x.clone()
        z[1:] += y[:-1]
        z[:, 0] = 1
        return z, x

    return repeat(n, trip, a, b)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_loops_and_branches(dtype):
    draw = Draw(dtype)
    functions = [swapped, fibonacci, transposed, shifted, one_value_in_two_carries, nested]
    functions += [start_is_read_inside_and_after, carries_a_constant_and_a_mask, products]
    functions += [branches, both_arms_need_a_copy, writes_in_place]
    cases = [
        Case((f.__name__, n, size), f, [torch.tensor(n), *draw.whole(2, size, size)])
        for f in functions
        for n in (0, 1, 4)
        for size in (3, 19)
    ]
    check(cases, inline=True)


def random_flow(seed, depth, visible):
    """Two tensors from nested loops and branches, which may read any value around them."""
    choose, pool = random.Random(seed), list(visible)
    for position in range(4):
        a, b = choose.choices(pool, k=2)
        kind = choose.randrange(9 if depth else 6)

        def inner(*state, name=f"{seed} {position}", outer=tuple(pool[-3:])):
            return random_flow(name, depth - 1, [*outer, *state, *state])

        if kind < 6:
            values = a.T, a - b, a.sum(0) - b, a @ b, a.roll(1), a.amax().expand_as(a) - b.T
            pool.append(values[kind].clamp(-5, 5) if kind else a.T)
        elif kind < 8:
            pool += repeat(torch.full((), choose.randrange(4)), inner, a, b)
        else:
            pool += branch(a[0, 0] > b[1, 0], inner, lambda a=a, b=b: inner(b, a, name=seed))
    return pool[-1], choose.choice(pool)


def test_random_nests_of_loops_and_branches():
    draw = Draw(torch.float64)
    cases = [
        Case(seed, lambda *x, s=seed: random_flow(s, 3, x), [*draw.whole(3, size, size)])
        for seed, size in enumerate([3, 9] * 10)
    ]
    check(cases, inline=True)


def test_a_body_must_keep_the_types_of_its_state():
    with pytest.raises(TypeError, match="shapes and dtypes"):
        inputs = [torch.tensor(1), torch.ones(3)]
        Compiled(lambda n, x: repeat(n, lambda x: [x.double()], x), inputs, inline=True)


def test_dead_code_is_removed():
    def function(n, x):
        x.exp().cumprod(0)
        repeat(n, lambda y: [y.sin()], x)
        return repeat(n, lambda y: [(y.cos(), -y)[1]], x)

    compiled = check([Case("dead", function, [torch.tensor(3), torch.ones(3)])], inline=True)
    assert [depths(compiled, op) for op in ("exp", "sin", "cos", "neg")] == [[], [], [], [1]]


def test_equal_expressions_are_computed_once():
    def function(x):
        return x.abs().cumprod(0), x.abs().cumprod(0), x.abs().cumprod(1)

    case = Case("twins", function, [Draw(torch.float64).whole(3, 3)])
    compiled = check([case], callbacks={"cumprod"})
    assert (depths(compiled, "abs"), depths(compiled, "cumprod")) == ([0], [0, 0])


def test_expressions_that_only_look_equal_are_kept_apart():
    def literals(x):
        return 1 / (x * 0.0), 1 / (x * -0.0), x * -1.0, x * -2.0, x.float(), x.int(), x.sum(0)

    def calls(x):
        return [torch.histc(x, 3, -9, high) for high in (-1.0, -2.0)], x.sum(1)

    x = Draw(torch.float64).whole(3, 3)
    check([Case(f.__name__, f, [x]) for f in (literals, calls)], callbacks={"histc"}, inline=True)


@backends
def test_numbers_that_were_equal_when_recorded_may_differ_later(backend):
    x = torch.ones(3)
    first, second = Compiled(lambda x: (x * 2.0, x * 2.0), [x]).run_on(backend, [x], [3.0, 4.0])
    assert (first.tolist(), second.tolist()) == ([3] * 3, [4] * 3)


def test_each_value_leaves_the_loops_that_do_not_change_it():
    def function(n, x):
        def outer(y):
            return repeat(n, lambda z: [x.abs() + y.floor() + z.ceil()], y)

        return repeat(n, outer, x)

    case = Case("hoisted", function, [torch.tensor(2), Draw(torch.float64).normal(5)])
    compiled = check([case], inline=True)
    assert [depths(compiled, op) for op in ("abs", "floor", "ceil")] == [[0], [1], [2]]


@backends
def test_an_arm_that_is_not_taken_does_not_run(backend):
    def function(valid, x, index):
        return branch(valid, lambda: x[index], lambda: x[:1])

    x, index = torch.arange(3.0), torch.tensor([2])
    compiled = Compiled(function, [torch.tensor(True), x, index], inline=True)
    assert compiled.run_on(backend, [torch.tensor(False), x, index + 5]).tolist() == [0]
    with pytest.raises(IndexError):
        compiled.run_on(backend, [torch.tensor(True), x, index + 5])


@backends
def test_random_draws_are_neither_merged_nor_hoisted_nor_dropped(backend):
    def function(n):
        torch.rand(2)
        return repeat(n, lambda x: [x + torch.rand(3) - torch.rand(3)], torch.zeros(3))[0]

    n = torch.tensor(3)
    with torch.random.fork_rng():
        compiled = Compiled(function, [n], inline=True)
        torch.manual_seed(0)
        expected = function(n)
        torch.manual_seed(0)
        assert torch.equal(compiled.run_on(backend, [n]), expected)


@backends
def test_a_check_stays_in_its_loop_though_its_result_is_unused(backend):
    def function(n, a):
        return repeat(n, lambda x: [(torch.linalg.cholesky(a), x + 1)[1]], a)[0]

    a = torch.eye(2)
    compiled = Compiled(function, [torch.tensor(1), a], inline=True)
    assert torch.equal(compiled.run_on(backend, [torch.tensor(0), -a]), -a)
    with pytest.raises(torch.linalg.LinAlgError):
        compiled.run_on(backend, [torch.tensor(1), -a])


def test_the_gradients_of_many_slices_are_put_in_place_together():
    def assemblies(count):
        function = with_derivatives(lambda x: sum(x[i : i + 3] * x[i + 1] for i in range(count)))
        compiled = check([Case(count, function, [Draw(torch.float64).whole(40, limit=2)])])
        return len(depths(compiled, "assemble"))

    assert assemblies(30) == assemblies(3)


def test_the_gradients_of_gathers_from_a_transpose_add_into_one_table():
    i, j, k = torch.randint(5, (3, 40), generator=torch.Generator().manual_seed(0))
    function = with_derivatives(lambda X: X.T[i] - X.T[j] + 2 * X.T[k])
    compiled = check([Case("edges", function, [Draw(torch.float64).whole(3, 5)])])
    scatters = [node for node in compiled.program.body.walk() if node.name == "index_put"]
    assert len(scatters) == 6  # for the gradient and for the Hessian's product
    assert sum(node.inputs[0].node in scatters for node in scatters) == 4


def test_an_assembly_that_is_read_halfway_is_not_merged():
    def function(x):
        y = torch.zeros_like(x)
        y[:3] = x[2:]
        halfway = y * 2
        y[1:] += x[:4]
        padded = x[:2].diag_embed()
        return halfway, y, padded + padded, padded + x[0], x[:2].neg().diag_embed() + x[:2]

    check([Case("halfway", function, [Draw(torch.float64).whole(5)])])
