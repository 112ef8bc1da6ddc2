"""Patch measurements in Numba. A patch lives in a few kilobytes of scratch and is never stored."""

import math
from collections.abc import Callable

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from tensorret.core.threads import parallel_ranges
from tensorret.ops import patches
from tensorret.ops.patches import (
    BINS,
    BYTE_SCALE,
    CELLS,
    CLIP,
    CONVERGED,
    DIRECTIONS,
    MAX_ELONGATION,
    MAX_ITERATIONS,
    PATCH,
    WINDOW,
)
from tensorret.ops.simd import (
    LANES,
    Vector,
    absolute,
    floats,
    gather_squares,
    inline,
    ints,
    kernel,
    load,
    maximum,
    minimum,
    sqrt,
    store,
    total,
    where,
)

SPAN = 3 * LANES  # columns of a SIFT patch, padded to whole vectors
GRAIN = 128


def _grid(side: int) -> ndarray:
    """[2, N] x and y of a patch's pixels in reading order, padded to whole vectors."""
    y, x = np.mgrid[:side, :side].reshape(2, -1) - (side - 1) / 2
    return np.pad(np.stack([x, y]), ((0, 0), (0, -side * side % LANES))).astype(np.float32)


_CPU = torch.device("cpu")
_WINDOW_TABLES = _grid(WINDOW), np.pad(patches.window_weights(_CPU).numpy(), 1)
_SIFT_TABLES = _grid(PATCH), np.pad(patches.cell_weights(_CPU).numpy(), ((0, 0), (0, SPAN - PATCH + 2)))


def adapt_shapes(data: Tensor, planes: Tensor, frames: Tensor) -> tuple[Tensor, Tensor]:
    shapes, converged = torch.empty(len(frames), 2, 2), torch.empty(len(frames), dtype=torch.bool)
    _run(_adapt, _WINDOW_TABLES, data, planes, frames, shapes, converged)
    return shapes, converged


def orientations(data: Tensor, planes: Tensor, frames: Tensor) -> Tensor:
    angles = torch.empty(len(frames))
    _run(_orient, _WINDOW_TABLES, data, planes, frames, angles)
    return angles


def describe(data: Tensor, planes: Tensor, frames: Tensor) -> Tensor:
    sift = torch.empty(len(frames), CELLS * CELLS * BINS, dtype=torch.uint8)
    _run(_describe, _SIFT_TABLES, data, planes, frames, sift)
    return sift


def _run(work: Callable[..., None], tables: tuple[ndarray, ndarray], data: Tensor, *rows: Tensor) -> None:
    arrays = [tensor.contiguous().numpy() for tensor in rows]
    parallel_ranges(lambda a, b: work(*tables, data.numpy(), *(x[a:b] for x in arrays)), len(rows[0]), GRAIN)


@inline
def _sample(data: ndarray, planes: ndarray, frames: ndarray, row: int, grid: ndarray, patch: ndarray) -> None:
    start, stride, width, height = planes[row, 0], planes[row, 1], planes[row, 2], planes[row, 3]
    xu, xv, x0 = frames[row, 0, 0], frames[row, 0, 1], frames[row, 0, 2]
    yu, yv, y0 = frames[row, 1, 0], frames[row, 1, 1], frames[row, 1, 2]
    count = grid.shape[1]
    for at in range(0, count, LANES):
        u, v = load(grid, at), load(grid, count + at)
        x = minimum(maximum(u * xu + (v * xv + x0), 0), width - 1)
        y = minimum(maximum(u * yu + (v * yv + y0), 0), height - 1)
        left, top = minimum(ints(x), width - 2), minimum(ints(y), height - 2)
        index, x, y = top * stride + left, x - floats(left), y - floats(top)
        a, b, c, d = gather_squares(data, start, stride, index)
        upper, lower = a + (b - a) * x, c + (d - c) * x
        store(patch, at, upper + (lower - upper) * y)


@inline
def _gradient(patch: ndarray, at: int, side: int) -> tuple[Vector, Vector]:
    return load(patch, at + 1) - load(patch, at - 1), load(patch, at + side) - load(patch, at - side)


@inline
def _turns(dx: Vector, dy: Vector) -> Vector:
    """atan2 in turns from 0 to 1, by a polynomial that is good to 2e-6 of a turn."""
    x, y = absolute(dx), absolute(dy)
    ratio = minimum(x, y) / maximum(maximum(x, y), 1e-30)
    square = ratio * ratio
    series = (((square * 0.0208351 - 0.085133) * square + 0.180141) * square - 0.3302995) * square + 0.999866
    turns = series * ratio * (1 / math.tau)
    turns = where(y > x, 0.25 - turns, turns)
    turns = where(dx < 0, 0.5 - turns, turns)
    return where(dy < 0, 1 - turns, turns)


