"""Exact sums of byte rows by group."""

import torch
from torch import Tensor

from tensorret.ops.backend import fused


@fused
def sum_rows(rows: Tensor, groups: Tensor, count: int) -> Tensor:
    """Sum [T, D] uint8 rows into [count, D] int32 by their [T, K] groups: each row goes to K of them."""
    sums = torch.zeros(count, rows.shape[1], dtype=torch.int32, device=rows.device)
    values = rows.int()
    for column in groups.unbind(1):
        sums.index_add_(0, column, values)
    return sums
