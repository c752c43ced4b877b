"""Small random networks with the idioms of real training code, fitted beside torch.optim.SGD.

A seed decides a case. It must give torch's weights and buffers after every step, or a warning or
a refusal that names the cause. `scripts/fuzz training COUNT` runs any number of them.
"""

import argparse
import collections
import random
import re
import sys
import time
import warnings
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.utils.checkpoint import checkpoint

import manifold_opt as mo

WIDTH, ROWS, STEPS = 3, 6, 4
COMPILED, WARNED, REFUSED = "compiled whole", "warned", "refused"
WRONG, FAILED = "silently wrong", "failed without naming the cause"
NATIVE_EVERY = 25  # the others run on replay, which needs no C compiler and takes far less time


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x + x**3 / 10

    @staticmethod
    def backward(context, gradient):
        (x,) = context.saved_tensors
        return gradient * (1 + 0.3 * x**2)


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        return -0.5 * gradient


class Symmetric(nn.Module):
    def forward(self, weight):
        return (weight + weight.T) / 2


class Block(nn.Module):
    """A layer, whose `run` each idiom may wrap."""

    def __init__(self, dtype):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH, dtype=dtype)
        self.gain = nn.Parameter(1 + torch.rand(WIDTH, dtype=dtype) / 2)
        self.run = lambda x: torch.tanh(self.linear(x)) * self.gain

    def forward(self, x):
        return self.run(x)

    def wrap(self, wrapper):
        inner = self.run
        self.run = lambda x: wrapper(inner, x)

    def then(self, function):
        self.wrap(lambda inner, x: function(inner(x)))


IDIOMS = {}


def idiom(function):
    """It changes a block, and may use another one."""
    IDIOMS[function.__name__] = function


@idiom
def checkpointing(block, other):
    block.wrap(lambda inner, x: checkpoint(inner, x, use_reentrant=False))


@idiom
def reentrant_checkpointing(block, other):
    block.wrap(lambda inner, x: checkpoint(inner, x * other.gain, use_reentrant=True))


@idiom
def checkpointed_activation(block, other):
    block.then(lambda y: checkpoint(torch.sin, y, use_reentrant=False))


@idiom
def parameter_hook(block, other):
    if block.gain.requires_grad:
        block.gain.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))


@idiom
def post_accumulate_hook(block, other):
    def halve(parameter):
        parameter.grad /= 2

    if block.gain.requires_grad:
        block.gain.register_post_accumulate_grad_hook(halve)


def hooked(y, hook):
    if y.requires_grad:
        y.register_hook(hook)
    return y


@idiom
def activation_hook(block, other):
    block.then(lambda y: hooked(y, lambda gradient: 2 * gradient))


@idiom
def hook_that_reads_the_model(block, other):
    block.then(lambda y: hooked(y, lambda gradient: gradient * other.gain.detach()))


@idiom
def module_backward_hook(block, other):
    def halve(module, of_inputs, of_outputs):
        return tuple(None if gradient is None else gradient / 2 for gradient in of_inputs)

    block.register_full_backward_hook(halve)


@idiom
def module_backward_pre_hook(block, other):
    block.register_full_backward_pre_hook(lambda module, of_outputs: (3 * of_outputs[0],))


@idiom
def forward_hooks(block, other):
    block.register_forward_pre_hook(lambda module, inputs: inputs[0] + 0.1)
    block.register_forward_hook(lambda module, inputs, y: y * module.gain)


@idiom
def symmetric_weight(block, other):
    parametrize.register_parametrization(block.linear, "weight", Symmetric())


@idiom
def weight_norm(block, other):
    if not parametrize.is_parametrized(block.linear):
        parametrizations.weight_norm(block.linear)


@idiom
def spectral_norm(block, other):
    parametrizations.spectral_norm(block.linear)


@idiom
def tied_weights(block, other):
    block.linear.bias = other.linear.bias


@idiom
def shared_layer(block, other):
    block.then(other.linear)


@idiom
def frozen_weight(block, other):
    block.linear.bias.requires_grad_(False)


@idiom
def constant_buffer(block, other):
    block.register_buffer("mask", torch.tensor([1, 0, 1], dtype=block.gain.dtype))
    block.then(lambda y: y * block.mask)


@idiom
def batch_norm(block, other):
    block.norm = nn.BatchNorm1d(WIDTH, eps=0.1, dtype=block.gain.dtype)
    block.then(block.norm)


@idiom
def running_centre(block, other):
    def centred(y):
        with torch.no_grad():
            block.centre.lerp_(y.mean(0), 0.5)
        return y - block.centre

    block.register_buffer("centre", torch.zeros_like(block.gain.data))
    block.then(centred)


@idiom
def assigned_buffer(block, other):
    def noted(y):
        block.total = block.total + y.detach().sum()
        return y

    block.register_buffer("total", block.gain.new_zeros(()))
    block.then(noted)


@idiom
def counting_buffer(block, other):
    def warmed_up(y):
        block.steps += 1
        return y * (1 + (block.steps > 2))

    block.register_buffer("steps", torch.tensor(0))
    block.then(warmed_up)


@idiom
def branch_on_a_buffer(block, other):
    def warmed_up(y):
        block.calls += 1
        return 2 * y if block.calls > 2 else y

    block.register_buffer("calls", torch.tensor(0))
    block.then(warmed_up)


@idiom
def stop_gradient(block, other):
    block.then(lambda y: y * (1 + y.detach()))


