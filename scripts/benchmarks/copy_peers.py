"""Copy detection as people assemble it from other libraries. Prints `query,image,score` as CSV.

python copy_peers.py sift|phash|pdq REFERENCES QUERIES THREADS
"""

import csv
import math
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import cv2
import numpy as np
from PIL import Image
from workers import forked

MAX_SIDE, KEYPOINTS, TOP = 640, 1200, 10  # as under `copy`
RATIO, TOLERANCE = 0.8, 5.0
PROBES, NEIGHBOURS = 2, 2

Found = Iterator[tuple[int, int, float]]
"""A query, a reference and their score."""
Keypoints = tuple[np.ndarray, np.ndarray]


def by_sift(references: Sequence[Path], queries: Sequence[Path], threads: int) -> Found:
    """RootSIFT, a shortlist by FAISS's votes for the query and its mirror image, and RANSAC's inliers."""
    import faiss

    with forked(lambda file: _keypoints(_grey(file)), threads) as extract_map:
        known = extract_map(references)
    rows = np.vstack([descriptors for _, descriptors in known])
    owners = np.repeat(np.arange(len(known)), [len(points) for points, _ in known])
    index = faiss.index_factory(128, f"IVF{round(math.sqrt(len(rows)))},PQ64x4fs")
    index.cp.max_points_per_centroid, index.cp.min_points_per_centroid = 64, 1
    index.pq.cp.max_points_per_centroid = 256
    index.train(rows)
    index.add(rows)
    index.nprobe = PROBES

    def search(file: Path) -> dict[int, int]:
        grey = _grey(file)
        views = [_keypoints(grey), _keypoints(cv2.flip(grey, 1))]
        votes = np.zeros((2, len(known)))
        for side, (_, descriptors) in enumerate(views):
            nearest = index.search(descriptors, NEIGHBOURS)[1] if len(descriptors) else np.zeros(0, int)
            votes[side] = np.bincount(owners[nearest[nearest >= 0]], minlength=len(known))
        scores: dict[int, int] = {}
        for place in np.argsort(-votes, axis=None)[:TOP].tolist():
            side, image = divmod(place, len(known))
            scores[image] = max(scores.get(image, 0), _inliers(views[side], known[image]))
        return scores

    with forked(search, threads) as search_map:
        for query, scores in enumerate(search_map(queries)):
            yield from ((query, image, score) for image, score in scores.items())


def by_hash(kind: str, references: Sequence[Path], queries: Sequence[Path], threads: int) -> Found:
    """The least Hamming distance over the query's flips and turns, where the hash offers them."""

    def bits(file: Path) -> np.ndarray:
        image = Image.open(file)
        image.draft("RGB", (256, 256))
        if kind == "pdq":
            import pdqhash

            return np.array(pdqhash.compute_dihedral(np.asarray(image.convert("RGB")))[0], dtype=bool)
        import imagehash

        mirrored = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        return np.stack([imagehash.phash(view).hash.flatten() for view in (image, mirrored)])

    with forked(bits, threads) as hash_map:
        known, asked = np.stack(hash_map(references))[:, 0], hash_map(queries)
    for query, views in enumerate(asked):
        distances = (views[:, None] != known).sum(2).min(0)
        yield from ((query, image, -distances[image]) for image in np.argsort(distances)[:TOP])


def _grey(file: Path) -> np.ndarray:
    grey = cv2.imread(str(file), cv2.IMREAD_GRAYSCALE)
    factor = MAX_SIDE / max(grey.shape)
    return cv2.resize(grey, None, fx=factor, fy=factor, interpolation=cv2.INTER_AREA) if factor < 1 else grey


def _keypoints(grey: np.ndarray) -> Keypoints:
    points, rows = cv2.SIFT_create(KEYPOINTS).detectAndCompute(grey, None)
    if rows is None:
        return np.zeros((0, 2), np.float32), np.zeros((0, 128), np.float32)
    return cv2.KeyPoint_convert(points), np.sqrt(rows / rows.sum(1, keepdims=True).clip(min=1))


def _inliers(query: Keypoints, image: Keypoints) -> int:
    import faiss

    if min(len(query[0]), len(image[0])) < 4:
        return 0
    distances, nearest = faiss.knn(query[1], image[1], 2)
    kept = np.flatnonzero(distances[:, 0] < RATIO**2 * distances[:, 1])
    kept = kept[np.unique(nearest[kept, 0], return_index=True)[1]]  # many matches to one point fit anything
    if len(kept) < 6:
        return 0
    homography, mask = cv2.findHomography(
        query[0][kept], image[0][nearest[kept, 0]], cv2.USAC_FAST, TOLERANCE
    )
    return 0 if homography is None else int(mask.sum())


def main() -> None:
    kind, *folders, threads = sys.argv[1:]
    references, queries = (sorted(Path(folder).glob("*.jpg")) for folder in folders)
    arguments = references, queries, int(threads)
    found = by_sift(*arguments) if kind == "sift" else by_hash(kind, *arguments)
    rows = [(queries[query].name, references[image].name, score) for query, image, score in found]
    csv.writer(sys.stdout).writerows([("query", "image", "score"), *rows])


if __name__ == "__main__":
    main()
