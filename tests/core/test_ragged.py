"""Ragged tensors against lists of lists."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorret.core.ragged import Ragged, rows_of

GROUPS = st.lists(st.lists(st.integers(0, 9), max_size=4), min_size=1, max_size=5)
quick = settings(max_examples=50, deadline=None, derandomize=True, database=None)


def ragged(groups):
    return Ragged.from_list([torch.tensor(group, dtype=torch.int64) for group in groups])


def listed(rows):
    return [rows[i].tolist() for i in range(len(rows))]


@quick
@given(GROUPS)
def test_views_of_the_groups(groups):
    rows = ragged(groups)
    assert listed(rows) == groups and rows[-1].tolist() == groups[-1]
    places = [(i, j) for i, group in enumerate(groups) for j in range(len(group))]
    assert list(zip(rows.owners().tolist(), rows.positions().tolist(), strict=True)) == places
    assert listed(Ragged.from_owners(rows.values, rows.owners(), len(groups))) == groups
    values, mask = rows.padded(-1)
    assert values.tolist() == [group + [-1] * (max(map(len, groups)) - len(group)) for group in groups]
    assert torch.equal(mask, values >= 0)


@quick
@given(GROUPS, GROUPS, st.lists(st.integers(0, 9), max_size=6))
def test_selecting_and_joining(groups, more, picks):
    rows, picks = ragged(groups), [pick % len(groups) for pick in picks]
    assert listed(rows.take(torch.tensor(picks, dtype=torch.int64))) == [groups[i] for i in picks]
    assert listed(rows.keep(rows.values > 4)) == [[v for v in group if v > 4] for group in groups]
    assert listed(Ragged.cat([rows, ragged(more)])) == groups + more


def test_rows_of_spans(device):
    starts, counts = torch.tensor([[7, 3, 0, 7], [2, 0, 3, 1]], device=device)
    assert rows_of(starts, counts).tolist() == [7, 8, 0, 1, 2, 7]


def test_no_groups_keep_the_shape_of_a_row(device):
    nothing = Ragged.one_each(torch.ones(2, 5, device=device)).take(torch.arange(0))
    assert len(nothing) == 0 and nothing.padded()[0].shape == (0, 0, 5)