@idiom
def target_without_grad(block, other):
    def minus_target(y):
        with torch.no_grad():
            target = block.gain * y.flip(0)
        return y - target / 2

    block.then(minus_target)


@idiom
def detached_alias(block, other):
    alias = block.gain.detach()
    block.then(lambda y: y + alias)


@idiom
def custom_function(block, other):
    block.then(Cube.apply)


@idiom
def gradient_reversal(block, other):
    block.then(Reversal.apply)


@idiom
def function_of_a_parameter(block, other):
    gain = block.gain
    block.then(lambda y: y * Cube.apply(gain))


@idiom
def clamped_in_forward(block, other):
    def clamping(inner, x):
        block.gain.data.clamp_(max=1.2)
        return inner(x)

    block.wrap(clamping)


# What a warning or a refusal must say of an idiom, to count as naming the cause.
CAUSES = {"clamped_in_forward": "writes to the parameter"}


class Case(NamedTuple):
    seed: int
    idioms: tuple[str, ...]
    dtype: torch.dtype
    backend: str

    @classmethod
    def drawn(cls, seed):
        rng = random.Random(seed)
        idioms = rng.sample(sorted(IDIOMS), rng.choice([1, 1, 2, 2, 3]))
        backend = "replay" if seed % NATIVE_EVERY else "native"
        return cls(seed, tuple(idioms), rng.choice([torch.float64, torch.float32]), backend)


class Training:
    """Two that are made from one case are alike, and share nothing."""

    def __init__(self, case):
        rng = random.Random(f"training {case.seed}")
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(case.seed)
            self.model = nn.Sequential(Block(case.dtype), Block(case.dtype))
            for name in case.idioms:
                IDIOMS[name](*rng.sample(list(self.model), 2))
            data = torch.randn(2, 2, ROWS, WIDTH, dtype=case.dtype)
        self.has_loader, self.gives_module = rng.random() < 0.15, rng.random() < 0.7
        self.batches = [tuple(batch) for batch in data[: 1 + self.has_loader]]
        self.rate, self.momentum = 0.1, rng.choice([0, 0.9])
        self.states = []

    def loss(self, x, y):
        return F.mse_loss(self.model(x), y)

    def note_state(self, _=None):
        self.states.append({name: x.clone() for name, x in self.model.state_dict().items()})

    def by_torch(self):
        optimizer = torch.optim.SGD(self.model.parameters(), self.rate, self.momentum)
        for step in range(STEPS):
            optimizer.zero_grad()
            self.loss(*self.batches[step % len(self.batches)]).backward()
            optimizer.step()
            self.note_state()

    def by_fit(self, backend):
        return mo.fit(
            self.model if self.gives_module else list(self.model.parameters()),
            self.loss,
            solver=mo.stochastic_gradient,
            learning_rate=self.rate,
            momentum=self.momentum,
            max_iterations=STEPS,
            backend=backend,
            callback=self.note_state,
            **({"data": self.batches} if self.has_loader else {"args": self.batches[0]}),
        )


class Verdict(NamedTuple):
    kind: str
    agrees: bool  # with torch, after every step
    said: str  # the warnings, or the error


def judge(case):
    """None if torch itself cannot train it."""
    ours, theirs = Training(case), Training(case)
    causes = "|".join(CAUSES[name] for name in case.idioms if name in CAUSES)
    with warnings.catch_warnings(action="ignore"):
        try:
            theirs.by_torch()
        except RuntimeError:
            return None
        try:
            result = ours.by_fit(case.backend)
        except Exception as error:
            is_named = causes and re.search(causes, str(error))
            return Verdict(REFUSED if is_named else FAILED, False, repr(error))
    assert result.backend == case.backend
    said, agrees = " ".join(map(str, result.diagnostics)), _agree(ours.states, theirs.states, case)
    agrees = agrees and all(parameter.grad is None for parameter in ours.model.parameters())
    if not (agrees or (causes and re.search(causes, said))):
        return Verdict(WRONG, False, said)
    is_slow = any(each.is_slow_path for each in result.diagnostics)
    return Verdict(WARNED if is_slow or not agrees else COMPILED, agrees, said)


def _agree(ours, theirs, case):
    tolerance = 1e-9 if case.dtype == torch.float64 else 1e-4
    try:
        torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)
    except AssertionError:
        return False
    return True


def main():
    parser = argparse.ArgumentParser(description="Compare mo.fit with torch.optim.SGD.")
    parser.add_argument("count", type=int)
    parser.add_argument("first_seed", type=int, nargs="?", default=0)
    options = parser.parse_args()
    torch.set_num_threads(1)
    counts = collections.Counter(dict.fromkeys([COMPILED, WARNED, REFUSED, WRONG, FAILED], 0))
    seeds, began = range(options.first_seed, options.first_seed + options.count), time.monotonic()
    for done, seed in enumerate(seeds, 1):
        verdict = judge(case := Case.drawn(seed))
        kind = verdict.kind if verdict else "refused by torch too"
        counts[kind + ", with other weights" * (kind == WARNED and not verdict.agrees)] += 1
        if kind in (WRONG, FAILED):
            print(f"{case}: {kind}. {verdict.said}", flush=True)
        if done % 100 == 0 or done == len(seeds):
            tally = ", ".join(f"{count} {kind}" for kind, count in counts.items())
            seconds = (time.monotonic() - began) / done
            print(f"Seeds up to {seed}: {tally}. {seconds:.2f} s a case.", flush=True)
    return counts[WRONG] + counts[FAILED] > 0


if __name__ == "__main__":
    sys.exit(main())
