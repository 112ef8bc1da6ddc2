"""Ground truth as each benchmark publishes it."""

import pickle
from fractions import Fraction

import numpy as np
import pytest
from PIL import Image

from tensorret.core.errors import TensorretError
from tensorret.data.benchmarks import Truth, load_holidays, load_oxford, load_revisited, load_scenes
from tensorret.data.pickles import read_plain_pickle


def images(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8)).save(root / name)


def ground_truth(folder, **texts):
    folder.mkdir()
    for kind, text in texts.items():
        (folder / f"tower_1_{kind}.txt").write_bytes(text.encode())


@pytest.mark.parametrize(
    ("folder", "query", "good"),
    [
        ("", "oxc1_a 1.5 2 7 8\n", "a\nb\n"),
        ("paris/tower/", "a 1.5 2 7 8", "a\nb"),
        ("", "\ufeffoxc1_a\t1.5\t2\t7\t8\r\n\r\n", "\ufeffa\r\n\r\nimages\\b.jpg \r\n"),
        ("", "Query box\nimage;x1;y1;x2;y2\noxc1_a;1,5;2;7;8\n", "Image\na\nb\n"),
        ("", "oxc1_a,1.5,2,7,8\n", "a\nb\n"),
    ],
)
def test_oxford_and_paris(tmp_path, folder, query, good):
    images(tmp_path / "images" / folder, "a.jpg", "b.jpg", "c.jpg", "d.jpg", "tower_9.jpg")
    ground_truth(tmp_path / "gt", query=query, good=good, ok="c\nabsent\n", junk="d\n")
    benchmark = load_oxford(tmp_path)
    (only,) = benchmark.queries
    assert len(benchmark.images) == 5
    assert (only.name, only.box, only.left_out) == ("tower_1", (1.5, 2, 7, 8), None)
    assert only.path == tmp_path / "images" / folder / "a.jpg"
    assert only.truth == Truth({f"{folder}{n}.jpg" for n in "abc"} | {"absent"}, {f"{folder}d.jpg"})


def test_mistakes_in_an_oxford_folder(tmp_path):
    with pytest.raises(TensorretError, match="no ground truth"):
        load_oxford(tmp_path)
    ground_truth(tmp_path / "gt", query="a 1 2 3", good="", ok="", junk="")
    with pytest.raises(TensorretError, match="holds no images"):
        load_oxford(tmp_path)
    images(tmp_path, "images/a.jpg")
    with pytest.raises(TensorretError, match=r"tower_1_query\.txt.*x1 y1 x2 y2"):
        load_oxford(tmp_path)
    (tmp_path / "gt/tower_1_ok.txt").write_text("\nThe fair ones\na\n")
    with pytest.raises(TensorretError, match=r"tower_1_ok\.txt, line 2"):
        load_oxford(tmp_path)


def test_real_oxford_ground_truth(shared_data):
    benchmark = load_oxford(shared_data / "oxford-dev")
    assert (len(benchmark.images), len(benchmark.queries)) == (636, 30)
    assert all(q.path.name in q.truth.positives <= benchmark.images.keys() for q in benchmark.queries)


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize("form", [list, np.array, lambda values: list(np.array(values))])
def test_revisited(tmp_path, form, protocol):
    images(tmp_path / "jpg", "q.jpg", "a.jpg", "b.jpg", "c.jpg", "unlisted.jpg")
    entry = {
        "bbx": form([1.5, 2, 7, 8]),
        "easy": form([2]),
        "hard": form([0]),
        "junk": form([1]),
        "x": form([]),
    }
    content = {"imlist": ["c", "b", "a"], "qimlist": ["q"], "gnd": [entry]}
    (tmp_path / "gnd_roxford5k.pkl").write_bytes(pickle.dumps(content, protocol))
    benchmark = load_revisited(tmp_path, "roxford5k")
    (query,) = benchmark.queries
    assert list(benchmark.images) == ["a.jpg", "b.jpg", "c.jpg"]
    assert (query.path.name, query.box) == ("q.jpg", (1.5, 2, 7, 8))
    assert query.truth == Truth({"a.jpg", "c.jpg"}, {"b.jpg"})
    assert query.variants == {
        "hard": Truth({"c.jpg"}, {"a.jpg", "b.jpg"}),
        "easy": Truth({"a.jpg"}, {"b.jpg", "c.jpg"}),
    }


def test_a_pickle_runs_nothing(tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    for content in (Touch(), Fraction(1, 2), np.array([None])):
        (tmp_path / "a.pkl").write_bytes(pickle.dumps(content))
        with pytest.raises(TensorretError, match="not a pickle of plain data"):
            read_plain_pickle(tmp_path / "a.pkl")
    assert not (tmp_path / "touched").exists()


def test_holidays(tmp_path):
    images(tmp_path / "jpg", *(f"{n}.jpg" for n in (100000, 100001, 100002, 100100, 100101, "other")))
    found = [(q.name, q.left_out, q.truth.positives) for q in load_holidays(tmp_path).queries]
    assert found == [
        ("100000.jpg", "100000.jpg", {"100001.jpg", "100002.jpg"}),
        ("100100.jpg", "100100.jpg", {"100101.jpg"}),
    ]


def test_the_first_readable_image_of_a_scene_is_its_query(tmp_path):
    images(tmp_path, "a/1.jpg", "a/2.jpg", "a/deep/3.jpg", "b/2.jpg", "b/3.jpg", "lone/1.jpg", "loose.jpg")
    (tmp_path / "b/1.jpg").write_bytes(b"")
    benchmark = load_scenes(tmp_path)
    assert len(benchmark.images) == 8
    assert [query.name for query in benchmark.queries] == ["a/1.jpg", "b/2.jpg"]
    assert benchmark.queries[0].truth.positives == {"a/2.jpg", "a/deep/3.jpg"}
    with pytest.raises(TensorretError, match="a folder for each scene"):
        load_scenes(tmp_path / "lone")
