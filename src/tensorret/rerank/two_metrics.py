"""What the carvings re-rankers share: mining pairs without labels, learning w and v, and Eq. 5."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tensorret.core.devices import in_batches, memory_budget
from tensorret.core.errors import TensorretError
from tensorret.core.features import Tensors
from tensorret.core.stages import PairScorer, Searchable, Source
from tensorret.learn.metrics import Descent, OptimiserName, learn_dissimilarity, learn_similarity

LEAST_DISTANCE = 1e-6  # Eq. 5 divides by zero for identical images
QUERY_BATCH = 256


@dataclass(frozen=True, kw_only=True)
class TwoMetrics(PairScorer):
    """A pair scorer that weighs squared differences by two learned metrics.

    Margins and costs are relative to the data, so that one setting suits any descriptor and any
    number of images.

    Attributes:
        alpha: Eq. 3's margin, as a multiple of the mean unweighted distance of the different-class pairs.
        beta: Eq. 4's margin, as a multiple of that of the same-class pairs.
        c1: Eq. 3's cost, in units of one over the pairs' summed mean difference.
        c2: Eq. 4's cost, likewise.
        optimiser: From `torch.optim`. Its weights are clamped at zero after every step.
        steps: 0 learns nothing, and leaves both metrics at one.
        samples: At most this many images provide pairs.
    """

    depth: int | None = 100
    alpha: float = 1.0
    beta: float = 0.5
    c1: float = 2.0
    c2: float = 1.0
    optimiser: OptimiserName = Descent.optimiser
    learning_rate: float = Descent.learning_rate
    steps: int = Descent.steps
    samples: int = 1000

    def __post_init__(self) -> None:
        if min(self.alpha, self.beta, self.c1, self.c2, self.samples) <= 0:
            raise TensorretError("alpha, beta, c1, c2 and samples must all be above 0.")
        self._descent()  # a mistaken rate is refused before any image is read

    def learn_metrics(self, different: Tensor, nearest: Tensor, previous: Tensors | None) -> Tensors:
        """Learn w from [P, D] differences of farthest pairs, then v from the nearest pairs that w likes best.

        Returns:
            `w` and `v`, and their loss curves `w_losses` and `v_losses`.
        """
        descent = self._descent()
        state: Tensors = {}
        for name, learn, pairs, margin, cost in [
            ("w", learn_dissimilarity, different, self.alpha, self.c1),
            ("v", learn_similarity, nearest, self.beta, self.c2),
        ]:
            if name == "v":
                pairs = pairs[(pairs @ state["w"]).argsort(stable=True)[: (len(pairs) + 1) // 2]]
            weights, losses = pairs.new_ones(pairs.shape[1]), pairs.new_zeros(0)
            if (distance := float(pairs.sum(dim=1).mean())) > LEAST_DISTANCE:  # else nothing to learn from
                start = (previous or {}).get(name, weights)
                start = start if start.shape == weights.shape and self.steps else weights
                metric = learn(pairs, margin * distance, cost / float(pairs.mean(1).sum()), descent, start)
                weights, losses = metric.weights, metric.losses
            state |= {name: weights, f"{name}_losses": losses}
        return state

    def sampled(self, source: Source) -> Tensor:
        """The images to learn from, picked by content so that no renaming changes them."""
        digests = source.read(["digest"])["digest"].values.view(torch.int64)[:, 0]
        return digests.argsort(stable=True)[: self.samples]

    def _descent(self) -> Descent:
        return Descent(optimiser=self.optimiser, learning_rate=self.learning_rate, steps=self.steps)


def log_similarity(differences: Tensor, state: Tensors) -> Tensor:
    """The logarithm of Eq. 5, 1 / ((v·d)(w·d)), for [P, D] squared differences."""
    distances = differences @ torch.stack([state["v"], state["w"]], dim=1)
    return -distances.clamp(min=LEAST_DISTANCE).log().sum(dim=1)


def extremes(collection: Searchable, ids: Tensor) -> tuple[Tensor, Tensor]:
    """The nearest other image and the farthest image of each, by the first stage. A lone image is both."""

    def search(part: slice) -> Tensor:
        scores = collection.first_scores(collection.as_queries(ids[part]))
        nearest = scores.scatter(1, ids[part, None], -torch.inf).argmax(dim=1)
        return torch.stack([nearest, scores.scatter(1, ids[part, None], torch.inf).argmin(dim=1)])

    size = min(QUERY_BATCH, memory_budget(collection.device) // (16 * len(collection)))
    nearest, farthest = torch.cat(list(in_batches(search, len(ids), size)), dim=1)
    return nearest, farthest
