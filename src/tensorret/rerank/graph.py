"""The graph of images that were verified against each other."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from tensorret.core.errors import TensorretError
from tensorret.core.features import Tensors, cat_tensors
from tensorret.core.progress import track
from tensorret.core.ragged import best_of_groups
from tensorret.core.ranking import Ranking, lookup
from tensorret.core.stages import Searchable

BATCH = 128
_EVIDENCE = ("inliers", "transform", "query_region", "image_region")


def verified(ranking: Ranking) -> Tensor:
    """[R] which results an earlier stage has verified."""
    if "is_match" not in ranking.evidence:
        raise TensorretError(
            "Expansion and diffusion follow verified matches. Put a verification stage before them."
        )
    return ranking.evidence["is_match"]


def extend_graph(collection: Searchable, previous: Tensors | None, neighbours: int) -> Tensors:
    """Verify each new image against its nearest `neighbours`, and drop the links of images that have gone.

    Returns:
        `keys` of the images covered, and for each link its [2] `ends`, as keys, and its evidence.
    """
    keys, parts = collection.keys, []
    fresh = torch.arange(len(keys), device=keys.device)
    if previous and "ends" in previous:
        fresh = fresh[lookup(previous["keys"], keys) < 0]
        alive = (lookup(keys, previous["ends"]) >= 0).all(1)
        parts.append({name: previous[name][alive] for name in ("ends", *_EVIDENCE)})
    with track("Linking neighbours", len(fresh)) as advance:
        for ids in fresh.split(BATCH) if len(fresh) else ():
            found = collection.search(collection.as_queries(ids), neighbours + 1, neighbours + 1)
            found = found.keep(verified(found) & (found.ids != ids[found.lists.owners()]))
            ends = keys[torch.stack([ids[found.lists.owners()], found.ids], dim=1)]
            parts.append({"ends": ends} | {name: found.evidence[name] for name in _EVIDENCE})
            advance(len(ids))
    return {"keys": keys} | cat_tensors(parts)


@dataclass(frozen=True)
class Edges:
    """E directed edges, two for each linked pair, in the order of their sources.

    Attributes:
        offsets: [B + 1] first edge of each image.
        transforms: [E, 3, 3] from the source's pixels to the target's.
        boxes: [E, 4] the matched part of the source.
    """

    offsets: Tensor
    targets: Tensor
    inliers: Tensor
    transforms: Tensor
    boxes: Tensor

    @classmethod
    def of(cls, graph: Tensors, keys: Tensor) -> Edges:
        ends = lookup(keys, graph["ends"])
        sources, targets = torch.cat([ends, ends.flip(1)]).unbind(1)
        inliers = graph["inliers"].repeat(2)
        order = best_of_groups(sources << 32 | targets, inliers)
        return cls(
            torch.searchsorted(sources[order], torch.arange(len(keys) + 1, device=keys.device)),
            targets[order],
            inliers[order],
            torch.cat([graph["transform"], torch.linalg.inv_ex(graph["transform"]).inverse])[order],
            torch.cat([graph["query_region"], graph["image_region"]])[order],
        )
