"""Reading images by id from many segments, onto a device."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from tensorret.core.devices import memory_budget
from tensorret.core.features import Features, Segment, Tensors
from tensorret.core.ragged import Ragged, offsets_of


class SegmentReader:
    """The live images of some segments, numbered in the order of their names.

    That order makes every result independent of how the images fell into segments. On a GPU, fields
    and shards stay resident while there is room, and the rest streams through on each use.

    Attributes:
        names: Of the B live images, sorted.
        keys: [B] their lasting identities.
        columns: [B] their places among all rows of all segments, removed ones included.
    """

    def __init__(self, segments: Sequence[Segment], *, device: torch.device, seed: int = 0) -> None:
        self.segments = list(segments)
        self.device = device
        self.seed = seed
        names = [name for segment in segments for name in segment.names]
        keys = torch.cat([torch.zeros(0, dtype=torch.int64), *(segment.keys for segment in segments)])
        live = sorted((keys >= 0).nonzero()[:, 0].tolist(), key=names.__getitem__)
        self.names = [names[column] for column in live]
        self._columns = torch.tensor(live, dtype=torch.int64)
        self._starts = offsets_of(
            torch.tensor([len(segment.keys) for segment in segments], dtype=torch.int64)
        )
        self.columns = self._columns.to(device)
        self.keys = keys[self._columns].to(device)
        self._resident: dict[tuple[int, str], Ragged] = {}
        self._resident_shards: dict[tuple[int, str], Tensors] = {}

    def __len__(self) -> int:
        return len(self.names)

    def counts(self, field: str) -> Tensor:
        """[B] rows that each image owns in a field, without loading them."""
        counts = torch.cat([segment.features[field].counts.cpu() for segment in self.segments])
        return counts[self._columns].to(self.device)

    def read(self, fields: Iterable[str], ids: Tensor | None = None) -> Features:
        """Load fields of the given images, or of all, onto the device."""
        columns = self._columns if ids is None else self._columns[ids.cpu()]
        homes, order = (torch.searchsorted(self._starts, columns, right=True) - 1).sort(stable=True)
        used, counts = homes.unique_consecutive(return_counts=True)
        groups = (columns[order] - self._starts[homes]).split(counts.tolist())
        wanted = list(zip(used.tolist(), groups, strict=False)) or [(0, columns)]
        features = Features(
            {
                field: Ragged.cat([self._field(i, field).take(rows).to(self.device) for i, rows in wanted])
                for field in fields
            }
        )
        return features if bool((order.diff() > 0).all()) else features.take(order.argsort())

    def shard(self, segment: int, name: str) -> Tensors:
        """A retriever's search structure for one segment, on the device."""
        if (segment, name) in self._resident_shards:
            return self._resident_shards[segment, name]
        shard = self.segments[segment].shards[name]
        fits = self._has_room(sum(value.nbytes for value in shard.values()))
        shard = self.on_device(shard)
        if fits:
            self._resident_shards[segment, name] = shard
        return shard

    def on_device(self, tensors: Tensors) -> Tensors:
        return {key: value.to(self.device) for key, value in tensors.items()}

    def _field(self, segment: int, name: str) -> Ragged:
        rows = self.segments[segment].features[name]
        if (segment, name) not in self._resident and self._has_room(rows.values.nbytes):
            self._resident[segment, name] = rows.to(self.device)
        return self._resident.get((segment, name), rows)

    def _has_room(self, size: int) -> bool:
        """Whether a GPU can keep this much more, and still leave half of itself for batches."""
        if self.device.type != "cuda":
            return False
        total = torch.cuda.get_device_properties(self.device).total_memory
        return (
            size < memory_budget(self.device) and torch.cuda.memory_allocated(self.device) + size < total // 2
        )
