import itertools

import numpy as np
import pytest
import torch

from tensorret.core.features import Picture
from tensorret.extract.dense_sift import DenseSift, dense_sift


def sift_at(image, top, left, size):
    """One descriptor, with every pixel weighed for every bin."""
    dy, dx = (part[1:-1, 1:-1] for part in np.gradient(np.pad(image.astype(float), 1, "edge")))
    y, x = np.indices(image.shape)
    values = []
    for row, column, angle in itertools.product(range(4), range(4), range(8)):
        turn = np.angle(np.exp(1j * (np.arctan2(dy, dx) - angle * np.pi / 4))) / (np.pi / 4)
        offsets = [(y - top) / size - row, (x - left) / size - column, turn]
        values.append((np.hypot(dx, dy) * np.prod(np.maximum(0, 1 - np.abs(offsets)), axis=0)).sum())
    values = np.minimum(values / np.linalg.norm(values), 0.2)
    return np.minimum(512 * values / np.linalg.norm(values), 255)


@pytest.mark.parametrize(("step", "size"), [(3, 6), (3, 4), (8, 4)])
def test_equals_the_definition(photos, device, step, size):
    image = photos["camera"][120:161, 230:280].copy()
    ours = dense_sift(torch.from_numpy(image)[None].to(device), step, size)[0].cpu().numpy()
    assert ours.shape == (len(range(0, 41 - 3 * size, step)), len(range(0, 50 - 3 * size, step)), 128)
    for row, column in [(0, 0), (1, 2), (ours.shape[0] - 1, ours.shape[1] - 1)]:
        assert np.abs(ours[row, column] - sift_at(image, row * step, column * step, size)).max() < 0.6


def test_tiny_and_blank_pictures_have_no_rows(photos, device):
    images = [np.zeros((1, 1), np.uint8), np.full((40, 40), 9, np.uint8), photos["grass"][:22, :25].copy()]
    pictures = [Picture(torch.from_numpy(image)[None], (0, 0, 1, 1)) for image in images]
    assert DenseSift().extract(pictures, device)["dense_sift"].counts.tolist() == [0, 0, 6]
