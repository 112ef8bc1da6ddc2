"""The two nearest neighbours between images, for codes and for byte SIFT."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from harness import OURS, Race, Setting, installed, race
from inputs import extracted, repeated

from tensorret.ops.top2 import hamming_top2, l2_top2

ROWS = 2726  # of an average image of Oxford5k


def run(setting: Setting) -> Iterator[Race]:
    for field in ("bisift", "sift"):
        for pairs in (2,) if setting.quick else (1, 30):
            yield _race(setting, field, pairs)


def _race(setting: Setting, field: str, pairs: int) -> Race:
    pool = extracted(setting, "instance", 4 if setting.quick else 32)[field].values
    rows = repeated(pool, ROWS * (pairs + 1))
    query, images = rows[:ROWS].to(setting.device), rows[ROWS:].to(setting.device)
    spans = torch.tensor([[0, ROWS, ROWS * pair, ROWS] for pair in range(pairs)])
    top2 = hamming_top2 if field == "bisift" else l2_top2
    arrays = (rows if field == "bisift" else rows.float()).view(pairs + 1, ROWS, -1).numpy()

    def peer(function: str, **options: Any) -> Callable[[], np.ndarray] | None:
        if not installed("faiss"):
            return None
        import faiss

        search = getattr(faiss, function)
        return lambda: np.concatenate([search(arrays[0], image, 2, **options)[0] for image in arrays[1:]])

    peers = {"FAISS knn": peer("knn")}
    if field == "bisift":
        peers = {
            "FAISS knn_hamming, heap": peer("knn_hamming", variant="hc"),
            "FAISS knn_hamming, counters": peer("knn_hamming", variant="mc"),
        }
    ours = top2(query, images, spans).distances.cpu().numpy()
    return race(
        f"{'Hamming' if field == 'bisift' else 'Byte SIFT'} top-2, {ROWS:,} × {ROWS:,} × {pairs}",
        {OURS: lambda: top2(query, images, spans), **peers},
        unit="pair",
        count=pairs,
        rounds=2 if setting.quick else 9,
        target=7 if field == "bisift" else 3,
        accuracy=lambda name, found: "" if name == OURS else f"{(found == ours).mean():.2%} equal distances",
    )
