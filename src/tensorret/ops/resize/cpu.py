"""On a CPU a call costs little, so torch's own vectorised resize takes each picture in turn."""

from torch import Tensor
from torch.nn import functional as F

from tensorret.ops import resize as torch_form
from tensorret.ops.resize import Sizes


def resize(pixels: Tensor, sizes: Sizes, targets: Sizes, cubic: bool) -> Tensor:
    if any(
        width == 1 for width, _ in targets
    ):  # `interpolate` repeats the first row of a single float column
        return torch_form.resize.__wrapped__(pixels, sizes, targets, cubic)  # type: ignore[attr-defined]
    mode = "bicubic" if cubic else "bilinear"
    parts = [
        F.interpolate(picture[None, :, :height, :width], target[::-1], mode=mode, antialias=True)
        for picture, (width, height), target in zip(pixels, sizes, targets, strict=True)
    ]
    if len(parts) == 1:
        return parts[0]
    width, height = map(max, zip(*targets, strict=True))
    out = pixels.new_zeros(*pixels.shape[:2], height, width)
    for slot, part in zip(out, parts, strict=True):
        slot[:, : part.shape[2], : part.shape[3]] = part[0]
    return out