@kernel
def _adapt(
    grid: ndarray,
    weights: ndarray,
    data: ndarray,
    planes: ndarray,
    frames: ndarray,
    shapes: ndarray,
    good: ndarray,
) -> None:
    patch, shaped = np.zeros(grid.shape[1], np.float32), frames.copy()
    for row in range(len(frames)):
        a, c, d = 1.0, 0.0, 1.0
        good[row] = False
        for _ in range(MAX_ITERATIONS):
            for axis in range(2):
                shaped[row, axis, 0] = frames[row, axis, 0] * a + frames[row, axis, 1] * c
                shaped[row, axis, 1] = frames[row, axis, 1] * d
            _sample(data, planes, shaped, row, grid, patch)
            sum_xx = sum_xy = sum_yy = floats(0)
            for at in range(WINDOW, WINDOW * (WINDOW - 1), LANES):
                (dx, dy), weight = _gradient(patch, at, WINDOW), load(weights, at)
                sum_xx += dx * weight * dx
                sum_xy += dx * weight * dy
                sum_yy += dy * weight * dy
            xx, xy, yy = total(sum_xx), total(sum_xy), total(sum_yy)
            root = np.sqrt(xx * yy - xy * xy)
            if (xx + yy) / root < math.sqrt(CONVERGED) + 1 / math.sqrt(CONVERGED):
                good[row] = True
                break
            wide = np.sqrt(yy / root)
            step = a * wide, c * wide - d * xy / root / wide, d / wide
            if not step[0] ** 2 + step[1] ** 2 + step[2] ** 2 < MAX_ELONGATION + 1 / MAX_ELONGATION:
                break
            a, c, d = step
        shapes[row, 0, 0], shapes[row, 0, 1], shapes[row, 1, 0], shapes[row, 1, 1] = a, 0, c, d


@kernel
def _orient(
    grid: ndarray, weights: ndarray, data: ndarray, planes: ndarray, frames: ndarray, out: ndarray
) -> None:
    patch = np.zeros(grid.shape[1], np.float32)
    bins, shares = np.zeros(len(patch), np.int32), np.zeros((2, len(patch)), np.float32)
    histogram = np.zeros(DIRECTIONS + 2, np.float32)
    for row in range(len(frames)):
        _sample(data, planes, frames, row, grid, patch)
        for at in range(WINDOW, WINDOW * (WINDOW - 1), LANES):
            dx, dy = _gradient(patch, at, WINDOW)
            votes, angle = sqrt(dx * dx + dy * dy) * load(weights, at), _turns(dx, dy) * DIRECTIONS
            upper = votes * (angle - floats(ints(angle)))
            store(bins, at, ints(angle))
            store(shares, at, votes - upper)
            store(shares, len(patch) + at, upper)
        histogram[:] = 0
        for at in range(WINDOW, WINDOW * (WINDOW - 1)):
            histogram[np.uint32(bins[at])] += shares[0, at]
            histogram[np.uint32(bins[at] + 1)] += shares[1, at]
        histogram[0] += histogram[DIRECTIONS]
        histogram[1] += histogram[DIRECTIONS + 1]
        for _ in range(4):
            histogram[DIRECTIONS], before = histogram[0], histogram[DIRECTIONS - 1]
            for at in range(DIRECTIONS):
                before, histogram[at] = histogram[at], before + histogram[at] + histogram[at + 1]
        best = np.argmax(histogram[:DIRECTIONS])
        before, after = histogram[(best - 1) % DIRECTIONS], histogram[(best + 1) % DIRECTIONS]
        vertex = 0.5 * (after - before) / max(2 * histogram[best] - before - after, 1e-12)
        out[row] = (best + vertex) * (math.tau / DIRECTIONS)


@inline
def _unit_scale(values: ndarray) -> float:
    squares = floats(0)
    for at in range(0, len(values), LANES):
        squares += load(values, at) * load(values, at)
    return 1 / max(np.sqrt(total(squares)), 1e-12)


@kernel
def _describe(
    grid: ndarray, cells: ndarray, data: ndarray, planes: ndarray, frames: ndarray, out: ndarray
) -> None:
    rows = PATCH - 2
    patch = np.zeros(grid.shape[1] + SPAN, np.float32)
    lengths, angles = np.empty(rows * SPAN, np.float32), np.empty(rows * SPAN, np.float32)
    pooled, histogram = np.empty(CELLS * SPAN, np.float32), np.empty(CELLS * CELLS * BINS, np.float32)
    for row in range(len(frames)):
        _sample(data, planes, frames, row, grid, patch)
        for y in range(rows):
            for x in range(0, SPAN, LANES):
                dx, dy = _gradient(patch, (y + 1) * PATCH + x + 1, PATCH)
                store(lengths, y * SPAN + x, sqrt(dx * dx + dy * dy))
                store(angles, y * SPAN + x, _turns(dx, dy) * BINS)
        for direction in range(BINS):
            for x in range(0, SPAN, LANES):
                s0 = s1 = s2 = s3 = floats(0)
                for y in range(rows):
                    # How far the angle is from the opposite direction, which needs no wrapping.
                    away = absolute(absolute(load(angles, y * SPAN + x) - direction) - BINS / 2)
                    votes = maximum(away - (BINS / 2 - 1), 0) * load(lengths, y * SPAN + x)
                    s0, s1 = s0 + votes * cells[0, y], s1 + votes * cells[1, y]
                    s2, s3 = s2 + votes * cells[2, y], s3 + votes * cells[3, y]
                for cell, sums in enumerate((s0, s1, s2, s3)):
                    store(pooled, cell * SPAN + x, sums)
            for cell in range(CELLS * CELLS):
                sums = floats(0)
                for x in range(0, SPAN, LANES):
                    sums += load(pooled, cell // CELLS * SPAN + x) * load(cells, cell % CELLS * SPAN + x)
                histogram[cell * BINS + direction] = total(sums)
        scale = _unit_scale(histogram)
        for at in range(0, len(histogram), LANES):
            store(histogram, at, minimum(load(histogram, at) * scale, CLIP))
        factor = np.float32(_unit_scale(histogram) * BYTE_SCALE)
        for at in range(len(histogram)):
            out[row, at] = min(np.int32(histogram[at] * factor + np.float32(0.5)), 255)
