"""Blurs and pyramids against SciPy's Gaussian filter."""

import math

import numpy as np
import pytest
import torch
from backends import backend  # noqa: F401
from scipy.ndimage import gaussian_filter

from tensorret.ops.scale_space import CAMERA_BLUR, LEVELS, ScaleSpace, blur, level_blur, subsample

pytestmark = pytest.mark.usefixtures("backend")


@pytest.mark.parametrize("stride", [16, 32, 48])
@pytest.mark.parametrize("sigma", [0.6, 1.3, 2.6])
def test_each_image_is_blurred_with_its_own_edge(sigma, stride, device):
    sizes = [(stride, 21), (1, 1), (stride - 1, 2), (3, 21), (stride - 15, 9)]
    planes = np.random.default_rng(0).uniform(0, 255, (len(sizes), 21, stride)).astype(np.float32)
    out = torch.empty(planes.shape, device=device)
    blur(torch.tensor(planes, device=device), torch.tensor(sizes, device=device), sigma, out)
    for plane, result, (width, height) in zip(planes, out.cpu(), sizes, strict=True):
        expected = gaussian_filter(plane[:height, :width], sigma, mode="nearest", radius=math.ceil(3 * sigma))
        np.testing.assert_allclose(result[:height, :width], expected, atol=1e-3)


@pytest.mark.parametrize(("step", "dtype"), [(1, np.uint8), (2, np.float32)])
def test_subsampling_fills_the_rest_with_zeros(step, dtype, device):
    planes = np.random.default_rng(0).integers(0, 256, (2, 7, 19)).astype(dtype)
    kept = planes[:, ::step, ::step]
    out = torch.full((2, kept.shape[1], 32), torch.nan, device=device)
    subsample(torch.tensor(planes, device=device), step, out)
    np.testing.assert_array_equal(out.cpu(), np.pad(kept, ((0, 0), (0, 0), (0, 32 - kept.shape[2]))))


def test_every_level_has_the_blur_that_it_claims(photos, device):
    plane = np.pad(photos["camera"][100:161, 200:275], 40, constant_values=90)  # so that edges play no part
    space = ScaleSpace.build(torch.tensor(plane, device=device)[None], [plane.shape[::-1]])
    assert len(space.octaves) == space.depths[0] == 4
    for octave, levels in enumerate(space.octaves[:3]):
        for level in range(LEVELS):
            sigma = math.sqrt((level_blur(level) * 2**octave) ** 2 - CAMERA_BLUR**2)
            expected = gaussian_filter(plane.astype(float), sigma, mode="nearest")[:: 2**octave, :: 2**octave]
            assert space.sizes[octave, 0].tolist() == list(expected.shape[::-1])
            np.testing.assert_allclose(levels[level, 0, :, : expected.shape[1]].cpu(), expected, atol=0.6)


def test_locate_points_at_the_nearest_plane_that_an_image_has(device):
    pixels = torch.tensor(
        np.random.default_rng(0).integers(0, 256, (2, 60, 70), dtype=np.uint8), device=device
    )
    space = ScaleSpace.build(pixels, [(70, 60), (20, 15)])
    cases = [
        (0, 0.3, pixels[0].float(), 1),
        (1, level_blur(1.2), space.octaves[0][1, 1, :15, :20], 1),
        (0, 2 * level_blur(1.8), space.octaves[1][2, 0, :30, :35], 0.5),
        (1, 100.0, space.octaves[0][-1, 1, :15, :20], 1),
    ]
    images, blurs = (torch.tensor([case[i] for case in cases], device=device) for i in (0, 1))
    planes, zooms = space.locate(images, blurs)
    assert zooms.tolist() == [case[3] for case in cases]
    for (offset, stride, width, height), case in zip(planes.tolist(), cases, strict=True):
        assert torch.equal(space.data.as_strided((height, width), (stride, 1), offset), case[2])
