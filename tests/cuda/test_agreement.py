"""Every solver, every manifold and many costs, on both CUDA back ends and on the CPU.

A plain run takes a seeded sample of the costs, and one back end for each manifold. With
MANIFOLD_OPT_EXHAUSTIVE set it takes all.
"""

import importlib.util
import random
import warnings

import pytest
import torch

import manifold_opt as mo

from ..support import corpus, random_costs
from ..support.manifold_examples import EXAMPLES, KINDS, VARIANTS, seeded
from ..support.problems import EXHAUSTIVE
from ..support.sampling import paired
from ..support.solver_examples import ALL, STOCHASTIC, cost_for, name_of
from .forms import FORMS, running_as
from .solving import assert_as_native, compiled, on

ONE_OF_EACH = [*{type(e.manifold): e.manifold for e in EXAMPLES if e.compiled}.values(), *KINDS]
MANIFOLDS = ONE_OF_EACH + (VARIANTS + [example.manifold for example in EXAMPLES]) * EXHAUSTIVE
COSTS = [name for name, entry in corpus.CORPUS.items() if not entry.takes_numpy]


@pytest.mark.parametrize("solver", ALL, ids=name_of)
def test_every_solver(backend, solver):
    options = {"max_iterations": 8, "cost": cost_for(solver, lambda x, A: A @ x), "solver": solver}
    if solver in STOCHASTIC:
        options["batch_size"] = 4
    if solver is mo.augmented_lagrangian:
        options |= {"inequality": lambda x, A: -x, "max_iterations": 2}
    solve = compiled(backend, **options, strict=True)
    assert solve.explain().callbacks == ()
    assert_as_native(solve(generator=seeded()), backend, **options)


def test_every_manifold_class_is_tried():
    abstract = {"Manifold", "EmbeddedManifold"}
    assert {type(M).__name__ for M in ONE_OF_EACH} == set(mo.manifolds.__all__) - abstract


@pytest.mark.parametrize(
    ("M", "backend"),
    paired(MANIFOLDS, ["cuda_kernel", "cuda_graph"]),
    indirect=["backend"],
    ids=lambda value: str(value).replace(" ", "")[:50],
)
def test_every_manifold(backend, M):
    x0, target = (M.random_point(generator=seeded(seed)) for seed in range(2))
    problem = {"M": M, "x0": x0, "args": (M.point_invariants(target),), "max_iterations": 2}
    problem["cost"] = lambda x, wanted: (M.point_invariants(x) - wanted).square().sum()
    solve = compiled(backend, **problem, strict=True, check=False)
    assert solve.explain().device_resident
    assert_as_native(solve(), backend, **problem, check=False)


@pytest.fixture(scope="module")
def corpus_on_cuda():
    """A second copy of the corpus, whose tensors and modules are on the card."""
    copy = importlib.util.module_from_spec(corpus.__spec__)
    corpus.__spec__.loader.exec_module(copy)
    names = vars(copy)
    for name, value in list(names.items()):
        if isinstance(value, (torch.Tensor, torch.nn.Module)):
            names[name] = value.cuda()
    return copy.CORPUS


@pytest.mark.parametrize("name", COSTS if EXHAUSTIVE else random.Random(0).sample(COSTS, 8))
def test_cost_of_the_corpus(backend, name, corpus_on_cuda):
    """A cost that calls torch or Python on each step cannot be one kernel, and must say so."""
    M, here, there = mo.Euclidean(6), corpus.CORPUS[name], corpus_on_cuda[name]
    options = there.options | {"args": on("cuda", there.options.get("args", ()))}
    with warnings.catch_warnings(action="ignore"):
        reference = mo.trust_regions(
            M, here.cost, x0=corpus.START, backend="native", **here.options
        )
    with torch.device("cuda"), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", mo.SlowPathWarning)
        x0 = corpus.START.cuda()
        if here.says and not _runs_eagerly(M, there.cost, x0, options):
            pytest.skip("eager torch cannot run this cost on a GPU either")
        solve = mo.compile(mo.trust_regions, M, there.cost, x0=x0, backend=backend, **options)
        result, explanation = solve(), solve.explain()
    expected = backend
    if explanation.blockers:
        expected = "cuda_graph_split"
    elif "calls torch" in explanation.reason:
        expected = "cuda_graph"
    assert (result.backend, result.converged) == (expected, True)
    has_warned = any(warning.category is mo.SlowPathWarning for warning in caught)
    assert has_warned == (expected != backend or here.says is not None)
    torch.testing.assert_close(result.point.cpu(), reference.point, atol=1e-5, rtol=0)
    tolerance = 1e-7 if here.exact_order == 2 else 1e-4  # differences magnify roundoff
    first, expected = result.history.cost[:3].cpu(), reference.history.cost[:3]
    torch.testing.assert_close(first, expected, atol=tolerance, rtol=tolerance)


def _runs_eagerly(M, cost, x0, options):
    """It does not if it hands a tensor to NumPy, or mixes in one that NumPy has made."""
    try:
        with warnings.catch_warnings(action="ignore"):
            mo.trust_regions(M, cost, x0=x0, backend="eager", max_iterations=1, **options)
    except (TypeError, RuntimeError):
        return False
    return True


@pytest.mark.filterwarnings("ignore:.*(0-D tensors|degrees of freedom):UserWarning")
@pytest.mark.parametrize("first", range(0, 1000 if EXHAUSTIVE else 30, 5))
def test_random_costs(first):
    """Each meets one form of each back end."""
    costs, turn, forms = (
        [*map(random_costs.RandomCost, range(first, first + 5))],
        first // 5,
        [*FORMS],
    )
    for form in (forms[turn % 3], forms[3 + turn // 3 % 2]):
        # In one kernel, a single call of torch would take the whole loop to torch.
        in_loop = "graph" in form and turn % 2 == 1
        with running_as(form):
            faults = random_costs.differences(costs, in_loop=in_loop, backend=form)
        assert not faults, "\n".join([form, *faults])
