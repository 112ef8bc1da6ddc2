"""A tiny method with a vocabulary and a verdict, on pictures made of flat tiles, for testing the index.

A picture's features are its tiles' colours, so what a search must return can be worked out with sets.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from tensorret.core.features import Features
from tensorret.core.ragged import Ragged
from tensorret.core.stages import Extractor, Method, PairScorer, PairScores, Retriever

TILES = 12  # in a photo
extracted: list[int] = []  # the size of each batch, for tests that count work


@dataclass(frozen=True, kw_only=True)
class Tiles(Extractor):
    """Each pixel of the first row is a tile. `raw` is for the vocabulary and `code` for verifying."""

    shift: int = 0

    @property
    def colour(self):
        return True

    @property
    def writes(self):
        return ("raw", "code")

    def extract(self, pictures, device):
        extracted.append(len(pictures))
        rows = [picture.pixels[:, 0].long().to(device) for picture in pictures]
        tiles = Ragged.from_list([row[0] << 16 | row[1] << 8 | row[2] for row in rows])
        tiles = tiles.keep(tiles.values > 0)
        return Features({"raw": tiles.like(tiles.values + self.shift), "code": tiles})


@dataclass(frozen=True, kw_only=True)
class Words(Retriever):
    """Counts shared tiles, after scrambling them by a model: mixing two models gives wrong counts."""

    freeze: int = 20 * TILES

    @property
    def reads(self):
        return ("raw",)

    @property
    def writes(self):
        return ("word",)

    @property
    def freeze_rows(self):
        return self.freeze

    def fit(self, source):
        return {"salt": source.read(["raw"])["raw"].values.sum()[None]}

    def encode(self, model, features, *, query):
        return Features({"word": features["raw"].like(features["raw"].values ^ model["salt"])})

    def invert(self, model, encoded):
        return {"words": encoded["word"].padded(-1)[0]}

    def score(self, model, shard, encoded):
        words = encoded["word"].padded(-2)[0]
        return (words[:, None, :, None] == shard["words"][None, :, None, :]).any(3).sum(2).float()


@dataclass(frozen=True, kw_only=True)
class Overlap(PairScorer):
    """Two pictures match if they share enough tiles. Its state is the keys, which must never be stale."""

    enough: int = 4

    @property
    def reads(self):
        return ("code",)

    def learn(self, collection, previous):
        return {"keys": collection.keys}

    def load(self, ids, collection, state):
        assert torch.equal(state["keys"], collection.keys)
        return super().load(ids, collection, state)

    def score(self, queries, images, pairs, state):
        same = self._same(queries, images, pairs)
        shared = same.any(2).sum(1)
        regions = {"query_region": _span(same.any(2)), "image_region": _span(same.any(1))}
        return PairScores(shared.float(), {"is_match": shared >= self.enough, "inliers": shared, **regions})

    def correspondences(self, queries, images, pairs):
        pair, a, b = self._same(queries, images, pairs).nonzero().T
        return Ragged.from_owners(torch.stack([a, 0 * a, b, 0 * b], dim=1).float(), pair, len(pairs))

    def _same(self, queries, images, pairs):
        a, b = queries["code"].padded(-1)[0][pairs[:, 0]], images["code"].padded(-2)[0][pairs[:, 1]]
        return a[:, :, None] == b[:, None, :]


def _span(mask):
    mask = torch.nn.functional.pad(mask, (0, 1))
    places = torch.arange(mask.shape[1], device=mask.device)
    first, last = torch.where(mask, places, len(places)).amin(1), torch.where(mask, places, -1).amax(1)
    return torch.stack([first, 0 * first, last + 1, 0 * first + 1], dim=1).float()


def method(**changes) -> Method:
    stages = {"tiles": Tiles(), "words": Words(), "verify": Overlap(depth=20)} | changes
    return Method("toy", {name: stage for name, stage in stages.items() if stage is not None})


def tiles(number: int) -> list[int]:
    """The tiles of one photo. No two photos share any."""
    return list(range(1 + number * TILES, 1 + (number + 1) * TILES))


def picture(values: Iterable[int]) -> Image.Image:
    row = np.array([[value >> 16, value >> 8 & 255, value & 255] for value in values], dtype=np.uint8)
    return Image.fromarray(np.stack([row] * 5))


def photo(number: int) -> Image.Image:
    return picture(tiles(number))


def folder(path: Path, numbers: Iterable[int]) -> Path:
    path.mkdir(parents=True, exist_ok=True)
    for number in numbers:
        photo(number).save(path / f"{number:03}.png")
    return path
