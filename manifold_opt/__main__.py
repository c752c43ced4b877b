"""`python -m manifold_opt` solves a problem with a known answer, to show that all is in place."""

import sys

import torch

from . import Grassmann, compile, trust_regions


def main() -> int:
    n, p = 100, 5
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(n, n, dtype=torch.float64, generator=generator)
    matrix = (noise + noise.T) / 2

    def cost(x: torch.Tensor) -> torch.Tensor:
        return -torch.trace(x.T @ matrix @ x)

    print(f"The dominant {p}-dimensional eigenspace of a random symmetric {n}×{n} matrix\n")
    solve = compile(trust_regions, Grassmann(n, p), cost, generator=generator)
    result = solve()
    found, known = -result.cost.item(), torch.linalg.eigvalsh(matrix)[-p:].sum().item()
    right = result.converged and abs(found - known) <= 1e-10 * abs(known)
    print(f"{result}\n\n{solve.explain()}\n")
    print(f"Sum of the eigenvalues: {found:.12f}, in {1000 * result.time:.1f} ms")
    print(f"LAPACK says:            {known:.12f}")
    print("They agree." if right else "They DISAGREE.")
    return 0 if right else 1


if __name__ == "__main__":
    sys.exit(main())
