"""What is printed once, and what shares a C function. Nothing here is compiled."""

import re

import pytest
import torch

from manifold_opt.compiler.cpu import c, forms, strip_kernels
from manifold_opt.compiler.cpu.families import definitions
from manifold_opt.compiler.cpu.nests import loop_kernels
from manifold_opt.compiler.cpu.strips import Strip, join_strips
from manifold_opt.compiler.loops.arrays import Array, Buffer, Literal
from manifold_opt.compiler.loops.fuse import Group
from manifold_opt.compiler.loops.steps import Bundle, Kernel, Statement
from manifold_opt.compiler.loops.target import Target
from manifold_opt.compiler.windows import Window, whole

TARGET = Target(32, 16)


def array(window=None, parameter=None):
    return Array(Buffer(2**20, torch.float64, parameter), window or whole((10,)))


def two_statements(stride=1, parameter=None, zero=0.0, padded=True, squares=False, kept=1):
    """A group, and the buffers that are needed of it."""
    x, y, middle, last = array(Window((10,), (stride,)), parameter), array(), array(), array()
    group = Group(Statement("mul", [x, x if squares else y], middle, padded, 8))
    group.absorb(Group(Statement("add", [middle, Literal(zero, torch.float64)], last, padded, 8)))
    return group, {last.buffer, *[middle.buffer] * (kept - 1)}


def test_a_form_is_printed_once_and_holds_all_that_changes_the_code(monkeypatch):
    printed = []
    monkeypatch.setattr(forms, "known_forms", {})
    monkeypatch.setattr(
        strip_kernels, "loop_kernels", lambda *args: printed.append(args) or loop_kernels(*args)
    )
    changes = {"stride": 2, "parameter": 0, "zero": -0.0, "padded": False, "squares": 1, "kept": 2}
    variants = [{}, *({name: value} for name, value in changes.items())]
    for variant in 2 * variants:
        group, needed = two_statements(**variant)
        (found,) = strip_kernels.work_of(TARGET, group, needed)
        (expected,) = loop_kernels(TARGET, group, needed)
        for field in ("lines", "arrays", "reads", "writes", "work", "parts"):
            assert getattr(found, field) == getattr(expected, field), (variant, field)
    assert len(printed) == len(variants)


@pytest.mark.parametrize(("work_of_the_rest", "count"), [(10, 3), (10**6, 2)])
def test_a_small_family_shares_a_function_if_it_does_little_of_the_work(work_of_the_rest, count):
    family = [c.loop("i", length, 100 * ["x = x * 1e-05 + 2.5;"]) for length in (7, 9)]
    functions, _ = definitions([*family, ["y = x;"]], [10, 10, work_of_the_rest], set())
    assert len(functions) == count
    assert all("x * 1e-05 + 2.5" in function for function in functions[:-1])


def test_a_kernel_is_declared_with_the_options_of_its_definition():
    """Otherwise gcc silently drops them."""
    kernels = [[c.FEW_PASSES], [c.FEWEST_PASSES], ["y = x;"]]
    functions, table = definitions(kernels, [1, 1, 1], set())
    for texts in (functions, table[:3]):
        options = [re.match(r"(\w*) ?HIDDEN", text)[1] for text in texts]
        assert options == ["FEW_PASSES", "FEWEST_PASSES", ""]


@pytest.mark.parametrize(
    ("length", "routine_steps", "is_joined"), [(32, 1, True), (32, 100, False), (4096, 100, True)]
)
def test_between_routines_only_large_arrays_make_a_strip(length, routine_steps, is_joined):
    x, y, z = (array(whole((2, 2, length))) for _ in range(3))
    steps = [Statement("neg", [x], y, True, 8), Statement("exp", [y], z, True, 8)]
    steps.append(Bundle(routine_steps * [Kernel([], [], [], [], 1)], [z], []))
    first, *_ = join_strips(TARGET, list(map(Group, steps)), with_sums=True)
    assert isinstance(first, Strip) == is_joined
