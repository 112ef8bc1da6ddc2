"""Merging top-2 results, against sorting each row's candidates."""

import numpy as np
import pytest
import torch

from tensorret.ops.backend import use_backend
from tensorret.ops.merge import merge_nearest
from tensorret.ops.top2 import FAR


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("count", [1, 3, 8])
def test_each_row_gets_its_nearest_with_ties_to_the_lower_index(backend, count, device):
    random = np.random.default_rng(count)
    owners = random.permutation(np.repeat(np.arange(20), 3))
    bases = random.permutation(60) * 2
    distances, indices = np.sort(random.integers(0, 4, (60, 2))), np.tile([0, 1], (60, 1))
    lone = random.random(60) < 0.3
    distances[lone, 1], indices[lone, 1] = FAR, -1
    parts = [torch.tensor(part, device=device) for part in (distances, indices, bases, owners)]
    with use_backend(backend):
        found = merge_nearest(parts[0].int(), parts[1].int(), *parts[2:], 20, count).tolist()
    for row in range(20):
        mine = (owners == row)[:, None] & (indices >= 0)
        best = [
            index for _, index in sorted(zip(distances[mine], (indices + bases[:, None])[mine], strict=True))
        ]
        assert found[row] == (best + best[:1] * count)[:count]
