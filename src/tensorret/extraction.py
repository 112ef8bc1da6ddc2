"""From images to features: decoding runs ahead in threads while the extractors work on batches."""

import contextvars
import functools
import itertools
import math
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import torch

from tensorret.core import ranks
from tensorret.core.devices import in_batches, memory_budget, resolve_device
from tensorret.core.errors import ImageError, TensorretError
from tensorret.core.features import Box, Features, Picture, Tensors
from tensorret.core.progress import track
from tensorret.core.ragged import Ragged
from tensorret.core.stages import Extractor
from tensorret.core.threads import width
from tensorret.data.folders import Skipped
from tensorret.data.images import ImageInput, Original
from tensorret.ops.backend import kernel_module, use_backend
from tensorret.store.cache import FeatureCache

CPU_BATCH = 16
MAX_BATCH = 256
RANK_BATCHES = {"cpu": 1, "cuda": 4}  # in a rank's share; on a GPU, enough for decoding to run ahead
BYTES_PER_PIXEL = 256  # a first guess at an extractor's working memory; a batch that does not fit is halved


@dataclass(frozen=True)
class Item:
    """An image, or the part of it inside a box."""

    name: str
    image: ImageInput
    box: Box | None = None


@dataclass(frozen=True)
class Batch:
    """The features of the usable items, on the CPU and in item order, and the items that were not."""

    names: list[str]
    features: Features
    skipped: list[Skipped]


@dataclass
class _Loaded:
    """One item, with either a picture or cached fields for each extractor by name."""

    name: str
    digest: bytes
    region: Box = (0, 0, 0, 0)
    pictures: dict[str, Picture] = field(default_factory=dict)
    cached: dict[str, Tensors] = field(default_factory=dict)
    keys: dict[str, str] = field(default_factory=dict)


def extract_batches(
    extractors: Mapping[str, Extractor],
    items: Sequence[Item],
    device: torch.device,
    cache: FeatureCache | None = None,
) -> Iterator[Batch]:
    """Yield the items' features a batch at a time. A batch may hold nothing but skipped items.

    Raises:
        TensorretError: An item's box or array is mistaken. A bad file is only skipped.
    """
    size = _batch_size(extractors, device)
    if ranks.count() > 1 and len(items) > 1:
        yield from _across_ranks(extractors, items, device, cache, size)
        return
    context = contextvars.copy_context()  # the back end is part of a cache key
    # A pool of its own: in the shared one, the extractors' work would queue behind the look-ahead.
    pool = ThreadPoolExecutor(width(), "tensorret-decode")
    jobs = (pool.submit(context.copy().run, _load, item, extractors, device, cache) for item in items)
    try:
        with track("Extracting", len(items)) as advance:
            ahead = deque(itertools.islice(jobs, size))
            while ahead:
                results = [job.result() for job in ahead]
                ahead = deque(itertools.islice(jobs, size))
                loaded = [result for result in results if isinstance(result, _Loaded)]
                features = _extract(extractors, loaded, device, cache)
                advance(len(results))
                skipped = [result for result in results if isinstance(result, Skipped)]
                yield Batch([one.name for one in loaded], features, skipped)
    finally:
        pool.shutdown(cancel_futures=True)


def extract_all(
    extractors: Mapping[str, Extractor],
    items: Sequence[Item],
    device: torch.device,
    cache: FeatureCache | None = None,
) -> Batch:
    """All items as one batch."""
    names: list[str] = []
    skipped: list[Skipped] = []
    parts: dict[str, list[Ragged]] = {}
    for batch in extract_batches(extractors, items, device, cache):
        names += batch.names
        skipped += batch.skipped
        for name, rows in batch.features.fields.items():
            parts.setdefault(name, []).append(rows)
    if not parts:
        return Batch([], _extract(extractors, [], device, None), [])
    # A field's pieces are dropped as it is joined, so that only one field is ever held twice.
    return Batch(names, Features({name: Ragged.cat(parts.pop(name)) for name in list(parts)}), skipped)


