"""Re-ranking a file of candidates, short and long, to show the rate and that memory stays flat."""

import csv
import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path

from harness import OURS, Race, Setting, Timing
from inputs import linked, photos
from scale import step

from tensorret import Index

RATES = {"bisift": 2000, "copy": 500}  # pairs a second that are aimed for


def run(setting: Setting) -> Iterator[Race]:
    files = photos(setting, 6 if setting.quick else 150)
    names = [file.name for file in files]
    for method, rate in RATES.items():
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            # Hessian points fill the budget of 2,700 keypoints on these photos, which Harris corners do not.
            settings = {"local": {"response": "hessian"}}
            index = Index(folder / "index", method, settings=settings, device=setting.device)
            index.add(linked(files, folder / "images"))
            keypoints = index.view().collection.counts("bisift").float().mean()
            for queries in (3,) if setting.quick else (32, 96):
                with (folder / "candidates.csv").open("w", newline="") as file:
                    csv.writer(file).writerows(
                        [("query", "image"), *itertools.product(names[:queries], names)]
                    )
                found, peak = step(setting, "rerank", folder, folder / "candidates.csv")
                facts = f"{found['pairs'] / found['seconds']:,.0f} pairs a second, {keypoints:,.0f} keypoints"
                yield Race(
                    f"`rerank` with `{method}`, {found['pairs']:,} pairs",
                    "pair",
                    {OURS: Timing([found["seconds"] / found["pairs"]], peak, facts)},
                    limit=1 / rate,
                    note=f"Includes extracting the queries. Each has {len(names)} candidates, itself too.",
                )
