"""Nearest neighbours of one unit vector an image."""

from dataclasses import dataclass

from torch import Tensor

from tensorret.core.features import Features, Tensors
from tensorret.core.stages import Retriever


@dataclass(frozen=True, kw_only=True)
class NearestVectors(Retriever):
    """Ranks by cosine similarity, which for unit vectors is the order of Euclidean distance.

    Attributes:
        field: Holds one [D] vector of unit length for each image.
    """

    field: str

    @property
    def reads(self) -> tuple[str, ...]:
        return (self.field,)

    def invert(self, model: Tensors, encoded: Features) -> Tensors:
        return {"vectors": encoded[self.field].values.float()}

    def score(self, model: Tensors, shard: Tensors, encoded: Features) -> Tensor:
        return encoded[self.field].values.float() @ shard["vectors"].T
