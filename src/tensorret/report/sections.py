"""The pictured parts of the page, as plain data: queries beside their results, and groups of images."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor

from tensorret.core.features import Box, Picture
from tensorret.core.ragged import Ragged
from tensorret.core.ranking import Ranking
from tensorret.report.drawing import Correspondence

Loader = Callable[[str, int], Picture | None]
"""Decodes the named image, reduced to a long side. It returns None or raises ImageError if it cannot."""

MAX_PICTURED = 30
"""Rows of a section that get pictures. Decoding them is most of the time that a page takes to write."""

RESULTS_PICTURED = 5


@dataclass(frozen=True)
class Result:
    """One result, with the evidence that `Ranking` describes; None where there is none.

    Attributes:
        relevant: What the ground truth says, in an experiment.
        points: Matched points to draw.
    """

    name: str
    rank: int
    score: float
    first_rank: int | None = None
    is_match: bool | None = None
    inliers: int | None = None
    rotation: float | None = None
    mirrored: bool | None = None
    query_region: Box | None = None
    image_region: Box | None = None
    relevant: bool | None = None
    points: Sequence[Correspondence] = ()


@dataclass(frozen=True)
class QueryRow:
    """A query and its best results. `box` is the part of it that was searched for."""

    name: str
    results: Sequence[Result]
    box: Box | None = None
    note: str = ""


@dataclass(frozen=True)
class Queries:
    """A section of queries beside their results.

    Attributes:
        total: How many queries there were, where `rows` holds only some.
        height: Of the drawn matches, in pixels.
        thumbnails: If false, a row that has drawn matches shows only those.
    """

    title: str
    rows: Sequence[QueryRow]
    load_query: Loader
    load_image: Loader
    total: int | None = None
    height: int = 240
    thumbnails: bool = True


@dataclass(frozen=True)
class Groups:
    """A section of groups of images, each image a name and a remark."""

    title: str
    groups: Sequence[Sequence[tuple[str, str]]]
    load: Loader


def query_rows(
    queries: Sequence[str],
    names: Sequence[str],
    ranking: Ranking,
    which: Sequence[int] | None = None,
    *,
    top: int = RESULTS_PICTURED,
    boxes: Sequence[Box | None] | None = None,
    notes: Sequence[str] | None = None,
    relevant: Sequence[Container[str]] | None = None,
    correspondences: Callable[[Tensor], Ragged | None] | None = None,
) -> list[QueryRow]:
    """Turn some queries of a ranking into rows.

    Args:
        queries: The names of all Q queries. `boxes`, `notes` and `relevant` also have Q entries.
        names: The images, as `ranking.ids` numbers them.
        which: The queries to take, in order; by default the first `MAX_PICTURED`.
        relevant: The names of each query's true results.
        correspondences: Finds the matched points of [P, 2] pairs of a query and an image. It is asked
            for each query's best result other than itself, unless that was judged no match.
    """
    ranking = ranking.to("cpu")
    offsets, ids = ranking.offsets.tolist(), ranking.ids
    which = range(min(len(queries), MAX_PICTURED)) if which is None else which
    results = {
        query: [
            _result(names[int(ids[row])], row - offsets[query] + 1, float(ranking.scores[row]), ranking, row)
            for row in range(offsets[query], offsets[query + 1])[:top]
        ]
        for query in which
    }
    if relevant is not None:
        for query, found in results.items():
            found[:] = [replace(result, relevant=result.name in relevant[query]) for result in found]
    drawn = {query: _worth_drawing(queries[query], found) for query, found in results.items()}
    places = [(query, place) for query, place in drawn.items() if place is not None]
    if correspondences and places:
        pairs = torch.tensor([(query, int(ids[offsets[query] + place])) for query, place in places])
        if (points := correspondences(pairs)) is not None:
            for pair, (query, place) in enumerate(places):
                results[query][place] = replace(results[query][place], points=points[pair].tolist())
    return [
        QueryRow(queries[query], found, boxes[query] if boxes else None, notes[query] if notes else "")
        for query, found in results.items()
    ]


def _worth_drawing(query: str, results: Sequence[Result]) -> int | None:
    places = [place for place, result in enumerate(results) if result.is_match is not False]
    others = [place for place in places if results[place].name != query]
    return next(iter(others or places), None)


def _result(name: str, rank: int, score: float, ranking: Ranking, row: int) -> Result:
    known = ranking.evidence.keys() & {field.name for field in fields(Result)}
    evidence: dict[str, Any] = {key: ranking.evidence[key][row].tolist() for key in known}
    for key, value in evidence.items():
        numbers = value if isinstance(value, list) else [value]
        if not all(map(math.isfinite, numbers)) or (key == "first_rank" and not value):
            evidence[key] = None
    if evidence.get("is_match") is False:  # the geometry of a rejected pair is noise
        evidence |= dict.fromkeys(("rotation", "mirrored", "query_region", "image_region"))
    return Result(name, rank, score, **evidence)
