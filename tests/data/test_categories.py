from collections import Counter

import pytest
from PIL import Image

from tensorret.core.errors import TensorretError
from tensorret.data.categories import category_of, load_categories


@pytest.fixture
def root(tmp_path):
    for category, count in {"a": 10, "b/deeper": 2, "c": 1, ".": 1}.items():
        (tmp_path / category).mkdir(parents=True, exist_ok=True)
        for i in range(count):
            Image.new("L", (2, 2)).save(tmp_path / category / f"{i}.png")
    return tmp_path


def test_a_split_takes_a_fifth_of_each_category_and_leaves_something_to_find(root):
    data = load_categories(root)
    queries = data.random_queries(0)
    assert Counter(map(category_of, queries)) == {"a": 2, "b": 1}
    assert queries == data.random_queries(0) != data.random_queries(1)
    benchmark = data.benchmark(queries, {})
    assert sorted([*benchmark.images, *queries]) == sorted(data.images)
    assert [len(query.truth.positives) for query in benchmark.queries] == [8, 8, 1]
    assert [skip.image for skip in benchmark.skipped] == ["0.png"]


def test_listed_queries_may_be_names_or_paths(root):
    (file := root / "q.txt").write_text(f"./a/3.png\n{root / 'b/deeper/0.png'}\n")
    assert load_categories(root).listed_queries(file) == ["a/3.png", "b/deeper/0.png"]


@pytest.mark.parametrize(
    ("text", "message"), [("a/30.png", "not an image"), ("", "some"), ("c/0.png", "leave")]
)
def test_a_mistaken_list_is_refused(root, text, message):
    (file := root / "q.txt").write_text(text)
    with pytest.raises(TensorretError, match=message):
        load_categories(root).listed_queries(file)


def test_a_flat_folder_is_told_the_layout(root):
    with pytest.raises(TensorretError, match="for each category"):
        load_categories(root / "a")
