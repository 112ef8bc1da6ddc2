"""Running queries against a view, a batch at a time."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from tensorret.collection import QUERY_BATCH
from tensorret.core.errors import TensorretError
from tensorret.core.features import Box, Features
from tensorret.core.progress import track
from tensorret.core.ragged import offsets_of
from tensorret.core.ranking import Ranking
from tensorret.data.folders import Skipped
from tensorret.extraction import Item, extract_all
from tensorret.index.inputs import Inputs, distinct_name, nothing_usable
from tensorret.index.results import KEPT_QUERIES, Results
from tensorret.index.view import View

Candidates = Tensor | Sequence[Sequence[int]] | Sequence[Sequence[str]]


def search(view: View, inputs: Inputs, top: int | None, box: Box | None) -> Iterator[Results]:
    return _in_batches(
        view, inputs, _items(inputs, box), lambda _, queries: view.collection.search(queries, top)
    )


def rerank(
    view: View, inputs: Inputs, candidates: Candidates, names: Sequence[str] | None, box: Box | None = None
) -> Iterator[Results]:
    items = _items(inputs, box)
    if len(candidates) != len(items):
        raise TensorretError(
            f"There are {len(items)} queries and {len(candidates)} lists of candidates. Give one list for each."
        )
    lists = {item.name: _ids(view, row, names) for item, row in zip(items, candidates, strict=True)}

    def rank(usable: list[str], queries: Features) -> Ranking:
        return view.collection.rerank(queries, shortlist([lists[name] for name in usable]))

    return _in_batches(view, inputs, items, rank)


def shortlist(lists: Sequence[Sequence[int]]) -> Ranking:
    """Each query's ids in the given order, without scores."""
    ids = torch.tensor([number for row in lists for number in row], dtype=torch.int64)
    counts = torch.tensor([len(row) for row in lists], dtype=torch.int64)
    return Ranking(ids, torch.zeros(len(ids)), offsets_of(counts))


def joined(batches: Iterable[Results]) -> Results:
    parts: list[Results] = []
    count = 0
    for batch in batches:
        count += len(batch)
        parts.append(batch if count <= KEPT_QUERIES else batch.without_features())
    return Results.cat(parts)


def run_batch(
    view: View,
    items: Sequence[Item],
    rank: Callable[[list[str], Features], Ranking],
    skipped: Sequence[Skipped],
) -> Results:
    """Extract some queries, and rank for those that can be read."""
    with view.computing() as collection:
        batch = extract_all(collection.method.extractors, items, collection.device)
        ranking = rank(batch.names, batch.features).to("cpu")
    usable = set(batch.names)
    items = [item for item in items if item.name in usable]
    return Results(items, ranking, [*skipped, *batch.skipped], view, batch.features)


def _in_batches(
    view: View, inputs: Inputs, items: Sequence[Item], rank: Callable[[list[str], Features], Ranking]
) -> Iterator[Results]:
    """Every batch has a query, but for a last one that only reports skipped files."""
    size, skipped, any_usable = QUERY_BATCH[view.collection.device.type], inputs.skipped, False
    with track("Searching", len(items), "queries") as advance:
        for start in range(0, len(items), size):
            results = run_batch(view, items[start : start + size], rank, skipped)
            advance(len(items[start : start + size]))
            any_usable |= len(results) > 0
            skipped = list(results.skipped)
            if len(results) or (any_usable and start + size >= len(items)):
                yield results
                skipped = []
    if not any_usable:
        raise nothing_usable("query", skipped, inputs.folders)


def _items(inputs: Inputs, box: Box | None) -> list[Item]:
    if box is not None and len(inputs.images) > 1:
        raise TensorretError(
            f"A box belongs to one query, and there are {len(inputs.images)}. Give one file."
        )
    taken: set[str] = set()
    named = (each if each.name else each._replace(name=f"query-{i}") for i, each in enumerate(inputs.images))
    return [Item(distinct_name(each, taken), each.image, box) for each in named]


def _ids(view: View, row: Tensor | Sequence[int] | Sequence[str], names: Sequence[str] | None) -> list[int]:
    """One query's candidates as ids of the view, each once."""
    values = row.tolist() if hasattr(row, "tolist") else row
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise TensorretError("Give a list of candidates for each query: [Q, K] ids, or lists of names.")
    names = view.collection.names if names is None else names
    found = []
    for value in values:
        if not isinstance(value, str):
            if not hasattr(value, "__index__") or not -1 <= value < len(names):
                raise TensorretError(
                    f"Candidate {value} is no id. Use integers from 0 to {len(names) - 1}, or -1."
                )
            if value == -1:
                continue
            value = names[value]
        if value not in view.ids:
            raise TensorretError(f"The index has no image '{value}'. Use the names in Index.names.")
        found.append(view.ids[value])
    return list(dict.fromkeys(found))
