"""`mo.optim` takes torch's steps on flat parameters, and the solvers' steps on manifolds."""

import copy
import io

import pytest
import torch
from torch import nn

import manifold_opt as mo

from ..support.manifold_examples import seeded
from ..support.problems import normal

X, Y = normal(16, 4), normal(16, 2, seed=1)

OPTIONS = [
    ("Adam", {}),
    ("Adam", {"lr": 0.1, "betas": (0.5, 0.6), "weight_decay": 0.1, "amsgrad": True}),
    ("Adam", {"maximize": True, "weight_decay": 0.1, "decoupled_weight_decay": True, "eps": 0.1}),
    ("AdamW", {"lr": 0.05, "foreach": True}),
    ("SGD", {"lr": 0.1, "weight_decay": 0.1, "maximize": True}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.3}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True}),
]


def network(dtype=torch.float64):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2)).to(dtype)


def constrained(dtype=torch.float64):
    return mo.constrain(network(dtype), "0.weight", mo.Stiefel)


def loss_of(model):
    like = next(model.parameters())
    return (model(X.to(like)) - Y.to(like)).abs().square().mean()


def train(model, optimizer, steps, after=lambda: None):
    for _ in range(steps):
        optimizer.zero_grad()
        loss_of(model).backward()
        optimizer.step()
        after()
    return model.state_dict()


def assert_close(ours, theirs, tolerance=1e-12):
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)


def defect(weight):
    weight = weight.detach().double()
    return (weight.T @ weight - torch.eye(weight.shape[1])).abs().max()


@pytest.mark.parametrize(("name", "options"), OPTIONS)
def test_flat_parameters_take_torchs_steps(name, options):
    ours, theirs = network(), network()
    optimizer = getattr(mo.optim, name)(ours.parameters(), **options)
    reference = getattr(torch.optim, name)(theirs.parameters(), **options)
    assert_close(train(ours, optimizer, 8), train(theirs, reference, 8))
    assert optimizer.backend == "native"


@pytest.mark.parametrize(
    ("dtype", "backend", "tolerance"),
    [
        (torch.float32, "native", 1e-6),
        (torch.complex128, "native", 1e-12),
        (torch.float64, "replay", 1e-12),
        (torch.float64, "eager", 1e-12),
    ],
)
@pytest.mark.filterwarnings("ignore:Complex modules")
def test_other_dtypes_and_back_ends(dtype, backend, tolerance):
    ours, theirs = network(dtype), network(dtype)
    optimizer = mo.optim.Adam(ours.parameters(), 0.01, backend=backend)
    reference = torch.optim.Adam(theirs.parameters(), 0.01)
    assert_close(train(ours, optimizer, 8), train(theirs, reference, 8), tolerance)
    assert optimizer.backend == backend


@pytest.mark.parametrize("name", ["AdamW", "SGD"])
def test_a_scheduler_drives_groups_and_compiles_nothing(name):
    def trained(module):
        model = network()
        groups = [{"params": model[0].parameters()}, {"params": model[2].parameters()}]
        optimizer = getattr(module, name)(groups)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.1, 0.02], total_steps=12)
        train(model, optimizer, 1, scheduler.step)
        before = mo.cache_info().compilations
        weights = train(model, optimizer, 10, scheduler.step)
        assert mo.cache_info().compilations == before
        return weights

    assert_close(trained(mo.optim), trained(torch.optim))


def test_a_parameter_without_a_gradient_rests_and_compiles_nothing():
    def trained(module):
        model = network()
        optimizer = module.Adam(model.parameters(), 0.1)
        train(model, optimizer, 1)
        before = mo.cache_info().compilations
        for resting in [*model.parameters()] * 2:
            optimizer.zero_grad()
            loss_of(model).backward()
            resting.grad = None
            optimizer.step()
        assert mo.cache_info().compilations == before
        return model.state_dict()

    assert_close(trained(mo.optim), trained(torch.optim))


@pytest.mark.parametrize(
    ("kind", "solver", "options"),
    [
        (mo.optim.Adam, mo.adam, {"weight_decay": 0.1}),
        (mo.optim.Adam, mo.adam, {"weight_decay": 0.1, "decoupled_weight_decay": True}),
        (mo.optim.SGD, mo.stochastic_gradient, {"weight_decay": 0.1, "momentum": 0.9}),
    ],
)
def test_fit_takes_the_same_steps_with_decay_clipping_and_rates_by_name(kind, solver, options):
    ours, fitted = constrained(), constrained()
    groups = [{"params": ours[0].parameters(), "lr": 0.2}, {"params": ours[2].parameters()}]
    optimizer = kind(groups, lr=0.05, **options)
    optimizer.register_step_pre_hook(
        lambda *_: nn.utils.clip_grad_norm_(ours.parameters(), 0.3) and None
    )
    rates = {"0.*": 0.2, "*": 0.05}
    given = {"learning_rate": rates, "max_grad_norm": 0.3, "max_iterations": 8, "strict": True}
    result = mo.fit(fitted, lambda: loss_of(fitted), solver=solver, **given, **options)
    assert_close(train(ours, optimizer, 8), fitted.state_dict())
    assert result.backend == "native" and defect(ours[0].weight) < 1e-14


