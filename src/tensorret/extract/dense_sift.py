"""Upright SIFT on a regular grid."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from tensorret.core.errors import TensorretError
from tensorret.core.features import Features, Picture
from tensorret.core.ragged import Ragged
from tensorret.core.stages import Extractor
from tensorret.extract.stacks import Stack, map_stacks, padded_area
from tensorret.ops.padding import edge_padded, inside

ANGLES = 8
BINS = 4
CLIP = 0.2
BYTES_PER_PIXEL, BYTES_PER_PLACE = 128, 2048  # of working memory


@dataclass(frozen=True, kw_only=True)
class DenseSift(Extractor):
    """Writes `dense_sift`: [T, 128] uint8. Places with no gradient at all are left out.

    Attributes:
        step: Pixels between descriptors.
        bin_size: Pixels across each of a descriptor's 4×4 bins.
    """

    max_side: int = 320
    step: int = 3
    bin_size: int = 6

    def __post_init__(self) -> None:
        if min(self.step, self.bin_size) < 1:
            raise TensorretError("Dense SIFT's step and bin_size are in pixels and must be at least 1.")

    @property
    def writes(self) -> tuple[str, ...]:
        return ("dense_sift",)

    def extract(self, pictures: Sequence[Picture], device: torch.device) -> Features:
        size = padded_area(pictures) * (BYTES_PER_PIXEL + BYTES_PER_PLACE // self.step**2)
        return Features({"dense_sift": Ragged.cat(map_stacks(self._describe, pictures, device, size))})

    def _describe(self, stack: Stack) -> Ragged:
        sizes = stack.size_table() if len(stack) > 1 else None
        grid = dense_sift(stack.pixels[:, 0], self.step, self.bin_size, sizes).flatten(1, 2)
        kept = grid.amax(dim=2) > 0
        return Ragged.from_counts(grid[kept], kept.sum(dim=1))


def dense_sift(
    images: Tensor,
    step: int = DenseSift.step,
    bin_size: int = DenseSift.bin_size,
    sizes: Tensor | None = None,
) -> Tensor:
    """Describe every `step`-th place whose four bins have their centres inside the image.

    Args:
        images: [B, H, W] grey.
        sizes: [B, 2] widths and heights, where the images are padded. Places beyond an image's own are zero.

    Returns:
        [B, rows, columns, 128] uint8: 512 times the unit vector, at index 8·(4·row + column) + angle.
        The first bin of descriptor (i, j) is centred on pixel (i × step, j × step).
    """
    reach = (BINS - 1) * bin_size
    rows, columns = (max(0, (side - 1 - reach) // step + 1) for side in images.shape[1:])
    if not rows * columns:
        return torch.zeros(len(images), rows, columns, 128, dtype=torch.uint8, device=images.device)
    # Neighbouring descriptors share bins, so each bin is pooled once, on the finest grid that any needs.
    pitch = math.gcd(step, bin_size)
    bins = _pooled(_votes(images.float(), sizes), bin_size, pitch)
    apart = bin_size // pitch
    span = (BINS - 1) * apart + 1
    windows = bins.unfold(1, span, step // pitch).unfold(2, span, step // pitch)[..., ::apart, ::apart]
    descriptors = windows.permute(0, 1, 2, 4, 5, 3).reshape(len(images), rows, columns, 128)
    descriptors = torch.minimum(descriptors, CLIP * descriptors.norm(dim=3, keepdim=True))
    descriptors *= 512 / descriptors.norm(dim=3, keepdim=True).clamp_(min=1e-6)
    if sizes is not None:
        descriptors *= inside((sizes - 1 - reach) // step + 1, rows, columns)[..., None]
    return descriptors.round_().clamp_(max=255).short().to(torch.uint8)  # float to byte is not vectorised


def _votes(images: Tensor, sizes: Tensor | None) -> Tensor:
    """[B, H, W, 8] gradient magnitudes, each shared between the two nearest angles."""
    padded = F.pad(images, (1, 1, 1, 1), mode="replicate") if sizes is None else edge_padded(images, sizes, 1)
    dx, dy = padded[:, 1:-1, 2:] - padded[:, 1:-1, :-2], padded[:, 2:, 1:-1] - padded[:, :-2, 1:-1]
    magnitudes = torch.addcmul(dx * dx, dy, dy).sqrt_()[..., None]
    if sizes is not None:
        magnitudes *= inside(sizes, *images.shape[1:])[..., None]
    angles = torch.atan2(dy, dx).mul_(ANGLES / (2 * math.pi)).add_(ANGLES)[..., None]
    lower, upper_share = angles.long(), angles.frac() * magnitudes
    votes = images.new_zeros(*images.shape, ANGLES)
    votes.scatter_(3, lower & (ANGLES - 1), magnitudes - upper_share)
    return votes.scatter_(3, (lower + 1) & (ANGLES - 1), upper_share)


def _pooled(votes: Tensor, bin_size: int, pitch: int) -> Tensor:
    """Sum [B, H, W, 8] votes under a tent two bins wide, at every `pitch`-th pixel."""
    tent = 1 - torch.arange(1 - bin_size, bin_size, device=votes.device).abs() / bin_size
    tent = tent.repeat(ANGLES, 1, 1, 1)
    votes = F.conv2d(votes.permute(0, 3, 1, 2), tent.mT, None, (pitch, 1), (bin_size - 1, 0), groups=ANGLES)
    return F.conv2d(votes, tent, None, (1, pitch), (0, bin_size - 1), groups=ANGLES).permute(0, 2, 3, 1)
