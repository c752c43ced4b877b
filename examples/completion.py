"""Low-rank completion: recover a matrix from a few of its entries, without ever forming it.

`python -m examples.completion`
"""

from typing import NamedTuple

import torch
from torch import Tensor

import manifold_opt as mo

Factors = tuple[Tensor, Tensor, Tensor]  # (u, s, vt), for the matrix u·diag(s)·vt


class Entries(NamedTuple):
    rows: Tensor
    columns: Tensor
    values: Tensor


def cost(point: Factors, rows: Tensor, columns: Tensor, values: Tensor) -> Tensor:
    u, s, vt = point
    predicted = ((u * s)[rows] * vt.T[columns]).sum(1)
    return (predicted - values).square().sum() / 2


def hidden_matrix(size: int, rank: int, share: float, seed: int = 0) -> tuple[Factors, Entries]:
    """A product of Gaussian factors, and its entries, each seen with probability `share`."""
    generator = torch.Generator().manual_seed(seed)
    left, right = torch.randn(2, size, rank, generator=generator, dtype=torch.float64)
    # Drawing the gaps between seen entries needs no mask of the matrix's size.
    gaps = torch.empty(int(1.1 * share * size**2) + 100, dtype=torch.int64)
    places = gaps.geometric_(share, generator=generator).cumsum(0) - 1
    places = places[places < size**2]
    rows, columns = places // size, places % size
    values = sum(left[rows, k] * right[columns, k] for k in range(rank))
    return (left, left.new_ones(rank), right.T), Entries(rows, columns, values)


def spectral_start(entries: Entries, size: int, rank: int, seed: int = 0) -> Factors:
    """Roughly the leading singular triplets, with zeros for what is unseen, scaled up for them."""
    rows, columns, values = entries
    places, scaled = torch.stack([rows, columns]), values * size**2 / len(values)
    seen = torch.sparse_coo_tensor(places, scaled, (size, size), check_invariants=True)
    with torch.random.fork_rng(devices=[]):  # svd_lowrank takes no generator.
        torch.manual_seed(seed + 1)
        u, s, v = torch.svd_lowrank(seen, q=min(2 * rank, size))
    return u[:, :rank].contiguous(), s[:rank].clone(), v[:, :rank].T.contiguous()


def relative_error(found: Factors, truth: Factors) -> float:
    """In the Frobenius norm, over all entries, seen or not."""

    def norm(u: Tensor, s: Tensor, vt: Tensor) -> float:
        return (torch.linalg.qr(u).R * s @ vt).norm().item()

    (u, s, vt), (U, S, Vt) = found, truth
    return norm(torch.hstack([u, U]), torch.cat([s, -S]), torch.vstack([vt, Vt])) / norm(*truth)


def main(size: int = 2000, rank: int = 10, share: float = 0.05) -> mo.Result:
    truth, entries = hidden_matrix(size, rank, share)

    M = mo.FixedRankEmbedded(size, size, rank)
    result = mo.trust_regions(M, cost, x0=spectral_start(entries, size, rank), args=entries)

    print(result)
    error = relative_error(result.point, truth)
    print(f"From {len(entries.values):,} of {size**2:,} entries, the relative error is {error:.1e}")
    return result


if __name__ == "__main__":
    main()
