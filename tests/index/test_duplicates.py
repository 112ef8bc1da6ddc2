import pytest
import toy

from tensorret import Index, TensorretError


def groups_of(pictures, **stages):
    index = Index(method=toy.method(**stages))
    index.add(pictures | {f"other{number}": toy.photo(number) for number in range(100, 130)})
    return index.duplicates()


def names(groups):
    return [[member.image for member in group] for group in groups]


@pytest.fixture
def verified(monkeypatch):
    counts, score = [], toy.Overlap.score
    monkeypatch.setattr(toy.Overlap, "score", lambda *args: counts.append(len(args[3])) or score(*args))
    return counts


def test_copies_are_grouped_and_identical_ones_marked():
    blank = toy.picture([0] * 9)
    pictures = {
        "a": toy.photo(1),
        "b": toy.photo(1),
        "crop": toy.picture(toy.tiles(1)[4:]),
        "x": blank,
        "y": blank,
    }
    groups = groups_of(pictures | {"z": toy.picture([0] * 8)})
    assert [[(m.image, m.identical_to) for m in group] for group in groups] == [
        [("a", None), ("b", "a"), ("crop", None)],
        [("x", None), ("y", "x")],
    ]


def test_hundreds_of_identical_files_are_verified_once(verified):
    assert [len(group) for group in groups_of({f"{n}": toy.photo(1) for n in range(300)})] == [300]
    assert sum(verified) < 300


def test_a_big_group_of_tight_clusters_stays_whole_in_linear_work(verified):
    pictures = {
        f"{cluster}-{n}": toy.picture(toy.tiles(1) + toy.tiles(10 + cluster) + [900_000 + 20 * cluster + n])
        for cluster in range(10)
        for n in range(20)
    }
    assert names(groups_of(pictures)) == [sorted(pictures)]
    assert sum(verified) < 40 * len(pictures)


def test_a_collage_does_not_join_unrelated_photos():
    both = toy.tiles(1) + toy.tiles(2)
    pictures = {"a": toy.photo(1), "b": toy.photo(2), "c": toy.picture(both), "d": toy.picture(both[1:])}
    assert names(groups_of(pictures)) == [["a", "c", "d"], ["b", "c", "d"]]


def test_a_method_without_a_verdict_is_refused():
    with pytest.raises(TensorretError, match="method=copy"):
        groups_of({}, verify=None)
