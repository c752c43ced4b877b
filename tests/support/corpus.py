"""Costs as people write them, on R⁶, and what a solve must make of each.

Each has a smooth, isolated minimiser, on another branch than START wherever it branches. A warning
must name the line marked `# blamed`, or any line of a cost that has no mark.
"""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import scipy.linalg
import scipy.special
import torch
import torch.distributions as D
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint

from .programs import Draw

_draw = Draw(torch.float64, seed=4)
START = torch.tensor([-0.9, -0.2, -0.7, 0.4, -0.5, 0.3], dtype=torch.float64)
TARGET = torch.tensor([1.3, 0.5, 0.9, -0.8, 1.8, -0.6], dtype=torch.float64)
A, y = _draw.normal(8, 6) / 2, _draw.normal(8)
S = A.T @ A + torch.eye(6)
EYE = torch.eye(3, dtype=torch.float64)
POINTS, LABELS = _draw.normal(8, 2), torch.tensor([0, 2, 1, 1, 0, 2, 2, 1])
SEQUENCES, IMAGES = _draw.normal(2, 3, 2), _draw.normal(2, 1, 4, 4)
EDGES = torch.tensor([[0, 1, 2, 3, 4, 0], [1, 2, 3, 4, 5, 3]])


@dataclass
class Entry:
    cost: Callable
    # Up to which order eager autograd is right. Beyond it the reference is differences.
    eager_order: Literal[0, 1, 2] = 2
    # What the warning must say, if the solve takes a slower path.
    says: str | None = None
    # Up to which order the solve's derivatives are exact.
    exact_order: Literal[0, 1, 2] = 2
    options: dict = field(default_factory=dict)
    takes_numpy: bool = False


CORPUS: dict[str, Entry] = {}
RANDOM: dict[str, Callable] = {}
CHANGING: dict[str, Callable] = {}


def entry(**fields):
    def register(cost):
        CORPUS[cost.__name__] = Entry(cost, **fields)
        return cost

    return register


def _into(table):
    return lambda function: table.setdefault(function.__name__, function)


compiles = entry()
in_python = entry(says="runs in Python")
outside_autograd = entry(says="gradient is taken by differences", eager_order=0, exact_order=0)
bad_hessian = entry(says="differences of the gradient", eager_order=1, exact_order=1)


def misfit(x):
    return 2 * ((x - TARGET) ** 2).sum()


with torch.random.fork_rng(devices=[]):
    torch.manual_seed(0)
    MODULES = nn.ModuleDict(
        {
            "mlp": nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 1)),
            "batch_norm": nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Softplus()),
            "frozen": nn.Sequential(nn.BatchNorm1d(2), nn.Dropout(), nn.GELU()).eval(),
            "conv": nn.Sequential(nn.Conv2d(1, 2, 2, padding=1), nn.SiLU(), nn.AvgPool2d(2)),
            "norms": nn.Sequential(nn.LayerNorm(3), nn.GroupNorm(1, 2)),
            "attention": nn.MultiheadAttention(2, 1, batch_first=True),
            "transformer": nn.TransformerEncoderLayer(3, 1, 4, dropout=0, activation="gelu"),
            "lstm": nn.LSTM(2, 2, batch_first=True),
            "gru": nn.GRUCell(3, 2),
            "spectral": nn.utils.parametrizations.spectral_norm(nn.Linear(6, 3)).eval(),
            "dropout": nn.Dropout(),
        }
    ).double()
MODULES["frozen"][0].running_mean += 0.3


# Modules


@compiles
def input_of_a_network(x):
    return MODULES["mlp"](x.view(3, 2)).square().sum() + misfit(x)


@compiles
def weights_by_functional_call(x):
    prediction = functional_call(MODULES["mlp"], {"0.weight": x.view(3, 2)}, POINTS)
    return F.mse_loss(prediction.squeeze(1), y) + misfit(x)


