"""Merging in Numba, by a branch-free insertion into each row's short list."""

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from tensorret.ops.simd import kernel
from tensorret.ops.top2 import FAR


def merge_nearest(
    distances: Tensor, indices: Tensor, bases: Tensor, owners: Tensor, rows: int, count: int
) -> Tensor:
    least = np.full((rows, count), FAR << 32)
    _merge(*(part.contiguous().numpy() for part in (distances, indices, bases, owners)), least)
    return torch.from_numpy(least)


@kernel
def _merge(distances: ndarray, indices: ndarray, bases: ndarray, owners: ndarray, least: ndarray) -> None:
    for search in range(len(owners)):
        owner = np.uint64(owners[search])
        for side in range(2):
            if indices[search, side] >= 0:
                key = (np.int64(distances[search, side]) << 32) + indices[search, side] + bases[search]
                for place in range(least.shape[1]):
                    least[owner, place], key = min(least[owner, place], key), max(least[owner, place], key)
    for row in range(len(least)):
        for place in range(least.shape[1]):
            least[row, place] = least[row, place if least[row, place] < FAR << 32 else 0] & 0xFFFFFFFF
