"""Figure 3's variants against SciPy, and the experiment's files."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist

from tensorret.core.errors import TensorretError
from tensorret.experiments import synthetic
from tensorret.experiments.run import Run


@pytest.mark.parametrize("queries", [1, 5])
@pytest.mark.parametrize("name", synthetic.VARIANTS)
def test_each_variant_finds_the_true_least_distance(name, queries, device, monkeypatch):
    monkeypatch.setitem(synthetic.BLOCK_BYTES, device.type, 512)  # several blocks, the last one short
    sift = np.random.default_rng(0).integers(256, size=(queries + 301, 128), dtype=np.uint8)
    sift[0], sift[-1] = 255, 0
    variant = synthetic.VARIANTS[name]
    # Between vectors of 0 and 1, the squared distance is Hamming's.
    rows = sift if variant.metric == "euclidean" else sift[:, :-1] >= sift[:, 1:]
    expected = cdist(rows[:queries], rows[queries:], "sqeuclidean").min(1)
    stored = variant.store(torch.from_numpy(sift).to(device))
    found = variant.nearest(*(part[:queries] for part in stored), *(part[queries:] for part in stored))
    assert found.tolist() == expected.tolist()


def test_it_tabulates_and_plots_every_variant_at_every_size(tmp_path, device):
    alone, batched = synthetic.run(Run([], tmp_path, device), sizes=[300, 1], queries=3)
    assert list(alone.columns[2:4]) == ["1", "300"]
    assert [row[1] for row in batched.rows] == [512, 128, 128, 16, 16]
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert list(metrics) == list(synthetic.VARIANTS)
    assert len(metrics["bisift_kernel"]["seconds_per_query_by_batch"]["3"]) == 2
    assert (tmp_path / "report.html").read_text().count("data:image/png") == 2


def test_a_variant_with_wrong_distances_gets_no_time(tmp_path, device, monkeypatch):
    right = synthetic.VARIANTS["bisift_lookup"]
    wrong = replace(right, nearest=lambda *sides: right.nearest(*sides) + 1)
    monkeypatch.setitem(synthetic.VARIANTS, "bisift_lookup", wrong)
    with pytest.raises(RuntimeError, match="lookup table finds other distances"):
        synthetic.run(Run([], tmp_path, device), sizes=[10], queries=1)


@pytest.mark.parametrize("settings", [{"sizes": []}, {"sizes": [0]}, {"sizes": [10**9]}, {"queries": 0}])
def test_impossible_settings_are_refused(tmp_path, device, settings):
    with pytest.raises(TensorretError, match="must be from 1"):
        synthetic.run(Run([], tmp_path, device), **settings)
