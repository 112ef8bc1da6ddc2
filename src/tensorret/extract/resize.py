"""Bringing pictures of any shape to one size."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from tensorret.core.features import Picture
from tensorret.extract.upload import upload


def resized(pixels: Tensor, height: int, width: int) -> Tensor:
    """[C, H, W] pixels as [C, height, width] float32, without aliasing."""
    return F.interpolate(pixels[None].float(), (height, width), mode="bilinear", antialias=True)[0]


def scaled(pixels: Tensor, factor: float) -> Tensor:
    """[C, H, W] pixels times a factor, as float32 of at least 1×1."""
    return resized(pixels, *(max(1, round(side * factor)) for side in pixels.shape[1:]))


def squares(pictures: Sequence[Picture], side: int, device: torch.device) -> Tensor:
    """[B, C, side, side] float32: every picture stretched to a square."""
    uploaded = upload([picture.pixels for picture in pictures], device)
    return torch.stack([resized(pixels, side, side) for pixels in uploaded])
