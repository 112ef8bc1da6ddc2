import numpy as np
import pytest
import torch

from tensorret.core.ranking import Ranking, lookup


@pytest.fixture
def ranking():
    """Three queries, the second with no results."""
    ids = torch.tensor([5, 6, 7, 8, 6, 5])
    return Ranking(ids, torch.tensor([9.0, 8, 7, 6, 2, 1]), torch.tensor([0, 4, 4, 6]), {"tag": 10 * ids})


@pytest.mark.parametrize("top", [None, 0, 1, 7, 99])
def test_scores_sort_downwards_and_ties_by_id(top, device):
    values = np.array([-np.inf, -2.5, -1e-30, -0.0, 0.0, 1e-30, 1, 1 + 2**-23, np.inf], np.float32)
    scores = np.random.default_rng(0).choice(values, (5, 40))
    order = np.argsort(-scores, axis=1, kind="stable")[:, :top]
    found = Ranking.from_scores(torch.tensor(scores, device=device), top)
    assert len(found) == 5 and found.ids.tolist() == order.ravel().tolist()
    assert found.scores.tolist() == np.take_along_axis(scores, order, 1).ravel().tolist()


def test_rescored_results_lead_whatever_their_scale_and_ties_stay(ranking):
    rows = torch.tensor([2, 5, 0, 1])
    new = ranking.rescored(rows, torch.tensor([0.5, -3, 0, 0]), {"ok": rows > 0, "size": rows.float()})
    assert new.ids.tolist() == [7, 5, 6, 8, 5, 6]
    assert new.scores.tolist() == [0.5, 0, 0, 6, -3, 2]
    assert torch.equal(new.evidence["tag"], 10 * new.ids)
    assert new.evidence["ok"].tolist() == [True, False, True, False, True, False]
    assert new.evidence["size"].nan_to_num(-1).tolist() == [2, 0, 1, -1, 5, -1]


def test_cutting_and_joining(ranking):
    both = Ranking.cat([ranking.top(1), ranking.keep(ranking.ids > 5)])
    assert both.pairs().tolist() == [[0, 5], [2, 6], [3, 6], [3, 7], [3, 8], [5, 6]]
    assert len(both) == 6 and torch.equal(both.evidence["tag"], 10 * both.ids)


def test_evidence_follows_the_pair(ranking):
    later = Ranking.from_dense(torch.tensor([[8, 1], [5, 6], [7, 5]]), torch.zeros(3, 2))
    assert later.with_evidence_of(ranking).evidence["tag"].tolist() == [80, 0, 0, 0, 0, 50]


def test_lookup():
    wanted = torch.tensor([[4, 99], [-1, 9]])
    assert lookup(torch.tensor([9, 2, 4]), wanted).tolist() == [[2, -1], [-1, 0]]
    assert (lookup(torch.arange(0), wanted) == -1).all()
