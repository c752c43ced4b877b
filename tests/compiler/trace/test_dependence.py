"""`dependence` names every block that a Jacobian shows, and for usual code no other."""

import pytest
import torch
import torch.nn.functional as F

import manifold_opt as mo
from manifold_opt.compiler import Dependence, NotSparse, Recorder, cliques_of

from ...support.problems import normal

X, A, B = normal(7, 3), normal(3, 3, seed=1), normal(7, 3, 3, seed=2)
I, J = torch.tensor([0, 2, 2, 6, 5]), torch.tensor([1, 1, 4, 0, 5])  # noqa: E741
SO3 = mo.SpecialOrthogonalGroup(3)


def filled(x):
    out = x.new_zeros(5, 4)
    out[:, :3] = x[I]
    out[:, 3] = x[J].sum(1)
    out[1:3, 0] += x[3:5, 1]
    return out.T.mul_(2)


def put(x):
    out = x.clone()
    out[torch.tensor([0, 4])] = x[5:]
    return out


def scanned(x):
    def step(state, rate):
        state = state.roll(1, 1).tanh() + rate * x[J]
        return state, state.sum(1)

    return mo.scan(step, x[I], normal(20))[1]


def changing(x):
    index = I.clone()
    first = x[index]
    return first + x[index.sub_(1)]


SPARSE = normal(4, 7).relu().to_sparse()
EXACT = {
    "differences": lambda x: x[I] - x[J],
    "slices": lambda x: x[2:] - 2 * x[1:-1] + x[:-2],
    "a first pose in front": lambda x: torch.cat([A[:1], x])[I] * x[J],
    "a shared row": lambda x: x[1:] * x[0],
    "norms": lambda x: (x[I] - 2 * x[J]).norm(dim=1) + x[I].square().mean(-1),
    "products": lambda x: (B @ x[..., None])[..., 0][I] + x[J] @ A + (x[J] @ A[0])[:, None],
    "einsum": lambda x: torch.einsum("eab,eb->ea", B[I], x[J]),
    "a linear layer": lambda x: F.linear(x[I], A, x[3]).tanh(),
    "stacked columns": lambda x: torch.stack([x[I, 0], x[J, 1], x[I, 2] * x[J, 2]], -1) @ A,
    "rotations": lambda x: SO3.group_log(SO3.group_exp(x)[I].mT @ SO3.group_exp(2 * x)[J]),
    "inverses": lambda x: torch.linalg.inv(B + x[:, None]).det()[I],
    "solves": lambda x: torch.linalg.solve(B + x[:, None], x.flip(0)),
    "transposed and flat": lambda x: (x[I].T * 2).reshape(-1)[3:],
    "writes to slices": filled,
    "writes by index": put,
    "rolled and padded": lambda x: F.pad(x.roll(1, 0) * x.flip(0), (1, 0, 1, 0), value=3.0),
    "softmax": lambda x: x.softmax(1)[I].square().cumsum(1),
    "a mask of data": lambda x: x[X[:, 0] > 0].amax(1),
    "gather": lambda x: x.gather(0, torch.stack([I, J, I], 1)),
    "complex": lambda x: torch.complex(x[I], x[J]).exp().imag,
    "windows": lambda x: x.unfold(0, 3, 2).sum(-1),
    "a scatter": lambda x: x.new_zeros(7, 3).index_add(0, I, x[J]),
    "an accumulating put": lambda x: x.index_put((I,), x[J], accumulate=True),
    "a scatter of entries": lambda x: x.scatter_add(0, torch.stack([I, J, I], 1), x[2:]),
    "a sparse product": lambda x: SPARSE @ x + (SPARSE @ x[:, 0])[:, None],
    "an expanded gather": lambda x: x.gather(0, I[:, None].expand(-1, 3)) @ A,
    "a long gather": lambda x: x[:, 0].gather(0, torch.cat([I, J])),
    "two gathers in a row": lambda x: (x[I] * x[J])[(J + 1) % 3],
    "pairs of indices": lambda x: x[torch.stack([I, J], 1)].prod(1) + x[J, I % 3][:, None],
    "columns by index": lambda x: x[:, I % 3] + x.T.index_select(1, J).sum(0),
    "an embedding": lambda x: F.embedding(I, x),
    "a long sum": lambda x: x[torch.cat([I, J] * 2).view(1, -1) % 3].sum(1) + x[6],
    "a scan": scanned,
}
WIDER = {
    "a branch that is not taken": lambda x: torch.where(x[I] > 9, x[J], x[I]),
    "a selection": lambda x: x.masked_select(X > 0) + x.take(I).sum(),
    "a sort": lambda x: x.sort(0).values,
    "a mean loss": lambda x: x * F.mse_loss(x, X * 2),
    "a Fourier transform": lambda x: torch.fft.fft(x, dim=0).abs(),
    "a maximum of two": lambda x: torch.max(x[I], x[J]) + x.max(0).values,
    "a cleared slice": lambda x: x.clone().index_fill_(0, I, 0.0) + x.clone().zero_(),
}


def found_and_true(function):
    recorder = Recorder()
    with recorder.recording():
        copies, places = recorder.fresh([X])
        tape = recorder.tape(places, [function(*copies)])
    assert not recorder.diagnostic
    dependence = Dependence(tape, recorder, {places[0]: torch.arange(1, 8)[:, None].numpy()})
    pattern = dependence.pattern(dependence.indices_in(recorder))
    cliques = cliques_of(pattern, 7)
    runs = torch.zeros(cliques.size, 7, dtype=torch.bool)
    runs[cliques.owners, cliques.items] = True
    found = runs.repeat_interleave(torch.tensor(pattern.first_rows).diff(), 0)
    jacobian = torch.autograd.functional.jacobian(lambda x: function(x).flatten(), X)
    return found, jacobian.ne(0).any(-1)


@pytest.mark.parametrize("name", EXACT)
def test_it_finds_the_pattern_of_the_jacobian(name):
    found, true = found_and_true(EXACT[name])
    assert not (true & ~found).any()
    assert (found & ~true).sum() <= 3  # x[5] − x[5] has no slope


@pytest.mark.parametrize("name", WIDER)
def test_it_never_misses_a_block(name):
    found, true = found_and_true(WIDER[name])
    assert true.any() and not (true & ~found).any()


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x[x[:, 0].argsort()], "indices that depend on x"),
        (changing, "change indices in place"),
    ],
)
def test_a_pattern_that_may_change_with_x_is_refused(function, cause):
    with pytest.raises(NotSparse, match=cause):
        found_and_true(function)