@compiles
def batch_norm_in_training(x):
    return functional_call(
        MODULES["batch_norm"], {"0.weight": x.view(3, 2)}, POINTS
    ).std() + misfit(x)


@compiles
def buffers_in_evaluation(x):
    return MODULES["frozen"](x.view(3, 2)).sum() + misfit(x)


@compiles
def convolution_and_pooling(x):
    return MODULES["conv"](x.view(1, 1, 2, 3)).square().sum() + misfit(x)


@compiles
def convolution_kernel(x):
    return F.max_pool2d(F.conv2d(IMAGES, x.view(1, 1, 2, 3)), 2).tanh().mean() + misfit(x)


@compiles
def layer_and_group_norm(x):
    return MODULES["norms"](x.view(1, 2, 3) + 3 * EYE[:2]).flatten() @ A[0] + misfit(x)


@entry(eager_order=1)
def fused_attention(x):
    q = x.view(1, 1, 3, 2)
    return F.scaled_dot_product_attention(q, q, q, is_causal=True).sin().sum() + misfit(x)


@compiles
def multi_head_attention(x):
    return MODULES["attention"](x.view(1, 3, 2), SEQUENCES[:1], SEQUENCES[1:])[0].sum() + misfit(x)


@entry(eager_order=1)
def transformer_layer(x):
    return MODULES["transformer"](x.view(2, 1, 3))[..., 0].mean() / 4 + misfit(x)


@compiles
def lstm(x):
    return MODULES["lstm"](x.view(1, 3, 2))[0].square().sum() + misfit(x)


@compiles
def gru_cell(x):
    return MODULES["gru"](x.view(2, 3)).square().sum() + misfit(x)


@compiles
def parametrized_layer(x):
    return MODULES["spectral"](x).cos().sum() + misfit(x)


@compiles
def embedding_and_cross_entropy(x):
    logits = F.embedding(LABELS % 2, x.view(2, 3)) + POINTS @ x.view(2, 3)
    return F.cross_entropy(logits, LABELS, label_smoothing=0.1) + misfit(x)


@compiles
def logistic_regression(x):
    return F.binary_cross_entropy_with_logits(A @ x, (y > 0).double()) + misfit(x)


@compiles
def interpolation(x):
    image = F.interpolate(x.view(1, 1, 2, 3), size=(4, 4), mode="bilinear")
    return F.smooth_l1_loss(image, IMAGES[:1]) + misfit(x)


# Writes, indices and constant data


@compiles
def slice_assignment(x):
    grid = torch.zeros(4, 5, dtype=x.dtype)
    grid[1:-1, 1:-1] = x.view(2, 3)
    grid[0] = 1
    return grid.diff(dim=0).square().sum() + grid.diff(dim=1).pow(4).mean() + misfit(x)


@compiles
def accumulation_in_a_loop(x):
    total = 0
    for i in range(5):
        total += 3 * (x[i + 1] - x[i] ** 2) ** 2 + (1 - x[i]) ** 2
    return total + misfit(x)


@compiles
def writes_to_its_argument(x):
    x -= TARGET
    x[::2] *= 2
    return x.cosh().sum()


SCRATCH = torch.zeros(8, dtype=torch.float64)


@compiles
def writes_to_captured_scratch(x):
    torch.mul(y, 2, out=SCRATCH)
    return (A @ x - SCRATCH).cosh().log().sum() + misfit(x)


@compiles
def fills_a_triangle(x):
    L = x.new_zeros(3, 3)
    L[tuple(torch.tril_indices(3, 3))] = x
    L.diagonal().add_(1)
    return (L @ L.T - S[:3, :3]).square().mean() + misfit(x)


@compiles
def einsum(x):
    X = x.view(3, 2)
    return torch.einsum("bij,ik,lk,blj->", SEQUENCES, X, X, SEQUENCES) + misfit(x)


@compiles
def constant_mask(x):
    return ((A @ x)[y > 0] - y[y > 0]).pow(4).sum() + misfit(x)


