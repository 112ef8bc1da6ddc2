"""Graph-based visual saliency (Harel, Koch and Perona)."""

import functools
import math

import torch
from torch import Tensor
from torch.nn import functional as F

from tensorret.extract.resize import resized, scaled

MAP_SIDE = 32
LEVELS = (4, 2, 1)  # the pyramid's long sides, in multiples of the map's
ACTIVATION_REACH = 0.15  # in mean sides of the map
NORMALISATION_REACH = 0.06
BLUR = 0.02
GABOR_RADIUS = 4


def saliency(image: Tensor) -> Tensor:
    """Turn [3, H, W] pixels on a scale of 0 to 255 into [H, W] from 0 to 1. A blank image is all ones."""
    levels = [scaled(image, level * MAP_SIDE / max(image.shape[1:])) / 255 for level in LEVELS]
    height, width = levels[-1].shape[1:]
    maps = torch.stack([resized(_feature_maps(level), height, width) for level in levels], dim=1).flatten(2)
    # Rounding leaves a blank map with specks, which the graph would make salient.
    maps = maps * (maps.amax(dim=2, keepdim=True) - maps.amin(dim=2, keepdim=True) > 1e-4)
    activations = activation(maps.flatten(0, 1), nearness(height, width, ACTIVATION_REACH, image.device))
    peaks = normalisation(activations, nearness(height, width, NORMALISATION_REACH, image.device))
    groups = peaks.unflatten(0, maps.shape[:2]).sum(dim=1).split([2, 1, 4])
    blur = F.normalize(nearness(height, width, BLUR, image.device), p=1, dim=0)
    master = torch.stack([group.mean(dim=0) for group in groups]).sum(dim=0) @ blur
    master = resized(master.view(1, height, width), *image.shape[1:])[0]
    master = master - master.min()
    return torch.where(master.max() > 0, master / master.max(), 1)


def nearness(height: int, width: int, reach: float, device: torch.device) -> Tensor:
    """[N, N] Gaussian of the distance between any two of a map's N places."""

    def along(count: int) -> Tensor:
        places = torch.arange(count, device=device) / (reach * (height + width) / 2)
        gains = torch.exp(-((places[:, None] - places) ** 2) / 2)
        return gains.where(gains > 1e-12, 0)  # denormal products are very slow

    return torch.kron(along(height), along(width))


def activation(maps: Tensor, near: Tensor) -> Tensor:
    """Where a random walk dwells whose edges weigh |Mi - Mj| × nearness, for each of [B, N] maps.

    The weights are symmetric, so the equilibrium is each node's share of their sum.
    """
    return F.normalize(torch.stack([(m[:, None] - m).abs_().mul_(near).sum(dim=1) for m in maps]), p=1)


def normalisation(maps: Tensor, near: Tensor) -> Tensor:
    """Where a walk dwells whose edge into j weighs Mj × nearness. It is reversible too."""
    return F.normalize(maps * (maps @ near), p=1)


def _feature_maps(image: Tensor) -> Tensor:
    """[7, H, W]: two colour opponencies, the intensity and four orientations."""
    red, green, blue = image
    brightest = image.amax(dim=0).clamp(min=0.1)  # hue is noise in the dark
    intensity = image.mean(dim=0, keepdim=True)
    padded = F.pad(intensity, (GABOR_RADIUS,) * 4, mode="replicate")
    orientations = F.conv2d(padded, _gabors(image.device)).abs().unflatten(0, (2, -1)).sum(dim=0)
    colours = torch.stack([red - green, blue - torch.minimum(red, green)]) / brightest
    return torch.cat([colours, intensity, orientations])


@functools.cache
def _gabors(device: torch.device) -> Tensor:
    """[8, 1, K, K]: four even filters, then four odd ones, with no response to a constant."""
    x = torch.arange(-GABOR_RADIUS, GABOR_RADIUS + 1, device=device)
    angles = torch.arange(4, device=device)[:, None, None] * math.pi / 4
    phase = 2 * (x * angles.cos() + x[:, None] * angles.sin())
    filters = torch.cat([phase.cos(), phase.sin()]) * torch.exp(-(x**2 + x[:, None] ** 2) / 8)
    filters = filters - filters.mean(dim=(1, 2), keepdim=True)
    return (filters / filters.norm(dim=(1, 2), keepdim=True))[:, None]
