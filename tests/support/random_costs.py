"""Seeded random costs, and their comparison on the native back end with eager torch.

A cost is a few lines of Python, so that one which fails can be read and pasted.
"""

import argparse
import math
import random
import sys

import torch
import torch.nn.functional as F

from manifold_opt.compiler.torch_private import pull_back

from .programs import FLOATS, LAYOUTS, Compiled, Draw, in_a_loop

BATCH = 25  # costs in one program
# Relative to the largest entry, or to 1.
TOLERANCE = {torch.float64: 1e-11, torch.float32: 2e-4}

_LENGTHS = [0, *[1, 1, 2, 2, 3, 3, 4, 5, 7, 8, 9, 16, 17, 33] * 2]
_MAX_ENTRIES, _MAX_MAGNITUDE = 1200, 30

# Each {field} is filled by the method of that name in _Line. Jumps lie at odd thresholds, which no
# value meets by construction, so that roundoff does not decide them.
STEPS = {
    "view": """
        {a}.permute({order}); {a}.transpose({dim}, {other_dim}); {a}.unsqueeze({dim}); {a}.squeeze()
        {a}[{slices}]; {a}[{slices}]; {a}.select({dim}, {position}); {a}.reshape({reshaped})
        {a}.flatten(); {a}.expand({larger}); {a}.diagonal({shift}, {dim}, {other_dim})
        {a}.unfold({dim}, {count}, {step}); {a}.chunk(2, {dim})[-1]; {a}.unbind({dim})[{position}]
        {a}.movedim({dim}, {other_dim}); {a}.split({count}, {dim})[0]; {a}.mT.contiguous()""",
    "in place": """
        {target}.add_({b}, alpha={number}); {target}.mul_({b}); {target}.sub_({b})
        {target}.copy_({b}); {target}.div_(2 + {b}.sin()); {target}.mul_({number})
        {target}.fill_({number}); {target}.zero_(); {target}.tanh_(); {target}.neg_()
        {target}.clamp_(min={number}); {target}.relu_(); {target}.addcmul_({b}, {b})
        {target}.masked_fill_({mask}, {number}); {target}.tril_({shift})
        {target}.index_put_(({full_mask},), torch.tensor({number}, dtype=x.dtype))
        {target}.index_add_({dim}, {indices}, {indexed}); {target}.index_fill_({dim}, {indices}, 2)
        {target}.index_copy_({dim}, {distinct}, {indexed})""",
    "pointwise": """
        {a}.sin(); {a}.cos(); {a}.tanh(); {a}.sigmoid(); {a}.clamp(max=2).exp(); {a}.abs()
        {a}.relu(); {a}.atan(); {a}.erf(); {a} ** 2; {a} ** 3; -{a}; {number} - {a}
        {a} / {number}; (1 + {a} ** 2).log(); (1 + {a} ** 2).rsqrt(); (1 + {a}.abs()) ** {number}
        F.softplus({a}); F.silu({a}); F.gelu({a}); F.elu({a}); F.leaky_relu({a}, {number})
        {a}.clamp(-0.371, 0.613); {a} * ({a} > 0.1371); {a}.float().to(x.dtype)""",
    "broadcast": """
        {a} + {wide}; {wide} - {a}; {a} * {wide}; {a} * {b}; {a} / (2 + {wide}.cos())
        torch.maximum({a}, {wide} + 0.1371); torch.minimum({wide} - 0.1371, {a})
        torch.where({a} > 0.1371, {a}, {wide}); torch.where({mask}, {wide}, {a})
        torch.lerp({a}, {b}, {number}); torch.addcmul({a}, {b}, {b}, value={number})
        torch.logaddexp({a}, {wide}); torch.atan2({a}, 1 + {wide} ** 2)""",
    "reduction": """
        {a}.sum(); {a}.sum({dims}, {flag}); {a}.sum({dim}); {a}.mean({dims}, {flag})
        {a}.amax({dims}, {flag}); {a}.amin({dims}, {flag}); {a}.max({dim}, {flag}).values; {a}.min()
        {a}.cos().prod({dim}, {flag}); {a}.logsumexp({dims}, {flag}); {a}.softmax({dim})
        {a}.log_softmax({dim}); {a}.var({dims}, correction=0, keepdim={flag}); {a}.cumsum({dim})
        torch.linalg.vector_norm(2 + {a}.sin(), {step}, {dims}, {flag}); {a}.trace()""",
    "indexing": """
        {a}.index_select({dim}, {indices}); {a}[{leading}{indices}]; {a}[{full_mask}]
        {a}.gather({dim}, {scattered}); {a}.scatter_add({dim}, {scattered}, {like})
        {a}.masked_fill({mask}, {number}); {a}.flip({dims}); {a}.roll({shift}, {dim})
        {a}.repeat({repeats}); F.pad({a}, ({shift}, {step}), value={number}); {a}.triu({shift})
        torch.cat([{a}, {indexed}, {a}], {dim}); torch.stack([{like}, {a}], {dim})
        torch.diag_embed({a}, {shift}); {a}.diff(dim={dim}); {a}.sort({dim}).values""",
    "product": """
        {a} @ {right}; {a} @ {right}; {left} @ {a}; {a} @ {a}.mT; {a}.mT @ {a}; {a} @ {vector}
        F.linear({a}, {right}.mT, {scalar}); torch.outer({a}.flatten(), {vector})
        torch.einsum('...i,...i->...', {a}, {like}); torch.addmm({scalar}, {a}, {right}, beta=2)
        torch.tensordot({a}, {like}, ([{dim}], [{dim}]))""",
}
STEPS = {
    kind: [step.strip() for step in text.strip().replace("\n", ";").split(";")]
    for kind, text in STEPS.items()
}
_KINDS = [*STEPS, "view", "in place"]