def _across_ranks(
    extractors: Mapping[str, Extractor],
    items: Sequence[Item],
    device: torch.device,
    cache: FeatureCache | None,
    size: int,
) -> Iterator[Batch]:
    size = min(RANK_BATCHES[device.type] * size, math.ceil(len(items) / ranks.count()))
    backend = "auto" if kernel_module(device) else "torch"
    work = functools.partial(_extract_share, extractors, device.type, backend, cache)
    with track("Extracting", len(items)) as advance:
        for batch in ranks.spread(work, (items[i : i + size] for i in range(0, len(items), size))):
            advance(len(batch.names) + len(batch.skipped))
            yield batch


def _extract_share(
    extractors: Mapping[str, Extractor],
    device: str,
    backend: str,
    cache: FeatureCache | None,
    items: Sequence[Item],
) -> Batch:
    with use_backend(backend):
        return extract_all(extractors, items, resolve_device(device), cache)


def _batch_size(extractors: Mapping[str, Extractor], device: torch.device) -> int:
    if device.type == "cpu":
        return max(CPU_BATCH, 2 * width())
    side = max((extractor.max_side for extractor in extractors.values()), default=1)
    return max(1, min(MAX_BATCH, memory_budget(device) // (BYTES_PER_PIXEL * side**2)))


def _load(
    item: Item, extractors: Mapping[str, Extractor], device: torch.device, cache: FeatureCache | None
) -> _Loaded | Skipped:
    try:
        original = Original(item.image)
        loaded = _Loaded(item.name, original.digest())
        decoded: dict[tuple[int, bool], Picture] = {}
        for name, extractor in extractors.items():
            if cache is not None:
                loaded.keys[name] = cache.key(loaded.digest, item.box, extractor, device)
                if (entry := cache.get(loaded.keys[name])) is not None:
                    x1, y1, x2, y2 = entry.pop("region").tolist()
                    loaded.cached[name], loaded.region = entry, (x1, y1, x2, y2)
                    continue
            form = (extractor.max_side, extractor.colour)
            if form not in decoded:
                decoded[form] = original.picture(max_side=form[0], colour=form[1], box=item.box)
            loaded.pictures[name], loaded.region = decoded[form], decoded[form].region
        if not extractors:
            loaded.region = original.picture(max_side=1, colour=False, box=item.box).region
        return loaded
    except ImageError as error:
        return Skipped(item.name, str(error))
    except TensorretError as error:
        raise TensorretError(f"{item.name}: {error}") from None


def _extract(
    extractors: Mapping[str, Extractor],
    loaded: Sequence[_Loaded],
    device: torch.device,
    cache: FeatureCache | None,
) -> Features:
    regions = torch.tensor([one.region for one in loaded], dtype=torch.float32).reshape(-1, 4)
    digests = torch.tensor([list(one.digest) for one in loaded], dtype=torch.uint8).reshape(-1, 16)
    features = Features({"region": Ragged.one_each(regions), "digest": Ragged.one_each(digests)})
    for name, extractor in extractors.items():
        if not loaded:  # only the extractor knows the shapes of its fields
            dot = Picture(torch.zeros(3 if extractor.colour else 1, 1, 1, dtype=torch.uint8), (0, 0, 1, 1))
            features |= _run(extractor, [dot], device).take(torch.arange(0))
        elif cache is None:
            features |= _run(extractor, [one.pictures[name] for one in loaded], device)
        else:
            features |= _run_cached(name, extractor, loaded, device, cache)
    return features


def _run_cached(
    name: str, extractor: Extractor, loaded: Sequence[_Loaded], device: torch.device, cache: FeatureCache
) -> Features:
    if missing := [one for one in loaded if name not in one.cached]:
        fresh = _run(extractor, [one.pictures[name] for one in missing], device)
        for i, one in enumerate(missing):
            one.cached[name] = {key: rows[i] for key, rows in fresh.fields.items()}
            cache.put(one.keys[name], one.cached[name] | {"region": torch.tensor(one.region)})
    entries = [one.cached[name] for one in loaded]
    return Features({key: Ragged.from_list([entry[key] for entry in entries]) for key in entries[0]})


def _run(extractor: Extractor, pictures: Sequence[Picture], device: torch.device) -> Features:
    def work(part: slice) -> Features:
        return extractor.extract(pictures[part], device).to("cpu")

    return Features.cat(list(in_batches(work, len(pictures), len(pictures))))
