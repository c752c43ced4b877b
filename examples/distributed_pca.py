"""The principal subspace of data of which each process holds only a share.

`torchrun --standalone --nproc-per-node 2 -m examples.distributed_pca`
"""

import datetime

import torch
from torch import Tensor, distributed

import manifold_opt as mo

FEATURES, COMPONENTS = 50, 3


def cost(X: Tensor, rows: Tensor, total: int) -> Tensor:
    """This share's part in the mean over all rows."""
    return -(rows @ X).square().sum() / total


def load_share(rank: int) -> Tensor:
    """In place of a file for each rank. The first features vary the most."""
    generator = torch.Generator().manual_seed(rank)
    rows = torch.randn(5000 + 1000 * rank, FEATURES, generator=generator, dtype=torch.float64)
    rows[:, :COMPONENTS] *= 3
    return rows


def main() -> None:
    distributed.init_process_group("gloo", timeout=datetime.timedelta(minutes=5))
    rows = load_share(distributed.get_rank())
    total = torch.tensor(len(rows))
    distributed.all_reduce(total)

    M = mo.Grassmann(FEATURES, COMPONENTS)
    result = mo.trust_regions(M, cost, args=(rows, int(total)), group=distributed.group.WORLD)

    if distributed.get_rank() == 0:
        print(result)
        share = result.point[:3].square().sum() / 3
        print(f"share of the subspace in the first features: {share:.3f}")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
