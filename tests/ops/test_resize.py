"""Resizing a batch of mixed sizes, against Pillow."""

import numpy as np
import pytest
import torch
from backends import backend  # noqa: F401
from PIL import Image

from tensorret.ops.resize import resize


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8])
@pytest.mark.parametrize("cubic", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_each_picture_is_resized_as_by_pillow(device, dtype, cubic, seed):
    random = np.random.default_rng(seed)
    sizes, targets = (list(map(tuple, random.integers(1, 70, (6, 2)).tolist())) for _ in range(2))
    sizes, targets = [*sizes, (1, 1), (70, 69), (9, 5)], [*targets, (4, 3), (1 + seed, 2), (9, 5)]
    pixels = torch.from_numpy(random.integers(256, size=(len(sizes), 2, 69, 70))).to(
        dtype
    )  # noise as padding

    found = resize(pixels.to(device), sizes, targets, cubic).cpu()

    expected = torch.zeros(len(sizes), 2, max(h for _, h in targets), max(w for w, _ in targets), dtype=dtype)
    for i, ((width, height), target) in enumerate(zip(sizes, targets, strict=True)):
        for channel in range(2):
            plane = Image.fromarray(pixels[i, channel, :height, :width].contiguous().numpy())
            for size in (
                (target[0], height),
                target,
            ):  # bytes are rounded after each pass, so fix their order
                plane = plane.resize(size, Image.Resampling.BICUBIC if cubic else Image.Resampling.BILINEAR)
            expected[i, channel, : target[1], : target[0]] = torch.from_numpy(np.array(plane))
    singly = torch.zeros_like(expected)
    for i, (width, height) in enumerate(targets):
        one = slice(i, i + 1)
        singly[one, :, :height, :width] = resize(
            pixels[one].to(device), sizes[one], targets[one], cubic
        ).cpu()
    for result in (found, singly):
        torch.testing.assert_close(
            result, expected, atol=0.005 if dtype.is_floating_point else 1 + cubic, rtol=0
        )
        assert (result.float() - expected).abs().mean() < 0.05