@compiles
def branch_on_constant_data(x):
    weight = y.abs().max().item() if y.sum() < 100 else 0
    return weight * x.sin().sum() + misfit(x)


@compiles
def messages_on_a_graph(x):
    flow = (x[EDGES[0]] - x[EDGES[1]]).tanh()
    return torch.zeros_like(x).index_add_(0, EDGES[1], flow).square().sum() + misfit(x)


@compiles
def where_on_x(x):
    return torch.where(x > 0, x**3, x**2).sum() + misfit(x)


@compiles
def indexed_by_argmax_of_a_row(x):
    return x[x.argmax(0, keepdim=True)].square().sum() / 4 + misfit(x)


@compiles
def sorted_and_top_entries(x):
    return (x.sort().values.cumsum(0).square().mean() + x.topk(2).values.prod()) / 9 + misfit(x)


COO, CSR = (A * (A > 0)).to_sparse(), (A * (A < 0)).to_sparse_csr()


@compiles
def sparse_coo(x):
    return (torch.sparse.mm(COO, x[:, None])[:, 0] - y).pow(4).sum() + misfit(x)


@compiles
def sparse_csr(x):
    return (CSR @ x - y).pow(4).sum() + misfit(x)


# Complex numbers, linear algebra and probability


@compiles
def phase_retrieval(x):
    z = torch.view_as_complex(x.view(3, 2))
    return ((torch.complex(A[:, :3], A[:, 3:]) @ z).abs() ** 2 - y**2).square().mean() + misfit(x)


@compiles
def phases(x):
    z = torch.exp(1j * x)
    return (z.conj() @ S.to(z.dtype) @ z).real / 4 + misfit(x)


@compiles
def fourier_magnitudes(x):
    return (torch.fft.fft(x, n=8).abs() - y.abs()).square().mean() + misfit(x)


@compiles
def fourier_filter(x):
    filtered = torch.fft.irfft(torch.fft.rfft(x) * torch.fft.rfft(A[0]), n=6)
    return filtered.pow(4).mean() + misfit(x)


def _gram(x):
    return x.view(3, 2) @ x.view(3, 2).T + S[:3, :3]


@compiles
def gaussian_process(x):
    L = torch.linalg.cholesky(_gram(x))
    fit = y[:3] @ torch.cholesky_solve(y[:3, None], L)[:, 0]
    return fit + L.diagonal().log().sum() + misfit(x)


@compiles
def solve_and_inverse(x):
    K = _gram(x)
    return torch.linalg.solve(K, y[:3]).square().sum() + torch.linalg.inv(K).trace() + misfit(x)


@compiles
def determinants(x):
    return torch.linalg.slogdet(_gram(x))[1] + torch.det(x[:4].view(2, 2)) + misfit(x)


@compiles
def determinant_that_starts_singular(x):
    return torch.linalg.det((x - START)[:4].view(2, 2)) + misfit(x)


@compiles
def eigenvalues(x):
    return torch.linalg.eigvalsh(_gram(x))[-1] + misfit(x)


@compiles
def nuclear_norm(x):
    return torch.linalg.matrix_norm(x.view(2, 3), "nuc") + misfit(x)


@compiles
def qr_and_pseudoinverse(x):
    X = x.view(3, 2)
    return torch.linalg.qr(X).Q[0].square().sum() + torch.linalg.pinv(X)[0, 1] + misfit(x)


@compiles
def matrix_exponential(x):
    W = torch.linalg.cross(EYE, x[:3].expand(3, 3))
    return (torch.linalg.matrix_exp(W) @ x[3:] - y[:3]).square().mean() + misfit(x)


@compiles
def normal_likelihood(x):
    return -D.Normal(A @ x, F.softplus(x[0])).log_prob(y).mean() + misfit(x)


@compiles
def multivariate_normal(x):
    return -D.MultivariateNormal(x[:3], _gram(x)).log_prob(A[:, :3]).mean() + misfit(x)


