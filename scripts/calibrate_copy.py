"""Fit the two logistic models behind the `copy` verdict, and print their weights for rerank/copies.py.

    python scripts/calibrate_copy.py --photos DIR [DIR ...] --scenes DIR

Each `--photos` folder holds unrelated photos, from which edited copies are generated. `--scenes` holds
distinct photos of which many show the same places. Report accuracy on photos that are in neither.
"""

import argparse
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from tensorret.collection import Collection
from tensorret.core.features import Features, Tensors
from tensorret.core.ranking import Ranking
from tensorret.data.edits import Props, crop, jpeg
from tensorret.data.edits_sets import write_copy_set
from tensorret.data.folders import find_images
from tensorret.extraction import Item, extract_all
from tensorret.methods import load_method
from tensorret.rerank.copies import SAME_CONTENT, SAME_SHOT, CopyCheck
from tensorret.rerank.geometry import Tentative, verify

CPU = torch.device("cpu")
METHOD = load_method("copy")
CHECK = CopyCheck()
QUERIES = 840
RIDGE = 0.3  # on standardised weights


def extracted(paths: Mapping[str, Path]) -> Features:
    return extract_all(METHOD.extractors, [Item(name, paths[name]) for name in sorted(paths)], CPU).features


def shortlist(queries: Features, images: Features) -> Tensor:
    names = [f"{i:09}" for i in range(len(images))]
    scores = Collection.from_features(METHOD, names, images, device=CPU).first_scores(queries)
    return Ranking.from_scores(scores, CHECK.depth).pairs()


def figures(queries: Features, images: Features, pairs: Tensor) -> Tensors:
    """The figures of those pairs that have a transform."""
    parts = []
    for chunk in pairs.split(256):
        matches = Tentative.between(queries, images, chunk, CHECK.ratio, CHECK.matches)
        fit = verify(matches, CHECK.tolerance, CHECK.min_inliers)
        if (found := fit.inliers.any(1)).any():
            parts.append(CHECK.figures(queries, images, chunk[found], fit.transforms[found]))
    return joined(parts)


def joined(parts: list[Tensors]) -> Tensors:
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def edited(photos: Path) -> tuple[Tensors, Tensors]:
    """Figures of true copies and of false pairs, from a set generated out of these photos."""
    with tempfile.TemporaryDirectory() as folder:
        made = write_copy_set(list(find_images(photos).images.values()), Path(folder), queries=QUERIES)
        queries, references = extracted(made.queries), extracted(made.references)
    ids = {name: i for i, name in enumerate(sorted(made.references))}
    truth = torch.tensor([ids.get(case.reference, -1) for case in sorted(made.cases, key=lambda c: c.query)])
    pairs = shortlist(queries, references)
    right = truth[pairs[:, 0]] == pairs[:, 1]
    # Two different crops of one photo are copies too, though neither holds the other.
    paths, generator = list(find_images(photos).images.values()), np.random.default_rng(0)
    crops = [
        extract_all(METHOD.extractors, [cropped(p, generator) for p in paths[::2]], CPU).features
        for _ in "ab"
    ]
    partial = figures(*crops, torch.arange(len(crops[0]))[:, None].expand(-1, 2))
    copies = joined([figures(queries, references, pairs[right]), partial])
    return copies, figures(queries, references, pairs[~right])


def cropped(path: Path, generator: np.random.Generator) -> Item:
    photo = Image.open(path).convert("RGB")
    props = Props(generator, lambda: photo, ())
    return Item(path.name, jpeg(crop(photo, props, generator.uniform(0.4, 0.7)), props, 70))


def logistic(names: Iterable[str], positive: Tensors, negative: Tensors) -> dict[str, float]:
    names = [name for name in names if name != "bias"]
    values = torch.stack([torch.cat([positive[name], negative[name]]) for name in names], dim=1).double()
    labels = (torch.arange(len(values)) < len(positive[names[0]])).double()
    mean, spread = values.mean(0), values.std(0)
    weights = torch.zeros(len(names) + 1, dtype=torch.float64, requires_grad=True)
    optimiser = torch.optim.LBFGS([weights], max_iter=500, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimiser.zero_grad()
        logits = (values - mean) / spread @ weights[1:] + weights[0]
        total = torch.nn.functional.binary_cross_entropy_with_logits(logits, labels, reduction="sum")
        total = total + RIDGE * weights[1:].square().sum()
        total.backward()
        return total

    optimiser.step(loss)
    slopes = weights.detach()[1:] / spread
    fitted = [float(weights.detach()[0] - slopes @ mean), *slopes.tolist()]
    return {name: round(value, 2) for name, value in zip(["bias", *names], fitted, strict=True)}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--photos", type=Path, nargs="+", required=True)
    parser.add_argument("--scenes", type=Path, required=True)
    arguments = parser.parse_args()
    copies, strangers = (joined(list(kind)) for kind in zip(*map(edited, arguments.photos), strict=True))
    scenes = extracted(find_images(arguments.scenes).images)
    pairs = shortlist(scenes, scenes)
    retakes = figures(scenes, scenes, pairs[pairs[:, 0] < pairs[:, 1]])
    print("SAME_CONTENT =", logistic(SAME_CONTENT, copies, strangers))
    print("SAME_SHOT =", logistic(SAME_SHOT, copies, retakes))


if __name__ == "__main__":
    main()