class _Line:
    """The fields of a step around the variable `a`."""

    def __init__(self, cost, variables, name):
        self._cost, self._rng, self._variables = cost, cost.rng, variables
        self._name, self._shape = name, tuple(variables[name].shape)
        self._dim, self._count = self.other_dim(), self._rng.randint(0, 4)
        self._length = self._shape[self._dim] if self._shape else 1
        self._written = None

    def __getitem__(self, field):
        return getattr(self, field)()

    def a(self):
        return self._name

    def target(self):
        tensor = self._written = self._variables[self._name]
        cells = torch.arange(tensor.untyped_storage().nbytes() + 1)
        if len(cells.as_strided(tensor.shape, tensor.stride()).unique()) < tensor.numel():
            raise IndexError("torch leaves a write to overlapping entries undefined")
        return self._name

    def dim(self):
        return self._dim

    def other_dim(self):
        rank = max(len(self._shape), 1)
        return self._rng.randrange(-rank, rank)

    def dims(self):
        rank = max(len(self._shape), 1)
        return self._rng.sample(range(rank), self._rng.randint(1, rank))

    def order(self):
        return self._rng.sample(range(len(self._shape)), len(self._shape))

    def flag(self):
        return self._rng.random() < 0.5

    def number(self):
        return self._rng.choice([-1, 1, 2, 0.5, -0.75, 1.3])

    def shift(self):
        return self._rng.randint(-2, 2)

    def step(self):
        return self._rng.randint(1, 3)

    def count(self):
        return self._count

    def position(self):
        return self._rng.randint(-self._length, max(self._length - 1, 0))

    def slices(self):
        def one(n):
            start, stop = self._rng.randint(0, n // 2), self._rng.randint(n // 2, n + 1)
            return self._rng.choice(
                [":", f"{start}:", f"{start}:{stop}", f"{start}::2", "::3", "-1"]
            )

        return ", ".join(map(one, self._shape)) or "None"

    def leading(self):
        return ":, " * (self._dim % max(len(self._shape), 1))

    def reshaped(self):
        return self._rng.sample([*self._shape, 1], len(self._shape) + 1)

    def larger(self):
        return [self.step(), *(self.step() if n == 1 else n for n in self._shape)]

    def repeats(self):
        return [self._rng.randint(1, 2) for _ in range(len(self._shape) + self.flag())]

    def indices(self):
        return self._indices([self._count])

    def scattered(self):
        return self._indices(self._shape)

    def distinct(self):
        chosen = self._rng.sample(range(self._length), min(self._count, self._length))
        return self._cost.capture(torch.tensor(chosen, dtype=torch.int64))

    def mask(self):
        return self._cost.capture(self._cost.draw.normal(*self._smaller()) > 0)

    def full_mask(self):
        return self._cost.capture(self._cost.draw.normal(*self._shape) > 0)

    def b(self):
        return self._operand(self._smaller())

    def wide(self):
        return self._operand(self.larger() if self._rng.random() < 0.3 else self._smaller())

    def like(self):
        return self._operand(self._shape)

    def indexed(self):
        shape = list(self._shape)
        shape[self._dim] = self._count
        return self._operand(shape)

    def scalar(self):
        return self._operand([])

    def vector(self):
        return self._operand([self._shape[-1]])

    def right(self):
        return self._operand([self._shape[-1], self._rng.choice(_LENGTHS)])

    def left(self):
        return self._operand([self._rng.choice(_LENGTHS), self._shape[-2:][0]])

    def _smaller(self):
        shape = [1 if self._rng.random() < 0.2 else n for n in self._shape]
        return shape[self._rng.random() < 0.2 :]

    def _indices(self, shape):
        unit = self._cost.draw.uniform(0, 0.999, *shape)
        return self._cost.capture((unit * self._length).long())

    def _operand(self, shape):
        """Where one has enough entries, most often a variable."""
        size = math.prod(shape)
        fitting = [name for name, tensor in self._variables.items() if tensor.numel() >= size]
        if not fitting or self._rng.random() < 0.3:
            return self._cost.constant(shape)
        text = self._rng.choice(fitting)
        tensor = self._variables[text]
        if tensor.shape != tuple(shape):
            text += f".flatten()[{tensor.numel() - size}:].reshape({list(shape)})"
        written = self._written
        overlaps = written is not None and written.untyped_storage() is tensor.untyped_storage()
        return f"{text}.clone()" if overlaps else text


class RandomCost:
    """Drawn by what eager torch accepts and finds finite, and by nothing else."""

    def __init__(self, seed):
        self.seed, self.rng, self.dtype = seed, random.Random(seed), FLOATS[seed % 2]
        self.draw = Draw(self.dtype, seed)
        self.shape = self.rng.choices(_LENGTHS, k=self.rng.choice([0, 1, 1, 2, 2, 2, 2, 3, 3, 4]))
        while math.prod(self.shape) > _MAX_ENTRIES // 2:
            self.shape.pop()
        self.start, self.point, self.direction = (self.draw.normal(*self.shape) for _ in range(3))
        self._globals = {"torch": torch, "F": F}
        self._lines, self.steps, self._ending = [], [], ""
        length = self.rng.randint(3, 7)
        while len(self._lines) < length:
            self._extend()

    def __str__(self):
        lines = "\n    ".join([*self._lines, self._ending])
        return f"seed {self.seed}: x is {self.dtype} {self.shape}\n    {lines}"

    def capture(self, tensor):
        name = f"c{len(self._globals) - 2}"
        self._globals[name] = tensor
        return name

    def constant(self, shape):
        allocated, view = LAYOUTS[self.rng.choice(["contiguous"] * 3 + [*LAYOUTS])]
        base = self.draw.uniform(-1, 1, *allocated(tuple(shape)))
        return self.capture(view(base, tuple(shape)))

    def value(self, x):
        return self._run([*self._lines, self._ending], x)["cost"]

    def derivatives(self, x, v):
        """The value, the gradient and the Hessian's product with `v`."""
        x = x.detach().requires_grad_()
        value = self.value(x)
        gradient = pull_back([value], [torch.ones_like(value)], [x], True)
        return value.detach(), gradient[0].detach(), pull_back(gradient, [v], [x], False)[0]

    @property
    def tolerance(self):
        return TOLERANCE[torch.float32 if ".float()" in str(self) else self.dtype]

    def _run(self, lines, x):
        variables = {"x": x.clone()}
        exec("\n".join(lines), self._globals, variables)
        return variables

    def _extend(self):
        variables = self._run(self._lines, self.point)
        operand = self.rng.choice([*variables, *[*variables][-1:] * 2 * len(variables)])
        kind = self.rng.choice(_KINDS)
        step, before = self.rng.choice(STEPS[kind]), (self._lines, self._ending)
        try:
            line = step.format_map(_Line(self, variables, operand))
            line = line if kind == "in place" else f"t{len(variables)} = {line}"
            self._lines = [*self._lines, line]
            if self._is_tame(operand):
                self.steps.append(step)
                return
        except (RuntimeError, IndexError, ValueError):
            pass
        self._lines, self._ending = before

    def _is_tame(self, operand):
        variables = self._run(self._lines, self.point)
        for tensor in variables.values():
            if tensor.numel() > _MAX_ENTRIES or not (tensor.abs() < _MAX_MAGNITUDE).all():
                return False
        # Weights tell the entries apart. A second variable shows writes through its aliases.
        names = dict.fromkeys([[*variables][-1], self.rng.choice([operand, *variables])])
        terms = [
            f"(({name} + {self.constant(variables[name].shape)}) ** 2).sum()" for name in names
        ]
        self._ending = f"cost = {' + '.join(terms)}"
        return all(t.isfinite().all() for t in self.derivatives(self.point, self.direction))


def differences(costs, *, in_loop=False, backend="native"):
    """Record at one point, and compare at another. A loop lets the compiler hoist, as in CG."""

    def every_cost(*inputs):
        pairs = zip(costs, inputs[: len(costs)], inputs[len(costs) :], strict=True)
        return [cost.derivatives(x, v) for cost, x, v in pairs]

    directions = [cost.direction for cost in costs]
    starts, points = [cost.start for cost in costs], [cost.point for cost in costs]
    function = in_a_loop(every_cost, range(len(costs), 2 * len(costs))) if in_loop else every_cost
    compiled = Compiled(function, starts + directions, inline=in_loop)
    compiled.run_on(backend, starts + starts)  # leaves other numbers in the workspace
    results = compiled.run_on(backend, points + directions)
    return [fault for pair in zip(costs, results, strict=True) for fault in _faults(*pair)]


def _faults(cost, results):
    names = "value", "gradient", "Hessian product"
    expected = cost.derivatives(cost.point, cost.direction)
    for name, actual, wanted in zip(names, results, expected, strict=True):
        if (actual.shape, actual.dtype) != (wanted.shape, wanted.dtype):
            yield f"The {name} is {actual.dtype} {list(actual.shape)} for {cost}"
        elif wanted.numel():
            error = (actual - wanted).abs().max() / wanted.abs().max().clamp(min=1)
            if not error <= cost.tolerance:
                yield f"The {name} is off by {error:.1e} for {cost}"


def batches(first, count):
    """The seeds of each program, and whether it loops."""
    for start in range(first, first + count, BATCH):
        yield range(start, min(start + BATCH, first + count)), start // BATCH % 2 == 1


def main():
    parser = argparse.ArgumentParser(description="Compare random costs with eager torch.")
    parser.add_argument("count", type=int)
    parser.add_argument("first_seed", type=int, nargs="?", default=0)
    options = parser.parse_args()
    torch.set_num_threads(1)
    found = 0
    for seeds, in_loop in batches(options.first_seed, options.count):
        faults = differences([*map(RandomCost, seeds)], in_loop=in_loop)
        found += len(faults)
        print(*faults, f"Seeds up to {seeds[-1]}: {found} differences.", sep="\n", flush=True)
    return found > 0


if __name__ == "__main__":
    sys.exit(main())