@compiles
def mixture(x):
    model = D.MixtureSameFamily(D.Categorical(logits=x[:3]), D.Normal(x[3:], 1.0))
    return -model.log_prob(y).mean() + misfit(x)


@compiles
def divergence_of_gammas(x):
    prior = D.Gamma(S[0, 0], S[1, 1])
    return D.kl_divergence(D.Gamma(x[:3].exp(), x[3:].exp()), prior).mean() + misfit(x)


# Derivatives of one's own


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3  # blamed

    @staticmethod
    def backward(ctx, grad):
        return 3 * ctx.saved_tensors[0] ** 2 * grad


@compiles
def custom_function(x):
    return Cube.apply(x).square().mean() + misfit(x)


@compiles
def gradient_penalty(x):
    points = POINTS.clone().requires_grad_()
    (slopes,) = torch.autograd.grad((points @ x.view(2, 3)).tanh().sum(), points, create_graph=True)
    return slopes.square().mean() + misfit(x)


@compiles
def mapped_over_samples(x):
    return torch.vmap(lambda a, b: (a @ x - b).cosh())(A, y).mean() + misfit(x)


@compiles
def jacobian_inside(x):
    return torch.func.jacrev(lambda p: (x.view(3, 2) @ p).sin())(POINTS[0]).norm() + misfit(x)


@compiles
def checkpointed(x):
    return checkpoint(lambda u: (A @ u).sin(), x, use_reentrant=False).sum() + misfit(x)


@compiles
def shifted_by_a_detached_maximum(x):
    peak = x.max().detach()
    return peak + (x - peak).exp().sum().log() + misfit(x)


@compiles
def clips_by_a_hook(x):
    u = 2 * x
    if u.requires_grad:
        u.register_hook(lambda grad: grad.clamp(-100, 100))
    return u.sin().sum() / 4 + misfit(x)


@compiles
def unrolled_integrator(x):
    state = x[:2]
    for _ in range(10):
        state = state + 0.1 * (x[2:].view(2, 2) @ state).tanh()
    return state.square().sum() + misfit(x)


@compiles
def sinkhorn(x):
    kernel = (-((x[:, None] - y) ** 2) / 4).exp()
    v = torch.ones_like(y)
    for _ in range(3):
        u = 1 / (kernel @ v)
        v = 1 / (u @ kernel)
    return u.log().mean() + v.log().mean() + misfit(x)


# Forms of the call


@compiles
def result_of_shape_one(x):
    return (A @ x).cos().sum(0, keepdim=True) + misfit(x)


@compiles
def captures_the_start(x):
    return (x - START).pow(4).mean() + misfit(x)


WEIGHTS = nn.Parameter(A[0].clone())


@compiles
def captures_a_parameter(x):
    return (WEIGHTS * x).exp().sum() + misfit(x)


@entry(options={"args": (A, {"scale": 0.5}, 4)})
def takes_arguments(x, matrix, settings, power):
    return settings["scale"] * (matrix @ x).pow(power).mean() + misfit(x)


COEFFICIENTS = A.numpy().copy()


@compiles
def constants_from_numpy_and_scipy(x):
    matrix = torch.from_numpy(scipy.linalg.orth(COEFFICIENTS))
    return np.sqrt(2) * (matrix.to(x.device) @ x).cos().sum() + misfit(x)


@entry(options={"grad": lambda x: 4 * (x - TARGET) + x.cos()})
def with_its_gradient(x):
    return x.sin().sum() + misfit(x)


# Python that looks at x


@in_python
def branch_on_x(x):
    if x.sum() > 0:  # blamed
        return x.pow(4).mean() + misfit(x)
    return misfit(x)


@in_python
def builtin_max(x):
    larger = max(x[0], x[1])  # blamed
    return larger**2 + misfit(x)


