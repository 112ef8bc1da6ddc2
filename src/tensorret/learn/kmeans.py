"""Two-level k-means on byte vectors.

Words are grouped in cells, and a row is compared only with the words of its few nearest cells, so that
100,000 words cost about 1,300 distances a row. Centres are rounded to bytes: all arithmetic is exact,
and every device learns the same vocabulary.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from tensorret.core.devices import map_batches, memory_budget
from tensorret.core.progress import track
from tensorret.core.ragged import Ragged, offsets_of, rows_of
from tensorret.ops.merge import merge_nearest
from tensorret.ops.sums import sum_rows
from tensorret.ops.top2 import l2_top2

FLAT_WORDS = 1024  # up to here one cell holds every word, and the nearest is exact
PROBES = 4
ROWS_PER_CELL = 128  # that the cells are learned from
CELL_ROUNDS, INNER_ROUNDS, OUTER_ROUNDS = 6, 4, 2


@dataclass(frozen=True)
class Vocabulary:
    """K words in C cells.

    Attributes:
        cells: [C, 128] uint8 centres.
        centres: [K, 128] uint8 words, cell by cell.
        starts: [C + 1] first word of each cell.
    """

    cells: Tensor
    centres: Tensor
    starts: Tensor

    @classmethod
    def learn(cls, rows: Tensor, words: int, seed: int = 0) -> Vocabulary:
        """Cluster [T, 128] uint8 rows into `words` words, or as many as there are rows."""
        if not len(rows):
            rows = rows.new_zeros(1, rows.shape[1])
        words = max(1, min(words, len(rows)))
        shuffle = torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed), device="cpu")
        rows = rows.index_select(0, shuffle.to(rows.device))
        count = 1 if words <= FLAT_WORDS else round(math.sqrt(PROBES * words))
        with track("Learning the vocabulary", CELL_ROUNDS + INNER_ROUNDS + OUTER_ROUNDS, "rounds") as advance:
            cells, sample = rows[:count], rows[: count * ROWS_PER_CELL]
            for _ in range(CELL_ROUNDS):
                cells = _means(sample, l2_top2(sample, cells).indices[:, 0].long(), cells)
                advance(1)

            homes, order = l2_top2(rows, cells).indices[:, 0].sort(stable=True)
            used, sizes = homes.unique_consecutive(return_counts=True)
            rows, firsts = rows.index_select(0, order), offsets_of(sizes)
            # Each cell gets one word, and a share of the rest in proportion to its other rows.
            spare = offsets_of(sizes - 1) * (words - len(used)) // max(len(rows) - len(used), 1)
            starts = spare + torch.arange(len(used) + 1, device=rows.device)
            centres = rows[rows_of(firsts[:-1], starts.diff())]
            spans = torch.stack([firsts[:-1], sizes, starts[:-1], starts.diff()], dim=1)
            bases = starts[Ragged(rows, firsts).owners()]
            for _ in range(INNER_ROUNDS):
                centres = _means(rows, bases + l2_top2(rows, centres, spans).indices[:, 0], centres)
                advance(1)

            for _ in range(OUTER_ROUNDS):  # lets words win rows across the borders of their cells
                centres = _means(rows, cls(cells[used], centres, starts).nearest(rows)[:, 0], centres)
                advance(1)
        return cls(cells[used], centres, starts)

    def nearest(self, rows: Tensor, count: int = 1, probes: int = PROBES) -> Tensor:
        """[T, count] near words of each row, nearest first: the best of two from each probed cell.

        Where fewer exist, the nearest is repeated.
        """
        device, size = rows.device, memory_budget(rows.device) // (2048 * probes)
        parts = map_batches(lambda s: self._nearest(rows[s], count, probes), max(len(rows), 1), size, device)
        return torch.cat(parts)

    def _nearest(self, rows: Tensor, count: int, probes: int) -> Tensor:
        probes = min(probes, len(self.cells))
        # The two nearest in each of several groups of cells stand in for the few nearest of all.
        edges = torch.arange(probes + 1, device=rows.device) * len(self.cells) // probes
        everyone = edges.new_tensor([0, len(rows)]).expand(probes, 2)
        found = l2_top2(
            rows, self.cells, torch.cat([everyone, edges[:-1, None], edges.diff()[:, None]], dim=1)
        )
        owners = torch.arange(len(rows), device=rows.device).repeat(probes)
        cells = merge_nearest(*found, edges[:-1].repeat_interleave(len(rows)), owners, len(rows), probes)

        cells, order = cells.flatten().short().sort()  # a radix sort, which narrow keys make quick
        firsts, owners = Ragged.from_owners(cells, cells.long(), len(self.cells)).offsets, order // probes
        spans = torch.stack([firsts[:-1], firsts.diff(), self.starts[:-1], self.starts.diff()], dim=1)
        found = l2_top2(rows.index_select(0, owners), self.centres, spans)
        return merge_nearest(*found, self.starts.index_select(0, cells.int()), owners, len(rows), count)


def _means(rows: Tensor, groups: Tensor, previous: Tensor) -> Tensor:
    """The rounded mean of each group. An empty group stays where it was."""
    counts = torch.bincount(groups, minlength=len(previous)).int()[:, None]
    means = sum_rows(rows, groups[:, None], len(previous)).float().div_(counts.clamp(min=1)).add_(0.5)
    return torch.where(counts > 0, means.to(torch.uint8), previous)
