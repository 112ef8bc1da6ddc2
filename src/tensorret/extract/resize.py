"""Resizing one picture, and the sizes that resizing leads to."""

from torch import Tensor
from torch.nn import functional as F


def resized(pixels: Tensor, height: int, width: int) -> Tensor:
    """[C, H, W] pixels as [C, height, width] float32, without aliasing."""
    return F.interpolate(pixels[None].float(), (height, width), mode="bilinear", antialias=True)[0]


def scaled(pixels: Tensor, factor: float) -> Tensor:
    """[C, H, W] pixels times a factor, as float32 of at least 1×1."""
    return resized(pixels, *scaled_size((pixels.shape[1], pixels.shape[2]), factor))


def scaled_size(size: tuple[int, int], factor: float) -> tuple[int, int]:
    """Both sides times a factor, and at least 1."""
    return max(1, round(size[0] * factor)), max(1, round(size[1] * factor))