@in_python
def trips_that_depend_on_x(x):
    u = x.square().sum()
    while u > 2:  # blamed
        u = u.sqrt()
    return u / 4 + misfit(x)


@in_python
def count_from_x(x):
    terms = int(x[4].abs() + 1)  # blamed
    return sum(x[i] ** 2 for i in range(terms)) / 9 + misfit(x)


@in_python
def indexed_by_argmax(x):
    largest = x[x.argmax()]  # blamed
    return largest**2 / 4 + misfit(x)


@in_python
def mask_on_x(x):
    positive = x[x > 0]  # blamed
    return positive.pow(3).sum() / 4 + misfit(x)


@in_python
def assignment_from_numpy_argsort(x):
    order = np.argsort(x.detach().numpy())  # blamed
    return (x[order] * torch.arange(6)).sum() / 9 + misfit(x)


LOG = []


@in_python
def logs_its_value(x):
    value = x.cos().sum() + misfit(x)
    LOG[:] = [value.item()]  # blamed
    return value


@in_python
def guards_against_nan(x):
    assert not x.isnan().any()  # blamed
    return x.cos().sum() + misfit(x)


# Values that leave autograd


@outside_autograd
def item(x):
    weight = x[0].item()  # blamed
    return weight * x[1] + misfit(x)


@outside_autograd
def math_function(x):
    growth = math.exp(x[0])  # blamed
    return growth + misfit(x)


@outside_autograd
def through_numpy(x):
    waves = np.sin(x.detach().numpy())  # blamed
    return torch.from_numpy(waves).sum() + misfit(x)


@outside_autograd
def through_scipy(x):
    total = scipy.special.logsumexp(x.detach().numpy())  # blamed
    return total + misfit(x)


@outside_autograd
def numpy_without_detach(x):
    length = np.linalg.norm(x.numpy())  # blamed
    return length + misfit(x)


@outside_autograd
def to_list(x):
    a, b, *_ = x.tolist()  # blamed
    return a * b + misfit(x)


@outside_autograd
def tensor_of_entries(x):
    pair = torch.tensor([x[0], x[1]], dtype=x.dtype)  # blamed
    return pair.prod() + misfit(x)


@outside_autograd
def new_tensor_of_entries(x):
    first = x.new_tensor([x[0]])  # blamed
    return first.exp().sum() + misfit(x)


@outside_autograd
def returns_a_float(x):
    return float(x.cos().sum() + misfit(x))  # blamed


@outside_autograd
def detached_factor(x):
    weights = x.detach().sigmoid()  # blamed
    return weights @ x + misfit(x)


@outside_autograd
def block_without_grad(x):
    with torch.no_grad():
        length = x.norm()  # blamed
    return length + misfit(x)


@outside_autograd
def divided_by_the_norm_of_data(x):
    unit = x / x.data.norm()  # blamed
    return unit @ A[0] + misfit(x)


@outside_autograd
def inner_gradient_without_a_graph(x):
    points = POINTS.clone().requires_grad_()
    (slopes,) = torch.autograd.grad((points @ x.view(2, 3)).tanh().sum(), points)
    return slopes.square().mean() + misfit(x)


# Hessians that are missing, wrong or NaN in eager torch

bad_hessian_before_2_14 = bad_hessian if torch.__version__ < "2.14" else compiles


@bad_hessian_before_2_14
def cdist(x):
    return torch.cdist(x.view(3, 2), POINTS).mean() + misfit(x)


@bad_hessian_before_2_14
def pdist(x):
    return (1 / F.pdist(x.view(3, 2))).sum() / 4 + misfit(x)


@bad_hessian
def distances_with_a_zero_diagonal(x):
    X = x.view(3, 2)
    return ((X[:, None] - X[None]).norm(dim=-1) - 1 + EYE).square().mean() + misfit(x)


class OnceDifferentiable(Cube):
    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, grad):
        return 3 * ctx.saved_tensors[0] ** 2 * grad


