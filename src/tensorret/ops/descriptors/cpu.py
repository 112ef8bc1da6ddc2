"""RootSIFT in Numba, with no float copy of the rows."""

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from tensorret.core.threads import parallel_ranges
from tensorret.ops.patches import BYTE_SCALE
from tensorret.ops.simd import kernel


def root_sift(descriptors: Tensor) -> Tensor:
    rows = descriptors.contiguous().numpy()
    out = np.empty_like(rows)
    parallel_ranges(lambda a, b: _root(rows[a:b], out[a:b]), len(rows), 1 << 14)
    return torch.from_numpy(out)


@kernel
def _root(rows: ndarray, out: ndarray) -> None:
    for row in range(len(rows)):
        total = np.int32(0)
        for column in range(rows.shape[1]):
            total = np.int32(total + rows[row, column])
        scale = np.float32(BYTE_SCALE**2) / np.float32(total if total else 1)
        for column in range(rows.shape[1]):
            root = np.sqrt(np.float32(rows[row, column]) * scale) + np.float32(0.5)
            out[row, column] = min(np.int32(root), 255)
