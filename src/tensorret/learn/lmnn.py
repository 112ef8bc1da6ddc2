"""Large-margin nearest neighbours (Weinberger and Saul): the supervised comparison for the two metrics."""

import torch
from torch import Tensor

NEIGHBOURS = 3
MARGIN = 1.0


def learn_lmnn(vectors: Tensor, labels: Tensor, steps: int = 100) -> tuple[Tensor, Tensor]:
    """Learn a linear map that draws each of [B, D] vectors to its three nearest of the same [B] label.

    Returns:
        The [D, D] map, to be applied as `vectors @ map`, and the loss at each evaluation.
    """
    distances = _squared_distances(vectors)
    same = labels[:, None] == labels
    candidates = distances.masked_fill(~same, torch.inf).fill_diagonal_(torch.inf)
    gaps, targets = candidates.topk(min(NEIGHBOURS, len(vectors)), largest=False)
    real = gaps.isfinite()  # a small class has fewer neighbours
    # Start where a neighbour is about one margin away, whatever the units of the vectors.
    unit = gaps[real].mean().nan_to_num(1).clamp(min=1e-12).rsqrt()
    mapping = torch.eye(vectors.shape[1], dtype=vectors.dtype, device=vectors.device).requires_grad_()
    optimiser = torch.optim.LBFGS([mapping], max_iter=steps, history_size=10, line_search_fn="strong_wolfe")
    losses = []

    def evaluate() -> Tensor:
        optimiser.zero_grad()
        loss = lmnn_loss(vectors * unit @ mapping, same, targets, real) / len(vectors)
        loss.backward()
        losses.append(loss.detach())
        return loss

    optimiser.step(evaluate)
    return mapping.detach() * unit, torch.stack(losses)


def lmnn_loss(mapped: Tensor, same: Tensor, targets: Tensor, real: Tensor) -> Tensor:
    """The pull towards [B, K] targets where `real`, plus the hinge on every image not of the `same` class."""
    distances = _squared_distances(mapped)
    pulls = distances.gather(1, targets)
    hinges = (MARGIN + pulls[:, :, None] - distances.masked_fill(same, torch.inf)[:, None]).relu()
    return ((pulls + hinges.sum(dim=2)) * real).sum()


def _squared_distances(vectors: Tensor) -> Tensor:
    squares = vectors.square().sum(dim=1)
    return squares[:, None] + squares - 2 * vectors @ vectors.T
