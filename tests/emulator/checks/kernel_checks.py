"""Hand-written kernels give the right answers, and a card's limits and rules are enforced."""

import ctypes

import pytest
import torch
from cuda.bindings import driver, nvrtc

from .. import RuleBroken, card
from .launching import Module, call, image_of, parameters


@pytest.fixture(scope="module")
def module():
    return Module()


def empty(*shape):
    return torch.empty(shape, dtype=torch.float64, device="cuda")


def zeros(*shape, dtype=torch.int64):
    return torch.zeros(shape, dtype=dtype, device="cuda")


@pytest.mark.parametrize("blocks", [1, 7, 1000])
def test_last_block_adds_up_all_blocks(module, blocks):
    assert module.total(torch.arange(200_000.0, device="cuda").double(), blocks) == 19_999_900_000
    assert card.launches == [("kernel", 0, "total", blocks, 128)]


def test_missing_barrier_shows_without_a_sanitizer(module):
    assert module.total(torch.ones(1000, device="cuda").double(), 4, fault=1) != 1000


def test_shuffles(module):
    module.launch("shuffles", 1, 64, out := empty(64, 4))
    expected = [
        [t // 32 * 32 + 5, 2**40 + t // 32 * 32 + (t + 1) % 32, (t ^ 3) + 0.5, t // 8 * 8 + 1]
        for t in range(64)
    ]
    assert out.tolist() == expected


def test_atomics(module):
    module.launch("atomics", 10, 50, out := zeros(6, dtype=torch.int32))
    assert out[[0, 1, 3, 5]].tolist() == [1000, 499, 1, 499]


def test_work_from_a_counter_spreads_over_threads_and_blocks(module):
    module.launch("persistent", 2, 64, zeros(), 400, sums := zeros(400), owners := zeros(400))
    assert sums.tolist() == list(range(0, 800, 2))
    assert set(owners.tolist()) == set(range(128))


def test_order_of_blocks_varies(module):
    winners = set()
    for _ in range(10):
        module.launch("atomics", 20, 1, out := zeros(6, dtype=torch.int32))
        winners.add(out[2].item())
    assert len(winners) > 2


def test_shared_memory_starts_as_garbage_in_each_block(module):
    module.launch("read_fresh_shared", 12, 1, out := zeros(12, dtype=torch.float64))
    assert out.isnan().all()


def test_arithmetic(module):
    module.launch("arithmetic", 1, 1, out := empty(4), 2**63 - 1)
    assert out.tolist() == [1, 12, 8, 2.0**66]


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (1, "thread 0 is at __syncthreads on line .*thread 32 has exited"),
        (2, "thread 0 is at a shuffle on line .*thread 7 has exited"),
        (3, "thread 0 is at __syncthreads on line .*thread 32 is at __syncthreads on line"),
    ],
)
def test_divergence_is_caught_and_spoils_nothing(module, fault, words):
    with pytest.raises(RuleBroken, match=words):
        module.launch("diverge", 3, 64, fault)
    module.launch("diverge", 3, 64, 0)


def test_limits_on_threads_and_blocks(module):
    module.launch("diverge", 1, 1024, 0)
    for blocks, threads in [(1, 1025), (1, 0), (0, 32)]:
        with pytest.raises(RuleBroken, match="is launched with"):
            module.launch("diverge", blocks, threads, 0)
    with pytest.raises(RuleBroken, match="allows 1 to 256"):
        module.launch("total", 1, 512, *[0] * 6)


def test_limit_on_shared_memory(monkeypatch):
    source = """extern "C" __global__ void use(double *out) {
        __shared__ double values[%d];
        values[threadIdx.x] = 1; __syncthreads(); *out = values[(int)*out];
    }"""
    Module(source % 6144).launch("use", 1, 1, zeros())
    with pytest.raises(RuntimeError, match="too much shared data"):
        Module(source % 6145)
    monkeypatch.setattr("tests.emulator.nvrtc.SKIPS_REAL", True)
    with pytest.raises(RuleBroken, match="49152 bytes of static shared memory"):
        Module(source % 6145).launch("use", 1, 1, zeros())


def test_limit_on_parameters():
    def kernel(count):
        names = ", ".join(f"long long p{i}" for i in range(1, count))
        return f'extern "C" __global__ void of_{count}(long long *out, {names}) {{ *out = p511; }}'

    module = Module(kernel(512) + kernel(513))
    module.launch("of_512", 1, 1, out := zeros(), *range(1, 512))
    assert out.item() == 511
    with pytest.raises(RuleBroken, match="4104 bytes of parameters"):
        module.launch("of_513", 1, 1, out, *range(1, 513))


@pytest.mark.parametrize("given", [parameters(0, 0), ((0,), (ctypes.c_int,)), 0])
def test_arguments_must_match_parameters(module, given):
    with pytest.raises(RuleBroken, match=r"parameters of \[8\] bytes"):
        driver.cuLaunchKernel(module.function("diverge"), 1, 1, 1, 1, 1, 1, 0, 0, given, 0)


def test_real_nvrtc_judges_the_source():
    with pytest.raises(RuntimeError, match="undefined"):
        image_of('extern "C" __global__ void broken() { missing(); }')
    card.nvrtc_fails = True
    with pytest.raises(RuntimeError, match="NVRTC failed"):
        image_of("")


def test_variable_on_the_device_is_refused():
    Module("__device__ const int table[] = {1, 2};")
    with pytest.raises(RuleBroken, match="not emulated: __device__ int counter"):
        Module("__device__ int counter;")


def test_emulated_and_real_images_stay_apart():
    assert call(nvrtc.nvrtcVersion)[1] >= 1000
    with pytest.raises(RuleBroken, match="does not come from"):
        driver.cuModuleLoadData(b"\x7fELF")
