"""Bag of visual words: the cosine of tf-idf histograms, through an inverted file."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tensorret.core.features import Features, Tensors
from tensorret.ops.postings import add_products, inverted_file
from tensorret.retrieve.words import UNIT, WordRetriever


@dataclass(frozen=True, kw_only=True)
class BagOfWords(WordRetriever):
    """Writes each image's distinct `words` and their tf-idf `weights`, in fixed point.

    Attributes:
        tf_power: Counts are raised to this. Below one, a burst of one word, as in a sky, cannot dominate.
    """

    words: int = 100_000
    tf_power: float = 0.5

    @property
    def writes(self) -> tuple[str, ...]:
        return ("words", "weights")

    def encode(self, model: Tensors, features: Features, *, query: bool) -> Features:
        rows = features[self.field]
        words, places = self.entries(rows, self.vocabulary(model).nearest(self.prepared(rows.values)))
        counts = torch.bincount(places[:, 0], minlength=len(words.values))
        weights = (counts**self.tf_power * model["idf"][words.values] * UNIT).ceil().int()
        return Features({"words": words, "weights": words.like(weights)})

    def invert(self, model: Tensors, encoded: Features) -> Tensors:
        words, weights = encoded["words"], encoded["weights"].values
        scales = self.inverse_norms(words, weights.long().square())
        return inverted_file(words, weights, len(model["idf"])) | {"scales": scales}

    def score(self, model: Tensors, shard: Tensors, encoded: Features) -> Tensor:
        words, weights = encoded["words"], encoded["weights"].values.long()
        sums = weights.new_zeros(len(words), len(shard["scales"]))
        add_products(sums, shard, words, weights)
        return sums * shard["scales"] * self.inverse_norms(words, weights.square())[:, None]
