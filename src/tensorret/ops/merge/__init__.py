"""Merging the results of several top-2 searches for each query row."""

import torch
from torch import Tensor

from tensorret.ops.backend import fused
from tensorret.ops.top2 import FAR


@fused
def merge_nearest(
    distances: Tensor, indices: Tensor, bases: Tensor, owners: Tensor, rows: int, count: int
) -> Tensor:
    """The `count` nearest of all that was found for each row, with ties to the lower index.

    Args:
        distances: [R, 2] of a `Top2`, whose [R, 2] `indices` count from the [R] `bases`.
        owners: [R] the row, below `rows`, that each search was for. Every row has found something.

    Returns:
        [rows, count] int64 indices, nearest first. Where fewer were found, the nearest is repeated.
    """
    keys = (
        ((distances.long() << 32) + indices + bases[:, None]).masked_fill_(indices < 0, FAR << 32).flatten()
    )
    owners, found = owners.repeat_interleave(2), []
    for _ in range(count):
        found.append(keys.new_full((rows,), FAR << 32).scatter_reduce_(0, owners, keys, "amin"))
        keys = keys.masked_fill(keys == found[-1][owners], FAR << 32)
    least = torch.stack(found, dim=1)
    return torch.where(least < FAR << 32, least, least[:, :1]) & 0xFFFFFFFF
