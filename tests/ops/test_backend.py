import pytest
import torch

from tensorret.core.errors import TensorretError
from tensorret.ops.backend import kernel_module, use_backend
from tensorret.ops.sums import cpu, sum_rows


def test_only_auto_reaches_a_kernel(monkeypatch):
    calls = []
    monkeypatch.setattr(cpu, "_add", lambda *arrays: calls.append(arrays))
    arguments = torch.ones(2, 128, dtype=torch.uint8), torch.zeros(2, 1, dtype=torch.int64), 1
    with use_backend("torch"):
        assert (sum_rows(*arguments) == 2).all() and not calls
    sum_rows(*arguments)
    assert len(calls) == 1


def test_a_misspelt_back_end_leaves_the_choice_alone():
    with pytest.raises(TensorretError, match="Did you mean torch"), use_backend("troch"):
        pass
    assert kernel_module(torch.device("cpu")) == "cpu"
