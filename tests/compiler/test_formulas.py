"""Which recordings are known to have the derivatives of eager torch."""

import pytest
import torch
import torch.nn.functional as F

from manifold_opt.compiler import Recorder, as_when_recorded, derives_as_eager, pull_back

from ..support.problems import normal

ROWS, MASK = torch.tensor([2, 0, 0]), torch.eye(3, dtype=torch.bool)

ALIKE = {
    "products": lambda X: F.linear(X, X, X[0]) @ X[1] + X[0] @ X[2] + (X[None] @ X[None])[0],
    "reductions": lambda X: X.mean(0) + X.var(0) + X.cumsum(0) + X.logsumexp(0) + X.norm(dim=0),
    "extremes": lambda X: X.amax(0) + X.amin(1) + X.sort().values + X.topk(1).values,
    "copies": lambda X: torch.stack([X.flip(0), X.roll(1), X.tril(), F.pad(X[1:], (0, 0, 1, 0))]),
    "indices": lambda X: X[ROWS] + F.embedding(ROWS, X) + X.index_add(0, ROWS, X),
    "gathers": lambda X: X.gather(0, ROWS.expand(3, 3)) + X.index_select(0, ROWS),
    "masks": lambda X: X.masked_fill(MASK, X[0, 1]) + X.where(MASK, X.exp()),
    "activations": lambda X: F.gelu(X) + F.elu(X) + F.softplus(X) + F.logsigmoid(X) + F.silu(X),
    "losses": lambda X: (
        F.cross_entropy(X, ROWS) + F.mse_loss(X.softmax(0), X) + F.huber_loss(X, -X)
    ),
    "layers": lambda X: F.layer_norm(X, [3], X[0]) + F.conv2d(X[None], X[None, None], padding=1),
    "pooling": lambda X: F.max_pool2d(X[None], 2) + F.avg_pool2d(X[None], 2),
    "factors": lambda X: torch.linalg.cholesky(X @ X.T + 1).inverse(),
    "complex": lambda X: (torch.complex(X, X.T).exp() * X).abs(),
}
UNKNOWN = {
    "det": torch.det,
    "prod": torch.prod,
    "cumprod": lambda X: X.cumprod(0),
    "a substitute made of known ops": torch.trace,
}


def product(function, X):
    X = X.clone().requires_grad_()
    cost = function(X).sin().sum()
    gradient = pull_back([cost], [torch.ones_like(cost)], [X], True)
    return pull_back(gradient, [X.detach().cos()], [X], False)


@pytest.mark.parametrize("name", ALIKE | UNKNOWN)
def test_only_ops_with_one_formula_count_as_eager(name):
    function, X, recorder = (ALIKE | UNKNOWN)[name], normal(3, 3), Recorder()
    with recorder.recording():
        product(function, X)
    assert derives_as_eager(recorder) == (name in ALIKE)
    with as_when_recorded():
        recorded = product(function, X)
    torch.testing.assert_close(recorded, product(function, X))
