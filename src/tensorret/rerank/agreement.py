"""How far two aligned pictures agree, as a few figures from which a copy can be told."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tensorret.core.features import Tensors
from tensorret.rerank.alignment import Overlay, details, smooth

SIDE = 128  # of the overlay
CELLS = 32  # windows along each side
ONE_SIDED = 0.4  # weight of a window that is flat in one picture only, as under a banner or a burnt-out sky


@dataclass(frozen=True)
class _Windows:
    """[P, CELLS, CELLS] correlation of detail, and how much each window counts, from 0 to 1."""

    correlation: Tensor
    both_textured: Tensor
    weight: Tensor

    @property
    def agreeing(self) -> Tensor:
        return ((self.correlation - 0.5) / 0.4).clamp(0, 1)


def measure(pair: Overlay) -> Tensors:
    """[P] figures by name.

    `centre` is the share of texture that agrees, counting most in the middle of the picture, and `amount`
    the logarithm of the area that agrees. `framed` is the largest solid patch that disagrees, times the
    share of plain background, which marks another photo in the same screenshot or page. `exact` and
    `typical` say how close to one the best and the median correlations come: an edit leaves a window
    intact or ruins it, whereas a second photo changes all a little. `tone` is the logarithm of what no
    tone curve explains, such as other light or clouds. `overlap` is the share of the covered picture that
    the other shows.
    """
    fine, coarse = _windows(pair, 1.2, 2.5), _windows(pair, 4.0, 4.0)
    axis = torch.linspace(-1, 1, CELLS, device=pair.valid.device).square()
    central = fine.weight * torch.exp(-2 * (axis[:, None] + axis))
    hole = smooth(coarse.weight * (1 - coarse.correlation / 0.6).clamp(0, 1), 4.0).amax((1, 2))
    levels = _quantiles(coarse.correlation, coarse.both_textured.square(), (0.5, 0.85))
    typical, exact = -(1.002 - levels.T).log()
    return {
        "centre": (central * fine.agreeing).sum((1, 2)) / (central.sum((1, 2)) + 1e-3),
        "amount": ((fine.both_textured * fine.agreeing).mean((1, 2)) + 1e-3).log(),
        "framed": hole * _plain_share(pair),
        "exact": exact,
        "typical": typical,
        "tone": (_tone_error(pair) + 0.005).log(),
        "overlap": pair.valid.mean((1, 2)),
    }


def _windows(pair: Overlay, band: float, window: float) -> _Windows:
    detail, floor = details(pair, band)
    energy = smooth(detail.square(), window, CELLS)
    correlation = smooth(detail[0] * detail[1], window, CELLS) * (energy.prod(0) + 1e-6).rsqrt()
    texture = energy / (energy + 4 * floor) * smooth(pair.valid, 2.0, CELLS)
    least = texture.amin(0)
    return _Windows(correlation, least, least.lerp(texture.amax(0), ONE_SIDED))


def _quantiles(values: Tensor, weights: Tensor, shares: tuple[float, ...]) -> Tensor:
    values, order = values.flatten(1).sort(1)
    below = weights.flatten(1).gather(1, order).cumsum(1)
    return values.gather(1, torch.searchsorted(below, below[:, -1:] * below.new_tensor(shares)))


def _plain_share(pair: Overlay) -> Tensor:
    """[P] the share of pixels at one grey level, in whichever picture has less of that."""
    levels = (pair.pixels[..., ::2, ::2].flatten(2) / 4).long().clamp(0, 63)
    valid = pair.valid[:, ::2, ::2].flatten(1)
    counts = valid.new_zeros(2, len(valid), 64).scatter_add_(2, levels, valid.expand(2, -1, -1))
    return counts.amax(2).amin(0) / valid.sum(1).clamp(min=1)


def _tone_error(pair: Overlay) -> Tensor:
    """[P] the median error, over the contrast, of the best tone curve from either picture to the other."""
    pixels = smooth(pair.pixels, 1.0, 2 * CELLS).flatten(2)
    valid = (smooth(pair.valid, 1.5, 2 * CELLS) > 0.98).flatten(1).float()
    area = valid.sum(1, keepdim=True).clamp(min=1)
    pixels = pixels - (pixels * valid).sum(2, keepdim=True) / area
    pixels = pixels / ((pixels.square() * valid).sum(2, keepdim=True) / area + 1).sqrt()
    levels, other = ((pixels + 3) * (128 / 6)).long().clamp(0, 127), pixels.flip(0)
    weights = valid.expand(2, -1, -1)
    for _ in range(3):  # reweighted, so that a sticker or a caption does not bend the curve
        sums, counts = (
            v.new_zeros(2, len(valid), 128).scatter_add_(2, levels, v) for v in (other * weights, weights)
        )
        errors = (other - (sums / counts.clamp(min=1e-6)).gather(2, levels)).abs()
        weights = valid / (errors + 0.02).square()
    return errors.where(valid > 0, torch.nan).nanmedian(2).values.amin(0).nan_to_num(1)
