"""RootSIFT, kept as bytes so that every distance is an exact integer."""

import torch
from torch import Tensor

from tensorret.ops.backend import fused
from tensorret.ops.patches import BYTE_SCALE


@fused
def root_sift(descriptors: Tensor) -> Tensor:
    """[T, 128] uint8 SIFT to [T, 128] uint8: the square root of the L1-normalised row, times 512."""
    values = descriptors.float()
    values *= values.new_full((), BYTE_SCALE**2) / values.sum(1, keepdim=True).clamp(min=1)
    return values.sqrt_().add_(0.5).clamp_(max=255).to(torch.uint8)