def test_decay_goes_on_where_the_gradient_is_zero():
    options = {"learning_rate": 0.5, "weight_decay": 1, "max_iterations": 20, "backend": "eager"}
    result = mo.stochastic_gradient(
        mo.Euclidean(1), lambda x: (x - 2).relu(), None, [1.0], check=False, **options
    )
    assert result.point == 0.5**20 and not result.converged


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_training_that_is_saved_goes_on_to_the_bit(dtype):
    def begun():
        model = constrained(dtype)
        groups = [
            {"params": model[0].parameters()},
            {"params": model[2].weight, "manifold": mo.Sphere},
        ]
        with pytest.warns(UserWarning, match="projected"):
            return model, mo.optim.Adam(groups, 0.01)

    (model, optimizer), (resumed, other), file = begun(), begun(), io.BytesIO()
    train(model, optimizer, 4)
    torch.save([model.state_dict(), optimizer.state_dict()], file)
    twin = copy.deepcopy((model, optimizer))
    file.seek(0)
    for target, saved in zip((resumed, other), torch.load(file), strict=True):
        target.load_state_dict(saved)
    expected = train(model, optimizer, 4)
    assert_close(train(resumed, other, 4), expected, 0)
    assert_close(train(*twin, 4), expected, 0)


def test_a_new_optimizer_leaves_a_rounded_weight_alone():
    model = constrained(torch.bfloat16)
    train(model, mo.optim.Adam(model.parameters(), 0.01), 3)
    before = copy.deepcopy(model.state_dict())
    mo.optim.Adam(model.parameters())
    assert_close(model.state_dict(), before, 0)


def test_a_model_may_change_its_dtype_between_steps():
    ours, theirs = constrained(torch.float32), constrained(torch.float32)
    optimizers = [
        mo.optim.SGD(x.parameters(), 0.1, 0.9, backend=b)
        for x, b in ((ours, "native"), (theirs, "eager"))
    ]
    for dtype in (torch.float64, torch.float32, torch.float64):
        weights = [
            train(x.to(dtype), each, 1) for x, each in zip((ours, theirs), optimizers, strict=True)
        ]
        assert_close(*weights, 1e-5)


def test_scalars_and_channels_last():
    def trained(module):
        kernel = normal(2, 3, 2, 2).contiguous(memory_format=torch.channels_last)
        weights = [nn.Parameter(x) for x in (kernel, normal(1)[0], normal(0, 2))]
        optimizer = module.Adam(weights, 0.1)
        for _ in range(3):
            sum(weight.sin().sum() for weight in weights).backward()
            optimizer.step()
        return weights

    assert_close(trained(mo.optim), trained(torch.optim))


@pytest.mark.parametrize(("name", "options"), [OPTIONS[1], OPTIONS[5]])
def test_it_goes_on_from_the_state_of_torchs_optimizer(name, options):
    theirs = network()
    train(theirs, reference := getattr(torch.optim, name)(theirs.parameters(), **options), 3)
    ours = copy.deepcopy(theirs)
    optimizer = getattr(mo.optim, name)(ours.parameters())
    optimizer.load_state_dict(copy.deepcopy(reference.state_dict()))
    assert_close(train(ours, optimizer, 3), train(theirs, reference, 3))


def test_half_precision_keeps_its_geometry_in_float32():
    model = constrained(torch.bfloat16)
    optimizer, weight = mo.optim.Adam(model.parameters(), 1e-4), model[0].weight
    first = weight.detach().clone()
    train(model, optimizer, 200)  # each step is far below the spacing of bfloat16
    precise = optimizer.state[weight]["float32_copy"]
    assert defect(precise) < 1e-6 and torch.equal(precise.bfloat16(), weight)
    assert (weight - first).float().norm() > 0.01
    weight.data.copy_(-first)
    train(model, optimizer, 1)
    assert (weight + first).abs().max() < 0.01


def test_closures_autocast_and_a_scaler():
    model = constrained(torch.float32)
    optimizer, scaler = mo.optim.Adam(model.parameters(), 0.05), torch.amp.GradScaler("cpu")
    first = optimizer.step(lambda: loss_of(model))
    for _ in range(20):
        optimizer.zero_grad()
        with torch.autocast("cpu"):
            scaler.scale(loss_of(model)).backward()
            scaler.step(optimizer)
        scaler.update()
    assert loss_of(model) < 0.8 * first and defect(model[0].weight) < 1e-6


def embedding_steps(make, manifold=None, sparse=True, batches=([0, 1, 1], [1, 2], [*range(70)])):
    torch.manual_seed(0)
    table = nn.Embedding(100, 3, sparse=sparse, dtype=torch.float64)
    optimizer = make((mo.constrain(table, "weight", manifold) if manifold else table).parameters())
    first = table.weight.detach().clone()
    for rows in batches:
        optimizer.zero_grad()
        (table(torch.tensor(rows)) - 0.1).square().sum().backward()
        optimizer.step()
    return first, table.weight.detach()


