import pytest
import torch

from tensorret.learn.lmnn import learn_lmnn, lmnn_loss


def test_the_loss_equals_the_sum_over_triples():
    points, labels = torch.randn(8, 3, generator=torch.Generator().manual_seed(0)), torch.arange(8) % 2
    targets = (torch.arange(8)[:, None] + torch.tensor([2, 4])) % 8
    squares, expected = torch.cdist(points, points) ** 2, 0.0
    for i in range(8):
        for j in targets[i]:
            impostors = [k for k in range(8) if labels[k] != labels[i]]
            expected += squares[i, j] + sum(max(0, 1 + squares[i, j] - squares[i, k]) for k in impostors)
    loss = lmnn_loss(points, labels[:, None] == labels, targets, torch.ones(8, 2, dtype=torch.bool))
    assert float(loss) == pytest.approx(float(expected), rel=1e-5)


def test_learns_to_ignore_loud_noise_even_with_a_class_of_one(device):
    generator = torch.Generator().manual_seed(0)
    labels = torch.cat([torch.arange(60) % 3, torch.tensor([3])])
    points = torch.randn(61, 5, generator=generator) * torch.tensor([0.1, 5, 5, 5, 5])
    points[:, 0] += labels

    def accuracy(mapped):
        nearest = torch.cdist(mapped, mapped).fill_diagonal_(torch.inf).argmin(dim=1)
        return float((labels[nearest] == labels).float().mean())

    mapping, _ = learn_lmnn(points.to(device), labels.to(device))
    assert accuracy(points) < 0.6
    assert accuracy(points @ mapping.cpu()) > 0.95
