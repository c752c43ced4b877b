"""Completion of a matrix of low rank, which is never formed."""

from examples.completion import cost, hidden_matrix, spectral_start

from .base import Workload


def completion(size: int = 2000, rank: int = 10, share: float = 0.05, seed: int = 0) -> Workload:
    """Fit the seen entries, which are exact, from the spectral start."""
    _, entries = hidden_matrix(size, rank, share, seed)
    return Workload(
        name="completion",
        label=f"completion {size}",
        manifold="FixedRankEmbedded",
        sizes=(size, size, rank),
        cost=cost,
        args=tuple(entries),
        starts=(spectral_start(entries, size, rank, seed),),
        tolerance=1e-6,
        optimum=0.0,
        slack=1e-12 * entries.values.square().sum().item() / 2,  # A relative error of 1e-6.
    )
