"""Learning through a solve: which sensors to trust when estimating an attitude.

Each sensor sees a known direction from a rotated body, some with far more noise than others. The
estimate is the rotation that fits them best, by weights. Those are learnt from its error.

`python -m examples.learned_weights`
"""

import torch
from torch import Tensor

import manifold_opt as mo

NOISE = torch.tensor([0.02, 0.02, 0.02, 0.5, 0.5, 0.5], dtype=torch.float64)
ROTATIONS = mo.SpecialOrthogonalGroup(3)


def misfit(R: Tensor, seen: Tensor, known: Tensor, weights: Tensor) -> Tensor:
    return weights @ (R @ known - seen).square().sum(0)


def main(samples: int = 200, steps: int = 60) -> tuple[Tensor, list[float]]:
    generator = torch.Generator().manual_seed(0)
    known = mo.Oblique(3, len(NOISE)).random_point(generator=generator)
    truth = mo.Power(ROTATIONS, samples).random_point(generator=generator)
    seen = truth @ known
    seen += NOISE * torch.randn(seen.shape, generator=generator, dtype=torch.float64)

    logits = torch.zeros_like(NOISE, requires_grad=True)
    optimizer, errors = torch.optim.Adam([logits], lr=0.1), []
    estimates = torch.eye(3, dtype=torch.float64)
    for _ in range(steps):
        estimates = mo.trust_regions(
            ROTATIONS,
            misfit,
            x0=estimates,  # The last answers are good starts.
            args=(seen, known, logits.softmax(0)),
            batch=(0, None, None),
            differentiable=True,
        ).point
        error = (estimates - truth).square().sum((1, 2)).mean()
        optimizer.zero_grad()
        error.backward()
        optimizer.step()
        errors.append(error.item())

    weights = logits.detach().softmax(0)
    print(f"mean squared error: {errors[0]:.4f} with equal weights, {errors[-1]:.4f} with these:")
    for noise, weight in zip(NOISE, weights, strict=True):
        print(f"  noise {noise:.2f}, weight {weight:.3f}")
    return weights, errors


if __name__ == "__main__":
    main()
