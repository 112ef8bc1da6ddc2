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
from tensorret.extract.hog import CELL, VALUES, cells_along, hog, hog_patches
from tensorret.extract.resize import scaled_size
from tensorret.extract.stacks import Stack, map_stacks, padded_area, squares
from tensorret.ops.padding import inside

HARRIS_K = 0.04
BYTES_PER_PIXEL = 256  # of working memory, at the largest scale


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
        size = round(BYTES_PER_PIXEL * padded_area(pictures) * max(1, *self.scales) ** 2)
        return Features.cat(map_stacks(self._describe, parallel_map(self._masked, pictures), device, size))

    def _masked(self, picture: Picture) -> Picture:
        """With its foreground as a fourth channel. Segmenting is the host's work, so it comes first."""
        pixels = picture.pixels.cpu()
        mask = self.foreground(pixels).mask if self.segment else torch.ones_like(pixels[0])
        return Picture(torch.cat([pixels, mask[None]]), picture.region)

    def _describe(self, stack: Stack) -> Features:
        stack = stack.cast(torch.float32)
        levels = (stack.resized([scaled_size(size, scale) for size in stack.sizes]) for scale in self.scales)
        found = zip(*map(self._at_corners, levels), strict=True)
        patches, boxes, kept = (torch.cat(parts, dim=1) for parts in found)
        rows = Ragged.from_counts(patches[kept].half(), kept.sum(dim=1))
        return Features({"patches": rows, "patch_boxes": rows.like(boxes[kept])})

    def _at_corners(self, stack: Stack) -> tuple[Tensor, Tensor, Tensor]:
        """At one scale: [B, K, 124] patches, strongest first, [B, K, 4] boxes, and [B, K] which exist."""
        image, sizes = stack.pixels[:, :3], stack.size_table()
        grid = hog_patches(hog(image, sizes=sizes))
        count, rows, columns, _ = grid.shape
        if not rows * columns:
            nothing = image.new_zeros(count, 0, dtype=torch.bool)
            return image.new_zeros(count, 0, 4 * VALUES), image.new_zeros(count, 0, 4), nothing
        # A patch stays a cell away from the edge, so no corner that counts has seen the padding.
        strength = _by_patch(harris_corners(image.mean(dim=1)) * (stack.pixels[:, 3] > 0.5), rows, columns)
        strength = (strength * inside(cells_along(sizes) - 3, rows, columns)).flatten(1)
        strength, places = (part[:, : self.points] for part in strength.sort(descending=True, stable=True))
        corners = (torch.stack([places % columns, places // columns], dim=2) + 1) * CELL
        origin, end = stack.region_table().view(count, 2, 1, 1, 2).unbind(1)
        pixel = (end - origin) / sizes[:, None, None]
        boxes = torch.stack([corners, corners + 2 * CELL], dim=2) * pixel + origin
        return grid.flatten(1, 2).take_along_dim(places[..., None], dim=1), boxes.flatten(2), strength > 0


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
        images = squares(pictures, (self.cells + 2) * self.cell_size, device, torch.float32).round_()
        views = [hog(view, self.cell_size) for view in (images, images.flip(3))]
        return Features({"hog_grid": Ragged.one_each(torch.stack(views, dim=1).half())})


def harris_corners(grey: Tensor) -> Tensor:
    """[B, H, W] Harris response at its local maxima, and zero elsewhere."""
    dy, dx = torch.gradient(grey.round(), dim=(1, 2))
    moments = F.pad(torch.stack([dx * dx, dy * dy, dx * dy]), (2, 2, 2, 2))
    for _ in range(4):  # a binomial window of five pixels
        moments = moments[:, :, 1:] + moments[:, :, :-1]
        moments = moments[..., 1:] + moments[..., :-1]
    xx, yy, xy = moments
    response = (xx * yy - xy * xy - HARRIS_K * (xx + yy) ** 2).clamp(min=0)
    around = F.pad(response, (1, 1, 1, 1))
    around = around[:, :-2].maximum(around[:, 1:-1]).maximum(around[:, 2:])
    return response * (response == around[..., :-2].maximum(around[..., 1:-1]).maximum(around[..., 2:]))


def _by_patch(values: Tensor, rows: int, columns: int) -> Tensor:
    """The largest of the [B, H, W] values whose nearest patch centre is each of [B, rows, columns]."""
    start = 2 * CELL - CELL // 2  # the first patch is centred two cells in
    return F.max_pool2d(values[:, start:, start:], CELL)[:, :rows, :columns]
