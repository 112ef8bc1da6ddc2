"""Copy detection from files to rankings, each contender in fresh processes."""

import csv
import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from harness import OURS, Race, Setting, installed, race
from inputs import linked, photos
from workers import Finished, python, tensorret

from tensorret.data.edits_sets import CopySet, write_copy_set
from tensorret.evaluate.pooled import micro_average_precision

PHOTOS, QUERIES = 741, 560  # so many photos leave 400 references
RIVAL = "OpenCV SIFT, FAISS and RANSAC"
PEERS = {RIVAL: ("sift", "faiss"), "pHash": ("phash", "imagehash"), "PDQ": ("pdq", "pdqhash")}


def run(setting: Setting) -> Iterator[Race]:
    files = photos(setting, 16 if setting.quick else None)
    if not setting.quick:
        files += sorted((setting.data / "categories-dev").glob("*/*.jpg"))[::4][: PHOTOS - len(files)]
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        made = write_copy_set(files, folder / "set", queries=12 if setting.quick else QUERIES, scenes={})
        references, queries = folder / "set/references", folder / "set/queries"

        def ours(images: Path, asked: Path) -> Finished:
            work = Path(tempfile.mkdtemp(dir=folder))
            keys = {"index": work / "index", "device": setting.device}
            steps = [
                tensorret("index", images=images, method="copy", output=work / "indexed", **keys),
                tensorret("search", queries=asked, output=work / "found", **keys),
            ]
            rankings = (work / "found/rankings.csv").read_text()
            return Finished(sum(s.seconds for s in steps), max(s.peak_bytes for s in steps), rankings)

        contenders = {OURS: functools.partial(ours, references, queries)}
        for name, (kind, module) in PEERS.items():
            arguments = Path(__file__).with_name("copy_peers.py"), kind, references, queries
            peer = functools.partial(python, *arguments, torch.get_num_threads())
            contenders[name] = peer if installed(module) else None
        few = linked(files[:4], folder / "few")
        ours(few, few)  # kernels compile once, on the first run after installing
        yield race(
            f"`index` then `search`, {len(made.references)} references, {len(made.queries)} queries",
            contenders,
            unit="run",
            rounds=1,
            warm=False,
            target=2,
            rivals=(RIVAL,),
            accuracy=lambda name, finished: _accuracy(made, finished.output),
            note="`copy` on generated edits; half of the queries are copies of nothing. "
            "Peers try the mirrored query too, and their memory is that of their largest process.",
        )


def _accuracy(made: CopySet, rankings: str) -> str:
    truth = {case.query: case.reference for case in made.cases if case.reference}
    rows = sorted(csv.DictReader(rankings.splitlines()), key=lambda row: -float(row["score"]))
    correct = [truth.get(row["query"]) == row["image"] for row in rows]
    scores = torch.tensor([float(row["score"]) for row in rows])
    precision = micro_average_precision(scores, torch.tensor(correct), len(truth))
    firsts = {row["query"]: right for row, right in zip(rows[::-1], correct[::-1], strict=True)}
    return f"micro AP {precision:.3f}, {sum(firsts.values()) / len(truth):.1%} right at rank 1"
