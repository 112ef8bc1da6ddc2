"""HOG patches for the carvings re-rankers: at foreground interest points, or on a fixed grid."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from tensorret.core.errors import TensorretError
from tensorret.core.features import Features, Picture
from tensorret.core.ragged import Ragged
from tensorret.core.stages import Extractor
from tensorret.core.threads import parallel_map
from tensorret.extract.foreground import CUT_SIDE, ROUNDS, SEED_BY, Foreground, SeedRule, segment
from tensorret.extract.hog import CELL, VALUES, hog, hog_patches
from tensorret.extract.resize import resized, scaled, squares

HARRIS_K = 0.04


@dataclass(frozen=True, kw_only=True)
class ForegroundPatches(Extractor):
    """Writes `patches`, [T, 124] float16 unit vectors, and `patch_boxes`, [T, 4] in original pixels.

    Attributes:
        scales: Of the picture at working size.
        points: How many of the strongest Harris corners to keep at each scale.
        segment: Keep to the foreground. Turn it off for pictures already cropped to their object.
        seed_by: How the superpixel that GrabCut starts from is chosen; `sum` is the paper's rule.
        rounds: Of GrabCut, at most.
        cut_side: The long side at which GrabCut runs; None for the working size.
    """

    max_side: int = 320
    scales: tuple[float, ...] = (0.5, 0.75, 1.0, 1.25)
    points: int = 100
    segment: bool = True
    seed_by: SeedRule = SEED_BY
    rounds: int = ROUNDS
    cut_side: int | None = CUT_SIDE

    def __post_init__(self) -> None:
        if min(self.scales, default=0) <= 0 or self.points < 1:
            raise TensorretError("Patches need one or more positive scales, and points of at least 1.")

    @property
    def colour(self) -> bool:
        return True

    @property
    def writes(self) -> tuple[str, ...]:
        return ("patches", "patch_boxes")

    def foreground(self, pixels: Tensor) -> Foreground:
        """The steps of segmenting [3, H, W] pixels with these settings."""
        return segment(pixels, seed_by=self.seed_by, rounds=self.rounds, cut_side=self.cut_side)

    def extract(self, pictures: Sequence[Picture], device: torch.device) -> Features:
        found = parallel_map(lambda picture: self._describe(picture, device), pictures)
        return Features(
            {name: Ragged.from_list([one[i] for one in found]) for i, name in enumerate(self.writes)}
        )

    def _describe(self, picture: Picture, device: torch.device) -> tuple[Tensor, Tensor]:
        pixels = picture.pixels.to(device)
        mask = self.foreground(pixels).mask.to(device) if self.segment else torch.ones_like(pixels[0])
        origin, end = torch.tensor(picture.region, dtype=torch.float32, device=device).view(2, 2)
        patches, boxes = [torch.zeros(0, 4 * VALUES, device=device)], [torch.zeros(0, 4, device=device)]
        for scale in self.scales:
            image = scaled(pixels, scale)
            grid = hog_patches(hog(image[None])[0])
            if not grid.numel():
                continue
            inside = resized(mask[None], *image.shape[1:])[0] > 0.5
            strength = _by_patch(harris_corners(image.mean(dim=0)) * inside, *grid.shape[:2]).flatten()
            places = strength.argsort(descending=True, stable=True)[: self.points]
            places = places[strength[places] > 0]
            corners = (torch.stack([places % grid.shape[1], places // grid.shape[1]], dim=1) + 1) * CELL
            pixel = (end - origin) / torch.tensor([image.shape[2], image.shape[1]], device=device)
            patches.append(grid.flatten(0, 1)[places])
            boxes.append((torch.stack([corners, corners + 2 * CELL], dim=1) * pixel + origin).flatten(1))
        return torch.cat(patches).half(), torch.cat(boxes)


@dataclass(frozen=True, kw_only=True)
class HogGrid(Extractor):
    """Writes `hog_grid`: one [2, cells, cells, 31] float16 row, for the picture and its mirror image.

    Attributes:
        cells: Across the picture, which is stretched to a square.
        cell_size: In pixels of that square.
    """

    max_side: int = 320
    cells: int = 10
    cell_size: int = 16

    def __post_init__(self) -> None:
        if min(self.cells, self.cell_size) < 1:
            raise TensorretError("The HOG grid's cells and cell_size must be at least 1.")

    @property
    def colour(self) -> bool:
        return True

    @property
    def writes(self) -> tuple[str, ...]:
        return ("hog_grid",)

    def extract(self, pictures: Sequence[Picture], device: torch.device) -> Features:
        # Rounded, or the specks that a resize leaves in a flat area would be normalised into texture.
        images = squares(pictures, (self.cells + 2) * self.cell_size, device).round_()
        views = [hog(view, self.cell_size) for view in (images, images.flip(3))]
        return Features({"hog_grid": Ragged.one_each(torch.stack(views, dim=1).half())})


def harris_corners(grey: Tensor) -> Tensor:
    """[H, W] Harris response at its local maxima, and zero elsewhere."""
    dy, dx = torch.gradient(grey.round())
    moments = F.pad(torch.stack([dx * dx, dy * dy, dx * dy]), (2, 2, 2, 2))
    for _ in range(4):  # a binomial window of five pixels
        moments = moments[:, 1:] + moments[:, :-1]
        moments = moments[:, :, 1:] + moments[:, :, :-1]
    xx, yy, xy = moments
    response = (xx * yy - xy * xy - HARRIS_K * (xx + yy) ** 2).clamp(min=0)
    around = F.pad(response, (1, 1, 1, 1))
    around = around[:-2].maximum(around[1:-1]).maximum(around[2:])
    return response * (response == around[:, :-2].maximum(around[:, 1:-1]).maximum(around[:, 2:]))


def _by_patch(values: Tensor, rows: int, columns: int) -> Tensor:
    """The largest of the [H, W] values whose nearest patch centre is each of [rows, columns]."""
    start = 2 * CELL - CELL // 2  # the first patch is centred two cells in
    return F.max_pool2d(values[None, start:, start:], CELL)[0, :rows, :columns]
