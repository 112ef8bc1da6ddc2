"""A picture's features do not depend on what it is stacked with."""

import pytest
import torch

from tensorret.core.features import Features
from tensorret.data.images import load_picture
from tensorret.extract.dense_sift import DenseSift
from tensorret.extract.gist import Gist
from tensorret.extract.patches import ForegroundPatches, HogGrid
from tensorret.extract.thumbnail import Thumbnail
from tensorret.ops.backend import use_backend

BOXES = [
    (0, 0, 150, 90),
    (200, 40, 261, 200),
    (7, 7, 8, 8),
    (100, 100, 136, 144),
    (0, 50, 160, 52),
    (9, 9, 90, 90),
]


@pytest.mark.parametrize(
    ("stage", "tolerance"),
    [
        (Thumbnail(side=48), 0),
        (Gist(), 1e-5),
        (HogGrid(), 1e-3),
        (DenseSift(), 1),
        (DenseSift(step=5, bin_size=4), 1),
        (ForegroundPatches(segment=False, points=12), 1e-3),
        (ForegroundPatches(rounds=1, cut_side=32), 1e-3),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_stack_equals_its_single_pictures(stage, tolerance, photos, device):
    pictures = [load_picture(photos["coffee"], max_side=200, colour=stage.colour, box=box) for box in BOXES]
    with use_backend("torch"):
        found = stage.extract(pictures, device)
        expected = Features.cat([stage.extract([picture], device) for picture in pictures])
    for field in stage.writes:
        assert len(found[field].values) >= len(pictures)
        assert torch.equal(found[field].offsets, expected[field].offsets)
        torch.testing.assert_close(found[field].values, expected[field].values, atol=tolerance, rtol=0)
