"""Finding byte-identical files, which need no features."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tensorret.core.features import Features, Tensors
from tensorret.core.stages import Retriever


@dataclass(frozen=True, kw_only=True)
class Identical(Retriever):
    """Scores one where the content hashes are equal, and zero elsewhere."""

    @property
    def reads(self) -> tuple[str, ...]:
        return ("digest",)

    def invert(self, model: Tensors, encoded: Features) -> Tensors:
        return {"hashes": encoded["digest"].values.view(torch.int64)[:, 0].clone()}

    def score(self, model: Tensors, shard: Tensors, encoded: Features) -> Tensor:
        return (encoded["digest"].values.view(torch.int64)[:, :1] == shard["hashes"]).float()
