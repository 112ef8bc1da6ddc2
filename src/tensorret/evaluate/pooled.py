"""Measures over the pairs of all queries together, which ask whether scores compare across queries."""

import math

import torch
from torch import Tensor


def pooled_curve(scores: Tensor, correct: Tensor, positives: int) -> tuple[Tensor, Tensor]:
    """Recall and precision at each distinct threshold on [P] scores, from the highest down.

    Args:
        correct: [P] bool.
        positives: How many true pairs there are, whether or not they were retrieved.
    """
    scores, order = scores.nan_to_num(-torch.inf).sort(descending=True)
    ends = scores.unique_consecutive(return_counts=True)[1].cumsum(0)  # no threshold can split a tie
    found = correct[order].cumsum(0)[ends - 1].double()
    return found / positives, found / ends


def micro_average_precision(scores: Tensor, correct: Tensor, positives: int) -> float:
    """The area under `pooled_curve`."""
    if not positives:
        return math.nan
    recall, precision = pooled_curve(scores, correct, positives)
    return float((recall.diff(prepend=recall.new_zeros(1)) * precision).sum())


def verdict_quality(verdicts: Tensor, correct: Tensor, positives: int) -> tuple[float, float]:
    """Precision and recall of the pairs whose [P] verdict is true; NaN where there are none to count."""
    right, claimed = int((verdicts & correct).sum()), int(verdicts.sum())
    return right / claimed if claimed else math.nan, right / positives if positives else math.nan
