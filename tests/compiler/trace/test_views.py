"""Views, and writes through them."""

import itertools
import math
import random

import pytest
import torch

from manifold_opt.compiler.trace.recorder import Recorder
from manifold_opt.compiler.windows import Window, compose, memory_order, whole

from ...support.programs import FLOATS, Case, Draw, check, closely, with_derivatives


def random_window(choose, size):
    """Any window that fits in `size` entries, with gaps and overlaps."""
    while True:
        shape = tuple(choose.choices([1, 2, 2, 3, 4, 6], k=choose.randrange(4)))
        strides = tuple(choose.choices([0, 1, 1, 2, 3, 4, 6, 8, 12], k=len(shape)))
        if (span := Window(shape, strides).span) <= size:
            return Window(shape, strides, choose.randint(0, size - span) * choose.randrange(2))


def test_compose_agrees_with_as_strided():
    choose, memory, composed = random.Random(0), torch.arange(100), 0
    for _ in range(5000):
        outer = random_window(choose, len(memory))
        inner = random_window(choose, outer.size)
        expected = memory.as_strided(*outer).flatten().clone().as_strided(*inner)
        if (window := compose(inner, outer)) is not None:
            composed += 1
            assert torch.equal(memory.as_strided(*window), expected), (inner, outer)
    assert 2500 < composed < 5000


def test_compose_finds_every_reshape_that_torch_can_view():
    choose, memory = random.Random(0), torch.arange(100)
    for _ in range(2000):
        outer = random_window(choose, len(memory))
        first = choose.choice([n for n in range(1, outer.size + 1) if outer.size % n == 0])
        shape = first, outer.size // first
        is_view = memory.as_strided(*outer).reshape(shape)._base is memory
        assert (compose(whole(shape), outer) is not None) == is_view, (shape, outer)


def test_memory_order_accepts_just_the_windows_without_gaps_or_overlaps():
    choose, memory = random.Random(0), torch.arange(100)
    for _ in range(2000):
        window = random_window(choose, len(memory))._replace(offset=0)
        entries, axes = memory.as_strided(*window), memory_order(window)
        if axes is None:
            assert not torch.equal(entries.flatten().sort().values, memory[: window.size])
        else:
            assert torch.equal(entries.permute(axes).flatten(), memory[: window.size])


def test_diagonals_agree_with_torch():
    x = torch.arange(60).view(3, 4, 5)
    for offset, (a, b) in itertools.product(range(-5, 6), itertools.permutations((0, 1, -1), 2)):
        window = whole(tuple(x.shape)).diagonal(offset, a, b)
        assert torch.equal(x.as_strided(*window), x.diagonal(offset, a, b))


def random_view(choose, x):
    """A view without overlaps."""
    for _ in range(choose.randrange(4)):
        if not x.ndim:
            break
        axis, kind = choose.randrange(x.ndim), choose.randrange(6)
        n = x.shape[axis]
        if kind == 0:
            x = x.transpose(axis, -1)
        elif kind == 1:
            x = x.select(axis, choose.randrange(n))
        elif kind == 2 and x.ndim > 1:
            x = x.diagonal(0, axis, axis - 1)
        elif kind == 3:
            x = x.unflatten(axis, (math.gcd(n, 2), -1))
        elif kind == 4 and x.is_contiguous():
            x = x.flatten()
        else:
            start = choose.randrange(n)
            part = slice(start, choose.randint(start + 1, n), choose.choice([1, 1, 2, 3]))
            x = x[(slice(None),) * axis + (part,)]
    return x


def random_program(seed):
    """Reads, reshapes, reductions and in-place writes on a growing pool of tensors."""

    def program(*inputs):
        choose, pool = random.Random(seed), [x.clone() for x in inputs]
        for _ in range(10):
            a, b = (random_view(choose, choose.choice(pool)) for _ in range(2))
            fitted = b.flatten().repeat(-(-a.numel() // b.numel()))[: a.numel()].view(a.shape)
            kind = choose.randrange(8)
            if kind < 3:
                (a.copy_, a.add_, a.sub_)[kind](fitted)
            elif kind == 3:
                a.fill_(choose.randrange(3))
            elif kind == 4:
                pool.append(a.sum(choose.randrange(a.ndim or 1), keepdim=True) - a)
            elif kind == 5:
                pool.append(torch.stack([a, fitted], choose.randint(0, a.ndim)))
            else:
                pool.append(a - fitted if kind == 6 else -a.reshape(-1))
        return pool

    return program


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int64], ids=str)
def test_random_programs_of_views_and_writes(dtype):
    draw, cases = Draw(dtype), []
    shapes = [(19,), (4, 6), (18, 3), (2, 34), (8, 16), (2, 3, 4), (3, 10, 2)]
    for seed in range(25):
        inputs = [draw.whole(*s, limit=2) for s in random.Random(seed).sample(shapes, 2)]
        cases.append(Case(seed, random_program(f"{dtype}{seed}"), inputs))
    check(cases)


def test_derivatives_of_random_programs():
    draw = Draw(torch.float64)
    inputs = draw.whole(4, 6, limit=2), draw.whole(9, 2, 2, limit=2)
    check(Case(seed, with_derivatives(random_program(seed)), inputs) for seed in range(12))


