"""Patch sampling against SciPy, SIFT against OpenCV, and shapes and directions of known patterns."""

import cv2
import numpy as np
import pytest
import torch
from backends import backend  # noqa: F401
from scenes import turn
from scipy.ndimage import gaussian_filter, map_coordinates

from tensorret.ops.patches import CELLS, PATCH, adapt_shapes, describe, orientations, sample_patches

pytestmark = pytest.mark.usefixtures("backend")
Y, X = np.mgrid[:101, :101] - 50.0


def on(plane, frames, device):
    """The arguments for frames on one plane, which lies in a buffer whose other values must not be read."""
    height, width = plane.shape
    data = torch.tensor(np.pad(plane.astype(np.float32), 3, constant_values=np.nan), device=device)
    planes = torch.tensor([3 * (width + 6) + 3, width + 6, width, height], device=device)
    frames = torch.tensor(np.reshape(frames, (-1, 2, 3)), dtype=torch.float32, device=device)
    return data.flatten(), planes.repeat(len(frames), 1), frames


def frame(linear=((1, 0), (0, 1)), centre=(50, 50)):
    return np.c_[linear, centre]


def sampled(plane, affine, side):
    v, u = np.mgrid[:side, :side] - (side - 1) / 2
    x, y = np.tensordot(affine, [u, v, np.ones_like(u)], 1)
    return map_coordinates(plane.astype(float), [y, x], order=1, mode="nearest")


def plain_sift(patch):
    """Lowe's descriptor as one sum over pixels, with triangular shares in place and direction."""
    dy, dx = (slope[1:-1, 1:-1] for slope in np.gradient(patch))
    y, x = (np.mgrid[1 : PATCH - 1, 1 : PATCH - 1] - PATCH // 2) * CELLS / PATCH
    votes = np.hypot(dx, dy) * np.exp(-(x**2 + y**2) / 8)
    turns = (np.arctan2(dy, dx)[..., None] * 4 / np.pi - np.arange(8) + 4) % 8 - 4
    rows, columns = (z[..., None] - (np.arange(4) - 1.5) for z in (y, x))
    shares = (np.maximum(1 - np.abs(z), 0) for z in (rows, columns, turns))
    values = np.einsum("yx,yxr,yxc,yxd->rcd", votes, *shares).ravel()
    values = np.minimum(values / np.linalg.norm(values), 0.2)
    return np.minimum(512 * values / np.linalg.norm(values), 255)


@pytest.fixture
def frames():
    """Slanted and mirrored frames, some of which hang over an edge of a 90×70 plane."""
    random = np.random.default_rng(0)
    return [frame(random.normal(0, 0.8, (2, 2)), random.uniform(0, (89, 69))) for _ in range(12)]


def test_sampling_repeats_the_edge(frames, photos, device):
    plane = photos["gravel"][:70, :90]
    frames += [frame(centre=(-500, 900)), frame(centre=(89, 69))]
    patches = sample_patches(*on(plane, frames, device), 16)
    np.testing.assert_allclose(patches.cpu(), [sampled(plane, f, 16) for f in frames], atol=1e-2)


def test_sift_follows_its_definition(frames, photos, device):
    plane = photos["gravel"][:70, :90]
    expected = [plain_sift(sampled(plane, f, PATCH)) for f in frames]
    np.testing.assert_allclose(describe(*on(plane, frames, device)).cpu(), expected, atol=0.55)


@pytest.mark.parametrize("degrees", [0, 50])
def test_sift_agrees_with_opencv(degrees, photos, device):
    plane = photos["camera"]
    centres = np.random.default_rng(0).integers((150, 100), (400, 400), (20, 2)).tolist()
    # OpenCV's cells are 1.5 keypoint sizes wide, and it describes its first level, blurred to 1.6.
    points = [cv2.KeyPoint(x, y, PATCH / CELLS / 1.5, degrees) for x, y in centres]
    theirs = cv2.SIFT_create().compute(plane, points)[1]
    theirs = theirs.reshape(-1, 16, 8)[:, :, -np.arange(8)].reshape(
        -1, 128
    )  # its directions run anticlockwise
    blurred = gaussian_filter(plane.astype(float), np.sqrt(1.6**2 - 0.5**2))
    ours = describe(*on(blurred, [frame(turn(degrees), c) for c in centres], device)).cpu().numpy()
    cosines = (ours * theirs).sum(1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)
    # It also reads half a cell beyond the patch.
    assert np.median(cosines) > 0.98 and cosines.min() > 0.93


@pytest.mark.parametrize("degrees", [0, 4, 45, 90, 177, 180, 263, 358])
def test_the_direction_of_a_ramp(degrees, device):
    cos, sin = turn(degrees)[:, 0]
    angles = orientations(*on(128 + cos * X + sin * Y, [frame(), frame(turn(30))], device)).cpu().numpy()
    errors = (np.degrees(angles) - [degrees, degrees - 30] + 180) % 360 - 180
    assert np.abs(errors).max() < 1


@pytest.mark.parametrize(("ratio", "degrees"), [(1, 0), (2, 0), (2, 90), (3, 35), (3, -60)])
def test_a_shape_makes_an_ellipse_round(ratio, degrees, device):
    covariance = turn(degrees) @ np.diag([ratio, 1 / ratio]) @ turn(degrees).T
    squares = np.einsum("iyx,ij,jyx->yx", [X, Y], np.linalg.inv(covariance), [X, Y])
    shapes, converged = adapt_shapes(*on(200 * np.exp(-squares / 128), [frame(2 * np.eye(2))], device))
    shape = shapes[0].cpu().numpy()
    assert converged.item() and shape[0, 1] == 0
    np.testing.assert_allclose(np.linalg.eigvals(np.linalg.solve(covariance, shape @ shape.T)), 1, atol=0.1)
    assert np.linalg.det(shape) == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("plane", [0 * X, X + Y, 100 * np.tanh(X), 200 * np.exp(-(X**2) / 2000 - Y**2 / 10)])
def test_flats_edges_and_ridges_have_no_shape(plane, device):
    assert not adapt_shapes(*on(plane, [frame()], device))[1].item()


def test_a_flat_patch_and_no_patches(device):
    flat, nothing = (on(0 * X + 9, frames, device) for frames in ([frame()], []))
    assert not describe(*flat).any() and orientations(*flat).isfinite().all()
    assert describe(*nothing).shape == (0, 128) and orientations(*nothing).shape == (0,)
    assert adapt_shapes(*nothing)[0].shape == (0, 2, 2)
