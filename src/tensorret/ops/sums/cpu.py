"""Sums by group in Numba, with no widened copy of the rows."""

import torch
from numpy import ndarray
from torch import Tensor

from tensorret.ops.simd import kernel


def sum_rows(rows: Tensor, groups: Tensor, count: int) -> Tensor:
    sums = torch.zeros(count, rows.shape[1], dtype=torch.int32)
    _add(rows.contiguous().numpy(), groups.contiguous().numpy(), sums.numpy())
    return sums


@kernel
def _add(rows: ndarray, groups: ndarray, sums: ndarray) -> None:
    for row in range(len(rows)):
        for choice in range(groups.shape[1]):
            group = groups[row, choice]
            for column in range(rows.shape[1]):
                sums[group, column] += rows[row, column]
