import numpy as np
import pytest
import torch
from backends import backend  # noqa: F401

from tensorret.ops.sums import sum_rows


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize(("count", "choices"), [(0, 1), (1, 1), (3000, 1), (500, 3)])
def test_against_numpy(count, choices, device):
    random = np.random.default_rng(0)
    rows = random.integers(0, 256, (count, 128), dtype=np.uint8)
    rows[:, 0], rows[:, 1] = 255, 0
    groups = random.choice([0, 1, 3], (count, choices))
    expected = np.zeros((5, 128), int)
    np.add.at(expected, groups, rows[:, None])
    sums = sum_rows(torch.tensor(rows, device=device), torch.tensor(groups, device=device), 5)
    np.testing.assert_array_equal(sums.cpu(), expected)
