"""Moving pictures of mixed sizes to a device in one transfer."""

from collections.abc import Sequence

import torch
from torch import Tensor


def stack_pixels(pixels: Sequence[Tensor], device: torch.device) -> Tensor:
    """[B, C, H, W] uint8 on the device, each [C, h, w] picture in its top left corner and zeros elsewhere."""
    if len(pixels) == 1 and device.type == "cpu":
        return pixels[0][None]
    shape = [max(picture.shape[axis] for picture in pixels) for axis in range(3)]
    batch = torch.zeros(
        len(pixels), *shape, dtype=torch.uint8, device="cpu", pin_memory=device.type == "cuda"
    )
    for slot, picture in zip(batch, pixels, strict=True):
        slot[:, : picture.shape[1], : picture.shape[2]] = picture
    return batch.to(device, non_blocking=True)


def upload(pixels: Sequence[Tensor], device: torch.device) -> Sequence[Tensor]:
    """The same uint8 pictures on the device. A transfer for each would make the host wait each time."""
    if device.type == "cpu":
        return pixels
    lengths = [picture.numel() for picture in pixels]
    flat = torch.empty(sum(lengths), dtype=torch.uint8, device="cpu", pin_memory=True)
    for slot, picture in zip(flat.split(lengths), pixels, strict=True):
        slot.view(picture.shape).copy_(picture)
    parts = flat.to(device, non_blocking=True).split(lengths)
    return [part.view(picture.shape) for part, picture in zip(parts, pixels, strict=True)]
