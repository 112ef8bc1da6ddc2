"""On a CPU each thread has one picture, which torch's own vectorised resize can take."""

from torch import Tensor
from torch.nn import functional as F

from tensorret.ops import resize as torch_form
from tensorret.ops.resize import Sizes


def resize(pixels: Tensor, sizes: Sizes, targets: Sizes, cubic: bool) -> Tensor:
    # `interpolate` takes one size a call, and repeats the first row of a single float column.
    if len(pixels) > 1 or targets[0][0] == 1:
        return torch_form.resize.__wrapped__(pixels, sizes, targets, cubic)  # type: ignore[attr-defined]
    (width, height), mode = sizes[0], "bicubic" if cubic else "bilinear"
    return F.interpolate(pixels[:, :, :height, :width], targets[0][::-1], mode=mode, antialias=True)
