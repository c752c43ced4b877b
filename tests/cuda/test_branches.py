"""A cost that branches on its minibatch stays on the device."""

import torch

import manifold_opt as mo


def test_both_branches_stay_on_the_device_though_one_is_never_taken(backend):
    def cost(w, X, mask):
        errors = (X @ w - 1).square()
        return 3 * errors.mean() if mask.all() else (errors * mask).sum()

    def solve(device, backend, mask):
        X = torch.arange(24, dtype=torch.float64).view(8, 3).sin().to(device)
        options = {"args": (X, mask.to(device)), "batch_size": 2, "max_iterations": 8}
        options |= {"generator": torch.Generator().manual_seed(0), "backend": backend}
        result = mo.adam(mo.Euclidean(3), cost, x0=X[0].clone(), strict=True, **options)
        assert result.backend == backend
        return result.history.cost.cpu()

    for mask in (torch.arange(8) > 2, torch.arange(8) == 3):
        torch.testing.assert_close(solve("cuda", backend, mask), solve("cpu", "eager", mask))
