"""Learning a vocabulary and assigning its words, beside FAISS."""

import functools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from harness import OURS, Race, Setting, installed, race
from inputs import landmarks
from torch import Tensor

from tensorret.core.ragged import Ragged
from tensorret.core.ranking import Ranking
from tensorret.learn.kmeans import Vocabulary
from tensorret.ops.descriptors import root_sift
from tensorret.ops.top2 import l2_top2

ROWS_PER_WORD = 20
ROUNDS = 10  # of FAISS's k-means, as in its own indexes
FLAT_UP_TO = 4096  # words; at 32,768 one round of flat k-means is 5 TFLOP
EFFORTS = (1, 2, 3, 4, 5, 6, 8, 10, 12, 14, 16, 20, 24, 28, 32, 40, 48, 64, 96, 128, 256)


def run(setting: Setting) -> Iterator[Race]:
    rows = root_sift(landmarks(setting).images["sift"].values)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    held_out = 2000 if setting.quick else 50_000
    for words in (1200,) if setting.quick else (32_768, 100_000):
        yield _assigning(setting, rows[held_out:][: ROWS_PER_WORD * words], rows[:held_out], words)
    for words in (1200,) if setting.quick else (FLAT_UP_TO, 32_768):
        yield _learning(setting, rows[: ROWS_PER_WORD * words], words)


def _assigning(setting: Setting, training: Tensor, rows: Tensor, words: int) -> Race:
    vocabulary = Vocabulary.learn(training.to(setting.device), words)
    centres, floats, resident = vocabulary.centres.cpu(), rows.float().numpy(), rows.to(setting.device)
    least = l2_top2(rows, centres).distances[:, 0]

    def recall(found: Any) -> float:
        """The share of the first rows that got a word as near as the nearest."""
        found = torch.as_tensor(found).cpu()[:, 0]
        distances = (rows[: len(found)].int() - centres[found]).square().sum(1)
        return float((distances == least[: len(found)]).float().mean())

    contenders: dict[str, Callable[[], Any] | None] = {OURS: lambda: vocabulary.nearest(resident)}
    wanted, lists = recall(vocabulary.nearest(resident[:10_000])), round(math.sqrt(words))
    families = {
        "FAISS IVF": [f"IVF{factor * lists},Flat" for factor in (2, 4)],
        "FAISS IVF, fast scan": [f"IVF{factor * lists},PQ64x4fs,RFlat" for factor in (1, 2)],
        "FAISS HNSW": ["HNSW16", "HNSW32"],
    }
    chosen = {}
    for name, kinds in families.items():
        contenders[name] = None
        if installed("faiss"):
            tuned = [_tuned(kind, centres.float().numpy(), floats[:10_000], recall, wanted) for kind in kinds]
            _, chosen[name], index = min(tuned, key=lambda each: each[0])
            contenders[name] = lambda index=index: index.search(floats, 1)[1]
    return race(
        f"Assigning words, {len(centres):,} words",
        contenders,
        unit="descriptor",
        count=len(rows),
        rounds=1 if setting.quick else 5,
        target=2,
        accuracy=lambda name, found: (
            f"recall {recall(found):.3f}" + (f" ({chosen[name]})" if name != OURS else "")
        ),
        note="All search the same words. Each FAISS index has its fastest setting that reaches our recall.",
    )


def _tuned(
    kind: str, centres: np.ndarray, rows: np.ndarray, recall: Callable[[Any], float], wanted: float
) -> tuple[float, str, Any]:
    """Build an index and set the least effort that reaches a recall. Return seconds, setting and index."""
    import faiss

    index = faiss.index_factory(centres.shape[1], kind)
    if kind.startswith("IVF"):
        faiss.extract_index_ivf(index).cp.min_points_per_centroid = 1  # only silences a warning
    if kind.endswith("RFlat"):
        index.k_factor = 8
    index.train(centres)
    index.add(centres)
    key = "nprobe" if kind.startswith("IVF") else "efSearch"
    for effort in EFFORTS:
        faiss.ParameterSpace().set_index_parameter(index, key, effort)
        start = time.perf_counter()
        found = index.search(rows, 1)[1]
        seconds = time.perf_counter() - start
        if recall(found) >= wanted:
            return seconds, f"{kind}, {key} {effort}", index
    return math.inf, f"{kind}, which fell short", index


def _learning(setting: Setting, rows: Tensor, words: int) -> Race:
    floats, resident = rows.float().numpy(), rows.to(setting.device)
    peers = {"FAISS two-level k-means": lambda: _two_level(floats, words)}
    if words <= FLAT_UP_TO:
        peers["FAISS k-means"] = lambda: _kmeans(floats, words).centroids
    return race(
        f"Learning {words:,} words from {len(rows):,} descriptors",
        {OURS: lambda: Vocabulary.learn(resident, words).centres}
        | {name: peer if installed("faiss") else None for name, peer in peers.items()},
        unit="vocabulary",
        rounds=2,
        warm=False,
        target=2,
        accuracy=functools.partial(_bag_of_words, setting),
        note=f"FAISS runs {ROUNDS} rounds. mAP is by tf-idf on oxford-dev, with exact assignment for all.",
    )


def _kmeans(rows: np.ndarray, words: int) -> Any:
    import faiss

    kmeans = faiss.Kmeans(rows.shape[1], words, niter=ROUNDS, min_points_per_centroid=1)
    kmeans.train(rows)
    return kmeans


def _two_level(rows: np.ndarray, words: int) -> np.ndarray:
    """Cells, then words in each. FAISS has a helper for this, but it insists on 25 rounds in a cell."""
    homes = _kmeans(rows, round(math.sqrt(words))).assign(rows)[1]
    ends = np.bincount(homes).cumsum()
    cells = np.split(rows[homes.argsort()], ends[:-1])
    shares = np.diff(ends * words // len(rows), prepend=0).tolist()
    return np.vstack([_kmeans(cell, n).centroids for cell, n in zip(cells, shares, strict=True) if n])


def _bag_of_words(setting: Setting, name: str, centres: Any) -> str:
    data = landmarks(setting)
    centres = torch.as_tensor(centres).float().round().clamp(0, 255).byte().to(setting.device)

    def histograms(sift: Ragged) -> Tensor:
        words = l2_top2(root_sift(sift.values).to(setting.device), centres).indices[:, 0].cpu()
        counts = torch.bincount(sift.owners() * len(centres) + words, minlength=len(sift) * len(centres))
        return counts.view(len(sift), -1).float()

    images, queries = histograms(data.images["sift"]), histograms(data.queries["sift"])
    idf = (len(images) / images.count_nonzero(0).clamp(min=1)).log()
    scores = (queries * idf) @ torch.nn.functional.normalize(images * idf).T
    return data.mean_precision(Ranking.from_scores(scores))