def test_sparse_rows_take_the_steps_of_sparse_adam():
    ours = embedding_steps(lambda weights: mo.optim.Adam(weights, 0.1, eps=0.01))
    assert_close(
        ours, embedding_steps(lambda weights: torch.optim.SparseAdam(weights, 0.1, eps=0.01))
    )


@pytest.mark.parametrize("manifold", [mo.Sphere, mo.Lorentz(2, k=100)], ids=["Sphere", "Lorentz"])
def test_sparse_rows_move_on_their_manifold_and_the_others_rest(manifold):
    def make(weights):
        return mo.optim.SGD(weights, 0.01, 0.9, weight_decay=0.1)

    (first, ours), (_, dense) = (
        embedding_steps(make, manifold, sparse, [[3, 4, 4]] * 3) for sparse in (True, False)
    )
    assert_close(ours[3:5], dense[3:5])
    assert torch.equal(ours[5:], first[5:]) and not torch.equal(ours[3:5], first[3:5])


def test_rows_that_constrain_one_another_refuse_a_sparse_gradient():
    with pytest.raises(ValueError, match="sparse=False"):
        embedding_steps(mo.optim.SGD, mo.Stiefel)


def test_a_complex_manifold():
    M, target = mo.UnitaryGroup(2), normal(2, 2) + 1j * normal(2, 2, seed=1)
    x0 = M.random_point(generator=seeded())
    weight, fitted = nn.Parameter(x0.clone()), nn.Parameter(x0.clone())
    optimizer = mo.optim.Adam([{"params": [weight], "manifold": mo.UnitaryGroup}], 0.1)
    for _ in range(5):
        optimizer.zero_grad()
        (weight - target).abs().square().sum().backward()
        optimizer.step()
    options = {"solver": mo.adam, "learning_rate": 0.1, "max_iterations": 5, "strict": True}
    mo.fit([fitted], lambda: (fitted - target).abs().square().sum(), manifolds={0: M}, **options)
    assert optimizer.backend == "native" and M.contains(weight.detach())
    assert_close(weight, fitted)


@pytest.mark.filterwarnings("ignore:Complex modules")
def test_fit_takes_torchs_steps_on_complex_parameters():
    ours, theirs = network(torch.complex128), network(torch.complex128)
    mo.fit(ours, lambda: loss_of(ours), solver=mo.adam, max_iterations=5, backend="replay")
    assert_close(ours.state_dict(), train(theirs, torch.optim.Adam(theirs.parameters()), 5))


def test_a_manifold_that_cannot_be_compiled_says_so():
    class Checked(mo.Sphere):
        def geometry_key(self):
            return ()

        def retraction(self, point, tangent_vector):
            assert tangent_vector.isfinite().all()
            return super().retraction(point, tangent_vector)

    model = mo.constrain(network(), "0.bias", Checked)
    with pytest.raises(mo.SlowPathError, match="manifold"):
        train(model, mo.optim.SGD(model.parameters(), strict=True), 1)
    with pytest.warns(mo.SlowPathWarning, match="runs eagerly"):
        train(model, optimizer := mo.optim.SGD(model.parameters()), 2)
    assert optimizer.backend == "eager" and mo.Sphere(6).contains(model[0].bias)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"capturable": True}, "capturable"),
        ({"differentiable": True}, "differentiable"),
        ({"lr": -1}, "lr"),
    ],
)
def test_what_is_lacking_or_wrong_is_refused(options, words):
    with pytest.raises(ValueError, match=words):
        mo.optim.Adam(network().parameters(), **options)


@pytest.mark.parametrize("option", ["max_grad_norm", "epochs", "lr"])
def test_an_option_of_other_solvers_names_them(option):
    with pytest.raises(TypeError, match=r"stochastic_gradient.* take it"):
        mo.fit(model := network(), lambda: loss_of(model), **{option: 1})


def test_a_state_of_another_shape_is_refused():
    model, other = network(), nn.Linear(6, 4)
    train(model, optimizer := torch.optim.Adam([model[0].weight]), 1)
    with pytest.raises(ValueError, match=r"has shape \(6, 4\)"):
        mo.optim.Adam([other.weight]).load_state_dict(optimizer.state_dict())


def test_the_sparse_momentum_of_torchs_sgd_is_loaded():
    def trained(module):
        table = nn.Embedding.from_pretrained(normal(5, 2), freeze=False, sparse=True)
        table(torch.tensor([1, 3])).square().sum().backward()
        (first := torch.optim.SGD(table.parameters(), 0.1, 0.9)).step()
        (second := module.SGD(table.parameters(), 0.1, 0.9)).load_state_dict(first.state_dict())
        second.step()
        return table.weight

    assert_close(trained(mo.optim), trained(torch.optim))


def test_a_step_may_lie_inside_torch_compile():
    ours, theirs = network(), network()
    optimizer = mo.optim.SGD(ours.parameters(), 0.1)
    loss_of(ours).backward()
    torch.compile(lambda: optimizer.step(), backend="eager")()
    assert_close(ours.state_dict(), train(theirs, torch.optim.SGD(theirs.parameters(), 0.1), 1))
