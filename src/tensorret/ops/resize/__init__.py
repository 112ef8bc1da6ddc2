"""Resizing, without aliasing, a batch of pictures that each have their own size and target."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from tensorret.core.transfers import moved
from tensorret.ops.backend import fused

Sizes = Sequence[tuple[int, int]]
"""The width and height of each picture of a batch."""


@fused
def resize(pixels: Tensor, sizes: Sizes, targets: Sizes, cubic: bool) -> Tensor:
    """Resize as Pillow's bilinear or bicubic filter does.

    Args:
        pixels: [B, C, H, W] float32 or uint8, each picture in its top left corner.

    Returns:
        The same type, as large as the largest target, with zeros beyond each one's own.
    """
    # Sums of gathered pixels, since `interpolate` takes one size a call and a matrix product may use TF32.
    for side, axis in enumerate((3, 2)):
        lengths = [(size[side], target[side]) for size, target in zip(sizes, targets, strict=True)]
        places, weights = _taps(lengths, cubic, pixels.device)
        shape = list(pixels.shape)
        shape[axis] = places.shape[2]
        spread = (len(pixels), 1, *((1, -1) if axis == 3 else (-1, 1)))
        total = torch.zeros(shape, device=pixels.device)
        for place, weight in zip(places, weights, strict=True):
            total.addcmul_(pixels.gather(axis, place.view(spread).expand(shape)), weight.view(spread))
        pixels = total if pixels.is_floating_point() else total.add_(0.5).clamp_(0, 255).to(torch.uint8)
    return pixels


def _taps(lengths: Sequence[tuple[int, int]], cubic: bool, device: torch.device) -> tuple[Tensor, Tensor]:
    """From each picture's old and new length: [K, B, N] old places for each new one, and their weights."""
    radius = 2 if cubic else 1
    count = math.ceil(2 * radius * max(1, *(old / new for old, new in lengths))) + 1
    old, new = moved(torch.tensor(lengths, dtype=torch.float64), device).T[:, :, None]
    middles = torch.arange(max(length for _, length in lengths), dtype=torch.float64, device=device) + 0.5
    centres, width = middles * (old / new), (old / new).clamp(min=1)
    places = (centres - radius * width + 0.5).floor() + torch.arange(count, device=device)[:, None, None]
    x = ((places + 0.5 - centres) / width).abs().clamp(max=radius)
    weights = torch.where(x < 1, (1.5 * x - 2.5) * x**2 + 1, (1 - x) * (x - 2) ** 2 / 2) if cubic else 1 - x
    weights = weights * ((places >= 0) & (places < old) & (middles < new))
    weights = weights / weights.sum(0).clamp(min=1e-9)
    return places.clamp(min=0).minimum(old - 1).long(), weights.float()
