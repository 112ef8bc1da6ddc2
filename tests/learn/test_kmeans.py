"""Vocabularies against exact nearest neighbours and SciPy's k-means."""

import numpy as np
import pytest
import torch
from scenes import grey, picture
from scipy.cluster.vq import kmeans2, vq
from scipy.spatial.distance import cdist

from tensorret.extract.local import LocalFeatures
from tensorret.learn.kmeans import FLAT_WORDS, Vocabulary
from tensorret.ops.backend import use_backend

MANY = FLAT_WORDS + 76


@pytest.fixture(scope="module")
def rows(photos):
    pictures = [picture(grey(photos[name])) for name in ("astronaut", "coffee", "grass", "gravel")]
    return LocalFeatures(response="hessian").extract(pictures, torch.device("cpu"))["sift"].values


def error(rows, centres):
    return np.square(vq(np.float32(rows), np.float32(centres))[1]).mean()


@pytest.mark.filterwarnings("ignore:One of the clusters is empty")
@pytest.mark.parametrize("words", [50, MANY])
def test_words_fit_about_as_well_as_scipys(words, rows):
    vocabulary = Vocabulary.learn(rows, words)
    assert len(vocabulary.centres) == words
    assert (len(vocabulary.cells) > 1) == (words == MANY)
    theirs, _ = kmeans2(np.float32(rows), words, 6, minit="points", seed=0)
    assert error(rows, vocabulary.centres) < 1.03 * error(rows, theirs)


def test_a_small_vocabulary_finds_the_exact_two_nearest(rows):
    vocabulary = Vocabulary.learn(rows, 100)
    exact = cdist(rows[:500], vocabulary.centres, "sqeuclidean").argsort(1, kind="stable")
    np.testing.assert_array_equal(vocabulary.nearest(rows[:500], 2), exact[:, :2])


def test_a_large_vocabulary_mostly_finds_the_nearest(rows):
    vocabulary, fresh = Vocabulary.learn(rows[::2], MANY), rows[1::20]
    distances, found = cdist(fresh, vocabulary.centres, "sqeuclidean"), vocabulary.nearest(fresh, 3).numpy()
    assert (found[:, 0] == distances.argmin(1)).mean() > 0.8
    assert (np.diff(np.take_along_axis(distances, found, 1)) >= 0).all()
    assert all(len(set(words)) == 3 for words in found)
    everywhere = vocabulary.nearest(fresh, probes=len(vocabulary.cells))
    np.testing.assert_array_equal(everywhere[:, 0], distances.argmin(1))


def test_only_the_seed_changes_the_words(rows, device):
    rows = rows[:2500]
    with use_backend("torch"):
        expected = Vocabulary.learn(rows, MANY, seed=1)
    found = Vocabulary.learn(rows.to(device), MANY, seed=1)
    torch.testing.assert_close(vars(found), vars(expected), check_device=False)
    assert not torch.equal(Vocabulary.learn(rows, MANY, seed=2).centres, expected.centres)


@pytest.mark.parametrize(("count", "words"), [(0, 5), (1, 5), (2, 0), (3, 3), (MANY, 10**5), (2000, MANY)])
def test_too_few_or_equal_rows_still_give_words(count, words, rows):
    for given in (rows[:count], rows[:1].repeat(count, 1)):
        vocabulary = Vocabulary.learn(given, words)
        assert len(vocabulary.centres) == max(1, min(count, words))
        found = vocabulary.nearest(rows[-9:], 3)
        assert found.shape == (9, 3) and found.min() >= 0 and found.max() < len(vocabulary.centres)
        assert vocabulary.nearest(rows[:0], 3).shape == (0, 3)
