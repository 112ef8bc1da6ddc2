"""From two thumbnails and a transform to the chance that one picture is a copy of the other."""

import functools
import json
from pathlib import Path

import torch
from torch import Tensor

from tensorret.core.devices import in_batches, memory_budget
from tensorret.core.features import Tensors, cat_tensors
from tensorret.rerank.agreement import SIDE, Windows, measure
from tensorret.rerank.alignment import halved, overlay
from tensorret.rerank.geometry import determinants

CALIBRATION = Path(__file__).with_suffix(".json")  # written by scripts/calibrate_copy.py
STEPS = 2  # of refining the alignment
GLANCE_SIDE = 32
GLANCE_AGREEMENT = 0.15  # below this at a glance, a pair is not looked at closely
LEAST_AMOUNT = -6.0  # a quarter of a percent of the area must agree, which blank pages do not
PAIR_BYTES = 8 << 20


def chances(first: Tensor, second: Tensor, transforms: Tensor) -> Tensor:
    """[P] from 0 to 1, for [P, S, S] thumbnails and [P, 3, 3] maps between their squares from -1 to 1."""
    rows, found = figures(first, second, transforms)
    result = transforms.new_zeros(len(transforms))
    if len(rows):
        model = _calibration(rows.device)
        logits = judge(torch.stack([found[name] for name in model["figures"]], dim=1), model)
        result[rows] = (logits.sigmoid() * (found["amount"] > LEAST_AMOUNT)).nan_to_num(0)
    return result


def figures(first: Tensor, second: Tensor, transforms: Tensor) -> tuple[Tensor, Tensors]:
    """The pairs that are worth a close look, and what that finds."""
    size = memory_budget(transforms.device) // PAIR_BYTES

    def glance(part: slice) -> Tensor:
        small = (halved(halved(side[part].float())) for side in (first, second))
        pair = overlay(next(small), next(small), transforms[part], GLANCE_SIDE, 0)
        return Windows.of(pair, 2.0, 2.0).central_agreement()

    def inspect(part: slice) -> Tensors:
        return measure(overlay(first[rows[part]], second[rows[part]], transforms[rows[part]], SIDE, STEPS))

    with torch.autocast(transforms.device.type, enabled=False):
        agreement = torch.cat(list(in_batches(glance, len(transforms), 4 * size)))
        rows = (agreement > GLANCE_AGREEMENT).nonzero()[:, 0]
        parts = list(in_batches(inspect, len(rows), size))
    if not parts:
        return rows, {}
    scale = determinants(transforms[rows, :2, :2].flatten(1)).abs().sqrt().clamp(min=1)
    tilt = (transforms[rows, 2, :2].norm(dim=1) / scale + 0.002).log()  # most edits add no perspective
    return rows, cat_tensors(parts) | {"tilt": tilt}


def judge(values: Tensor, model: Tensors) -> Tensor:
    """[P] log odds from [P, F] figures, by a network with one hidden layer."""
    inputs = ((values - model["mean"]) / model["spread"]).clamp(-4, 4)
    hidden = ((inputs[:, :, None] * model["hidden"]).sum(1) + model["hidden_bias"]).tanh()
    return (hidden * model["output"]).sum(1) + (inputs * model["direct"]).sum(1) + model["bias"]


@functools.cache
def _calibration(device: torch.device) -> dict:
    stored = json.loads(CALIBRATION.read_text(encoding="utf-8"))
    return {name: v if name == "figures" else torch.tensor(v, device=device) for name, v in stored.items()}
