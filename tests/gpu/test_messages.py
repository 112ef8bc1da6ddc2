"""Messages between ranks with a card at each end: the stand-in, and a queue in place of NCCL."""

from collections import deque
from types import SimpleNamespace

import pytest
import torch
from card_cases import collect, extract, methods
from mock_card import CUDA, mock_card

from tensorret.core import parcels, ranks


@pytest.fixture
def sent(monkeypatch):
    """The size of each tensor that was sent."""
    queue, sizes = deque(), []

    def send(tensor, rank):
        assert tensor.is_cuda and tensor.is_contiguous()
        queue.append(tensor.clone())
        sizes.append(len(tensor))

    def receive(tensor, rank):
        assert tensor.is_cuda and tensor.shape == queue[0].shape
        tensor.copy_(queue.popleft())

    nccl = SimpleNamespace(
        get_backend=lambda: "nccl",
        send=send,
        recv=receive,
        send_object_list=lambda values, rank: queue.append(values),
        recv_object_list=lambda values, rank: values.__setitem__(slice(None), queue.popleft()),
    )
    monkeypatch.setattr(ranks, "distributed", nccl)
    monkeypatch.setattr(ranks, "PIECE_BYTES", 10_000)
    return sizes


@methods("bovw_sift", "copy", "instance_deep", "gist_aligned")
def test_a_collection_arrives_on_the_card_and_answers_alike(method, images, queries, sent):
    features, asked = extract(method, images), extract(method, queries)
    with mock_card():
        collection, asked = collect(method, images, features, CUDA), asked.to(CUDA)
        expected = collection.search(asked, None).to("cpu")
        ranks._send(1, parcels.pack((collection._essentials(), asked), 1))
        replica, arrived = parcels.unpack(ranks._receive(0)[0])
        assert replica.keys.device == arrived["region"].values.device == replica.device == CUDA
        found = replica.search(arrived, None).to("cpu")
    torch.testing.assert_close(vars(found), vars(expected), rtol=0, atol=0, equal_nan=True)
    assert max(sent) == 10_000
    assert ("sift" in replica.segments[0].features) == (method.name == "bovw_sift")