def test_any_window_on_a_computed_tensor():
    choose, x = random.Random(0), Draw(torch.float64).whole(19, 3, limit=99)
    windows = [random_window(choose, x.numel()) for _ in range(60)]
    check(Case(w, lambda x, w=w: (-x).as_strided(*w) + 1, [x]) for w in windows)


def earlier_values_survive(x):
    y = x + 1
    before, row = y * 2, y[1]
    y.mul_(3)
    row.neg_()
    return before, row, y, y.T.sum(0)


def writes_to_its_argument(x):
    x[::2, 1] = 5
    return x.T.clamp_(max=3)


def shifts(x):
    y = x.clone()
    y[1:] = y[:-1].clone()
    y[:, :-1] += y[:, 1:].clone()
    return y


def changes_its_shape(x):
    y = x * 2
    y.t_().unsqueeze_(0)
    y[0, 1] = 7
    return y.squeeze_(0)


def writes_with_out(x):
    y, index = torch.zeros(5, 8, dtype=x.dtype), torch.zeros(2, 4, dtype=torch.int64)
    torch.add(x, 1, out=y[:4, 1:7])
    torch.sum(x, 0, out=y[4, :6])
    torch.max(x, 1, out=(y[1:, 7], index[1]))
    square = torch.mm(x, x.T, out=torch.empty(4, 4, dtype=x.dtype).T)
    return y, index, square, torch.lt(x, 0, out=torch.empty_like(x))


def grows_an_empty_out(x):
    return torch.mul(x, 2, out=x.new_empty(0)), torch.cat([x, x], out=x.new_empty(0))


def changes_dtype_in_place(x):
    y, counts = x.float(), x.long()
    y += x
    counts[0] = x[1] * 0.75
    return y, counts, (x > 0).logical_and_(x), x.clone().gt_(1)


def fills_a_broadcast_tensor(x):
    y = x[0].clone()
    y[1:4].expand(2, 3).fill_(2)
    return y


@pytest.mark.parametrize("transposed", [False, True])
def test_in_place_ops(transposed):
    x = Draw(torch.float64).whole(4, 6)
    x = x.T.contiguous().T if transposed else x
    functions = [earlier_values_survive, shifts, changes_its_shape, writes_with_out]
    functions += [grows_an_empty_out, changes_dtype_in_place, fills_a_broadcast_tensor]
    cases = [Case(function.__name__, function, [x]) for function in functions]
    own = Case("argument", writes_to_its_argument, [x.clone()])
    check([*cases, own._replace(reference=lambda x: writes_to_its_argument(x.clone()))])


def test_called_ops_write_through_views():
    index = torch.tensor([2, 0, 2])

    def function(x):
        y = x * 2
        before = y + 1
        y.T[1:4].cumsum_(1)
        y[1:].index_add_(0, index, x[:3])
        torch.cumprod(x[0], 0, out=y[3])
        return before, y

    case = Case("calls", function, [Draw(torch.float64).whole(4, 6)])
    check([case], callbacks={"cumsum_", "cumprod"})


def test_complex_views():
    def parts(x):
        z = torch.view_as_complex(x * 2)
        return z.real + z.imag, z.conj().imag * 1, torch.view_as_real(z.conj() * z.T), z.mH

    def writes(x):
        z = torch.view_as_complex(x.clone()) * 1j
        z.imag[0] = 3
        z.conj()[1].mul_(1 + 2j)
        z.conj().imag[2].add_(x[0, :, 0])
        return z

    def smooth(x):
        return (torch.view_as_complex(x) * 1j).conj().imag

    draw = Draw(torch.float64)
    x, captured = draw.whole(3, 3, 2), torch.view_as_complex(draw.whole(4, 3, 2))[1:].conj()
    cases = [Case(f.__name__, f, [x], closely) for f in (parts, writes)]
    cases += [Case("smooth", with_derivatives(smooth), [x])]
    cases += [Case("captured", lambda x: (captured.imag * x[..., 0], captured.T * 2), [x])]
    check(cases, callbacks={"complex", "real", "imag", "copy"})  # for whole inputs and results


def test_the_bits_of_a_tensor_seen_as_another_dtype():
    x = Draw(torch.float64).normal(19, 3)
    case = Case("bits", lambda x: [(-x).view(torch.int32)[1:] + 1, x.T.view(torch.int64) + 1], [x])
    check([case], callbacks={"reinterpret"})


def test_the_unsafe_splits_of_recurrent_cells_are_views():
    def function(x):
        parts = *x.unsafe_chunk(2, 1), *x.unsafe_split_with_sizes([1, 3])
        return [part * 2 for part in parts]

    x = Draw(torch.float64).whole(4, 6)
    check([Case("captured", lambda: function(x)), Case("computed", lambda x: function(-x), [x])])


def test_empty_tensors_of_any_rank():
    shapes = [(0,), (3, 0), (0, 5, 0), (5, 0, 10)]
    check(
        Case(s, lambda x: (x + 1, x.sum(0), torch.stack([x, x])), [torch.ones(s)]) for s in shapes
    )


def test_a_view_beyond_a_captured_tensor_is_not_compiled():
    middle = torch.arange(9.0)[3:6]
    for offset in (2, 5):
        recorder = Recorder()
        with recorder.recording():
            middle.as_strided((2,), (1,), offset) + 1
        assert recorder.diagnostic
