"""Planes [B, H, W] that hold images of mixed sizes, each in its top left corner.

`sizes` is [B, 2], the width and height of each image.
"""

import torch
from torch import Tensor


def inside(sizes: Tensor, height: int, width: int) -> Tensor:
    """[B, height, width] whether each place belongs to its image."""
    rows, columns = (torch.arange(side, device=sizes.device) for side in (height, width))
    return (rows[:, None] < sizes[:, 1, None, None]) & (columns < sizes[:, 0, None, None])


def edge_padded(planes: Tensor, sizes: Tensor, margin: int) -> Tensor:
    """[B, H + 2·margin, W + 2·margin], where each image's edge fills its margin and its padding."""
    count, height, width = planes.shape
    rows, columns = (
        torch.arange(-margin, side + margin, device=planes.device).clamp(min=0).minimum(limit[:, None] - 1)
        for side, limit in ((height, sizes[:, 1]), (width, sizes[:, 0]))
    )
    planes = planes.gather(1, rows[:, :, None].expand(count, -1, width))
    return planes.gather(2, columns[:, None, :].expand(count, rows.shape[1], -1))
