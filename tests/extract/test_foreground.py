import numpy as np
import pytest
import torch
from PIL import Image

from tensorret.core.features import Picture
from tensorret.data.images import load_picture
from tensorret.extract.foreground import segment
from tensorret.extract.hog import hog, hog_patches
from tensorret.extract.patches import ForegroundPatches, HogGrid
from tensorret.extract.saliency import activation, nearness, normalisation, saliency


def disc(radius, centre=(70, 90)):
    """A red disc on a faintly noisy green. A dark line parts it into two superpixels."""
    y, x = np.indices((140, 180))
    inside = np.hypot(y - centre[0], x - centre[1]) < radius
    image = np.where(inside, np.array([220, 40, 40])[:, None, None], np.array([40, 110, 60])[:, None, None])
    image[:, inside & (x == centre[1])] = 0
    image += np.random.default_rng(0).integers(0, 8, image.shape)
    return torch.from_numpy(image.astype(np.uint8)), torch.from_numpy(inside)


def overlap(a, b):
    return float((a & b).sum() / (a | b).sum())


def test_both_closed_forms_are_the_equilibria_of_their_walks(device):
    values = torch.rand(1, 30, generator=torch.Generator().manual_seed(0)).to(device)
    near = nearness(5, 6, 0.3, device)
    for ours, edges in [
        (activation(values, near), (values.T - values).abs() * near),
        (normalisation(values, near), values * near),
    ]:
        walk = (edges / edges.sum(dim=1, keepdim=True)).cpu().double().numpy()
        np.testing.assert_allclose(ours[0].cpu(), np.linalg.matrix_power(walk, 500)[0], rtol=1e-3)


def test_saliency_peaks_on_the_odd_spot(device):
    image, inside = disc(12, (40, 130))
    salience = saliency(image.to(device)).cpu()
    assert inside.flatten()[salience.argmax()]
    assert (float(salience.min()), float(salience.max())) == (0, 1)


def test_a_large_object_is_cut_out_and_stopping_early_changes_little(device):
    image, inside = disc(58)
    found = segment(image.to(device))
    assert not found.failed
    assert overlap(found.seed, inside) < 0.6
    assert overlap(found.mask, inside) > 0.9
    assert overlap(found.mask, segment(image, stop_early=False).mask) > 0.99


def test_a_small_cut_falls_back_to_saliency():
    found = segment(disc(20)[0])
    assert found.failed
    assert torch.equal(found.mask, found.saliency >= 0.25)


def test_a_photo_is_segmented_alike_each_time(photos):
    pixels = load_picture(photos["coffee"], max_side=200, colour=True).pixels
    assert torch.equal(segment(pixels).cut, segment(pixels).cut)


def test_masks_cover_the_true_objects(shared_data):
    overlaps = []
    for file in sorted((shared_data / "grabcut/images").iterdir()):
        mask = segment(load_picture(file, max_side=320, colour=True).pixels).mask
        truth = (
            Image.open(shared_data / f"grabcut/masks/{file.stem}.png").convert("L").resize(mask.shape[::-1])
        )
        overlaps.append(overlap(mask, torch.from_numpy(np.array(truth) > 127)))
    assert np.mean(overlaps) > 0.5


def test_patches_lie_on_corners_and_their_boxes_are_in_original_pixels(device):
    pixels = torch.zeros(3, 96, 128, dtype=torch.uint8)
    pixels[:, 32:64, 40:88] = 200
    stage = ForegroundPatches(segment=False, scales=(1.0,))
    features = stage.extract([Picture(pixels, (10, 20, 266, 212))], device).to("cpu")
    boxes = (features["patch_boxes"].values - torch.tensor([10, 20, 10, 20])) / 2
    assert sorted(boxes.tolist()) == [[x - 8, y - 8, x + 8, y + 8] for x in (40, 88) for y in (32, 64)]
    columns, rows = (boxes[:, :2].long() // 8 - 1).T
    torch.testing.assert_close(
        features["patches"].values, hog_patches(hog(pixels[None])[0])[rows, columns].half()
    )


def test_patches_keep_to_the_foreground(photos):
    picture, stage = load_picture(photos["coffee"], max_side=200, colour=True), ForegroundPatches()
    boxes = stage.extract([picture], torch.device("cpu"))["patch_boxes"].values / 3
    mask = stage.foreground(picture.pixels).mask
    assert len(boxes) > 20
    assert not mask.all()
    assert all(mask[y1:y2, x1:x2].any() for x1, y1, x2, y2 in boxes.round().long().tolist())


@pytest.mark.parametrize("shape", [(1, 1), (1, 300), (300, 2), (30, 30)])
def test_tiny_and_thin_pictures(device, shape):
    pixels = torch.randint(256, (3, *shape), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    pictures = [Picture(pixels, (0, 0, *shape[::-1]))]
    assert ForegroundPatches().extract(pictures, device)["patches"].values.shape[1] == 124
    assert HogGrid().extract(pictures, device)["hog_grid"].values.isfinite().all()
