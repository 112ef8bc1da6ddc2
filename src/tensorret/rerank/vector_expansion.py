"""Query and database expansion for one vector an image."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from tensorret.core.devices import in_batches, memory_budget
from tensorret.core.errors import TensorretError
from tensorret.core.features import Features, Tensors
from tensorret.core.ranking import Ranking
from tensorret.core.stages import Refiner, Searchable

SAME = 0.999  # a cosine above this is the picture itself, which says nothing new
BATCH = 256


@dataclass(frozen=True, kw_only=True)
class VectorExpansion(Refiner):
    """Moves the query and every image towards their nearest neighbours, then compares them again.

    A neighbour's weight is its cosine over the nearest one's, to a power. Being relative, it falls
    off where a class ends, however tight or small the class is.

    Attributes:
        field: The unit vectors whose cosine is the first stage's score.
        database: Expand the images too, and keep their expanded vectors as this stage's state.
        first_share: How much of the score remains the first stage's, which keeps a near copy on top.
    """

    field: str = "backbone"
    neighbours: int = 10
    power: float = 4.0
    database: bool = True
    first_share: float = 0.2

    def __post_init__(self) -> None:
        if self.neighbours < 1 or self.power <= 0 or not 0 <= self.first_share <= 1:
            raise TensorretError("neighbours and power must be above 0, and first_share from 0 to 1.")

    @property
    def reads(self) -> tuple[str, ...]:
        return (self.field,)

    def learn(self, collection: Searchable, previous: Tensors | None) -> Tensors:
        if not len(collection):
            return {}
        ids = torch.arange(len(collection), device=collection.device)

        def expand(part: slice) -> Tensor:
            images = collection.as_queries(ids[part]) | collection.read(self.reads, ids[part])
            if not self.database:
                return images[self.field].values
            return self._expanded(images, collection.first_scores(images), collection)

        size = min(BATCH, memory_budget(collection.device) // (16 * len(ids)))
        return {"vectors": torch.cat(list(in_batches(expand, len(ids), size)))}

    def refine(
        self, ranking: Ranking, queries: Features, collection: Searchable, state: Tensors, top: int | None
    ) -> Ranking:
        first = collection.first_scores(queries)
        expanded = self._expanded(queries, first, collection) @ state["vectors"].T
        return Ranking.from_scores(expanded.lerp(first, self.first_share), top)

    def _expanded(self, images: Features, scores: Tensor, collection: Searchable) -> Tensor:
        cosines, ids = scores.masked_fill(scores > SAME, 0).topk(min(self.neighbours, len(collection)))
        weights = (cosines.clamp(min=0) / cosines[:, :1].clamp(min=1e-6)) ** self.power
        near = collection.read(self.reads, ids.flatten())[self.field].values.unflatten(0, ids.shape)
        return F.normalize(images[self.field].values + (weights[..., None] * near).sum(dim=1))
