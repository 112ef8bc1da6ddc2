import pytest
import torch

from tensorret.core.devices import in_batches, resolve_device
from tensorret.core.errors import TensorretError


def pretend_gpus(monkeypatch, count):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: count > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: count - 1)


@pytest.mark.parametrize(
    ("gpus", "name", "expected"),
    [(0, "auto", "cpu"), (2, "auto", "cuda:1"), (2, "cpu", "cpu"), (2, torch.device("cuda", 0), "cuda:0")],
)
def test_choosing_a_device(gpus, name, expected, monkeypatch):
    pretend_gpus(monkeypatch, gpus)
    assert resolve_device(name) == torch.device(expected)


@pytest.mark.parametrize(
    ("gpus", "name", "remedy"),
    [
        (0, "cuda", "device=cpu"),
        (2, "cuda:2", "cuda:0 to cuda:1"),
        (1, "gpu", "auto"),
        (1, "cuda:-1", "auto"),
    ],
)
def test_a_missing_device_is_an_error(gpus, name, remedy, monkeypatch):
    pretend_gpus(monkeypatch, gpus)
    with pytest.raises(TensorretError, match=remedy):
        resolve_device(name)


def fitting(limit):
    def work(part):
        if part.stop - part.start > limit:
            raise torch.OutOfMemoryError
        return list(range(part.start, part.stop))

    return work


def test_batches_halve_until_they_fit():
    assert list(in_batches(fitting(3), 7, 100)) == [[0, 1, 2], [3, 4, 5], [6]]
    assert list(in_batches(fitting(3), 2, 0)) == [[0], [1]]
    assert list(in_batches(fitting(3), 0, 5)) == []
    with pytest.raises(torch.OutOfMemoryError):
        list(in_batches(fitting(0), 7, 100))
