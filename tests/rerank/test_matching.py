"""The ratio test against a loop over pairs and rows."""

import numpy as np
import pytest
import torch
from backends import backend  # noqa: F401
from scenes import made_up, random_bytes
from scipy.spatial.distance import cdist

from tensorret.rerank.matching import MatchCount, match

pytestmark = pytest.mark.usefixtures("backend")


def expected(query, image, ratio, one_to_one):
    """Query row, image row and ratio of each match."""
    if len(image) < 2:
        return []
    if query.shape[1] == 16:
        distances = np.bitwise_count(query[:, None] ^ image).sum(2)
    else:
        distances = cdist(query, image)
    found = []
    for row, line in enumerate(distances):
        best, second = line.argsort(kind="stable")[:2]
        if line[best] < ratio * line[second]:
            found.append((row, best, line[best] / line[second]))
    if one_to_one:
        winners = {m[1]: m for m in sorted(found, key=lambda m: (distances[m[:2]], m[0]), reverse=True)}
        return sorted(winners.values())
    return found


@pytest.mark.parametrize("one_to_one", [False, True])
@pytest.mark.parametrize(("field", "width"), [("bisift", 16), ("sift", 128)])
def test_ragged_pairs(field, width, one_to_one, device):
    random = np.random.default_rng(0)
    pool = random_bytes(random, 25, width)

    def noisy(count):
        spoilt = random.random((count, width)) < random.uniform(-0.2, 0.7, (count, 1))
        return np.where(spoilt, random_bytes(random, count, width), pool[random.integers(0, 25, count)])

    queries, images = [noisy(n) for n in (50, 0, 1, 35)], [noisy(n) for n in (0, 30, 1, 2, 40)]
    pairs = random.permutation([(q, i) for q in range(4) for i in range(5)])
    sides = [made_up(**{field: groups}).to(device) for groups in (queries, images)]
    first, second, on_device = sides[0][field], sides[1][field], torch.tensor(pairs, device=device)
    found = match(first, second, on_device, ratio=0.75, one_to_one=one_to_one)
    each = [expected(queries[q], images[i], 0.75, one_to_one) for q, i in pairs]
    rows = [
        (pair, row + int(first.offsets[q]), other + int(second.offsets[i]), ratio)
        for pair, (q, i) in enumerate(pairs)
        for row, other, ratio in each[pair]
    ]
    assert len(rows) > 30
    table = torch.stack([found.pairs, found.query_rows, found.image_rows, found.ratios], dim=1)
    np.testing.assert_allclose(table.cpu(), rows, atol=1e-5)
    scorer = MatchCount(field=field, ratio=0.75, one_to_one=one_to_one)
    assert scorer.score(*sides, on_device, {}).scores.tolist() == [len(matches) for matches in each]


@pytest.mark.parametrize(("nearest", "count"), [(7, 1), (8, 0), (10, 0)])
def test_the_ratio_is_strict_and_on_plain_distances(nearest, count):
    codes = np.packbits(np.arange(128) < np.array([[0], [nearest], [10]]), axis=1)
    vectors = np.pad(np.array([[0], [nearest], [10]], np.uint8), ((0, 0), (0, 127)))
    for field, rows in (("bisift", codes), ("sift", vectors)):
        sides = made_up(**{field: [rows[:1]]}), made_up(**{field: [rows[1:]]})
        assert MatchCount(field=field).score(*sides, torch.tensor([[0, 0]]), {}).scores.item() == count