@bad_hessian
def once_differentiable(x):
    return OnceDifferentiable.apply(x).square().mean() + misfit(x)


class SavesItsSlope(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.slope = x.cos()  # blamed
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return ctx.slope * grad


@bad_hessian
def backward_from_a_saved_slope(x):
    return SavesItsSlope.apply(x).sum() + misfit(x)


class NumpyBackward(Cube):
    @staticmethod
    def backward(ctx, grad):
        x = ctx.saved_tensors[0].detach().numpy()  # blamed
        return torch.from_numpy(3 * x**2) * grad


@bad_hessian
def numpy_in_a_backward(x):
    return NumpyBackward.apply(x).square().mean() + misfit(x)  # blamed


@entry(
    says="differences of the gradient",
    exact_order=1,
    options={"hess": lambda x, v: 4 * v + x.sin() * v},
)
def hessian_with_a_wrong_sign(x):
    return x.sin().sum() + misfit(x)


# NumPy and SciPy throughout


def _numpy_gradient(x):
    return COEFFICIENTS.T @ scipy.special.expit(COEFFICIENTS @ x) + 2 * x


@entry(
    says="written for NumPy",
    eager_order=0,
    exact_order=1,
    takes_numpy=True,
    options={"grad": _numpy_gradient},
)
def numpy_cost_and_gradient(x):
    return np.logaddexp(0, COEFFICIENTS.dot(x)).sum() + x.dot(x)


_FACTOR = scipy.linalg.cho_factor(S.numpy())


def _scipy_preconditioner(x, v):
    return scipy.linalg.cho_solve(_FACTOR, v.numpy())  # blamed


@entry(says="The preconditioner", options={"preconditioner": _scipy_preconditioner})
def preconditioned_by_scipy(x):
    return x @ S @ x + x.pow(4).sum() - TARGET @ x


# Random costs


@_into(RANDOM)
def torch_noise(x):
    return misfit(x + 0.1 * torch.randn_like(x))


@_into(RANDOM)
def dropout_left_on(x):
    return MODULES["dropout"](A @ x).square().sum() + misfit(x)


@_into(RANDOM)
def minibatch(x):
    return (A[torch.randperm(8)[:4]] @ x).square().sum() + misfit(x)


@_into(RANDOM)
def reparametrized_sample(x):
    return misfit(D.Normal(x, 0.1).rsample())


@_into(RANDOM)
def numpy_noise(x):
    return misfit(x + torch.from_numpy(np.random.normal(0, 0.1, 6)))


@_into(RANDOM)
def python_noise(x):
    return random.uniform(1, 2) * misfit(x)


# Each of these gives a cost, and a function that changes it.

STRENGTH = 1.0


@_into(CHANGING)
def global_float():
    def change():
        global STRENGTH
        STRENGTH += 1

    return lambda x: STRENGTH * x.square().sum() + misfit(x), change


@_into(CHANGING)
def rebound_tensor():
    held = {"centre": START}
    return lambda x: misfit(x - held["centre"]), lambda: held.update(centre=TARGET)


@_into(CHANGING)
def tensor_changed_in_place():
    centre = START.clone()
    return lambda x: misfit(x - centre), lambda: centre.mul_(2)


@_into(CHANGING)
def numpy_array():
    centre = np.ones(6)
    return lambda x: misfit(x - torch.tensor(centre)), lambda: centre.fill(2)


@_into(CHANGING)
def mask_with_a_new_count():
    mask = START > 0
    return lambda x: x[mask].square().mean() + misfit(x), mask.logical_not_


@_into(CHANGING)
def float_in_a_backward():
    held = {"forward": torch.tensor(1.0, dtype=torch.float64), "backward": 1.0}

    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return held["forward"] * x

        @staticmethod
        def backward(ctx, grad):
            return held["backward"] * grad

    def change():
        held["forward"] += 1
        held["backward"] += 1

    return lambda x: Scaled.apply(x).sum() + misfit(x), change
