"""Walking inverted files in Numba, one query a task."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic
from numpy import ndarray
from torch import Tensor

from tensorret.core.features import Tensors
from tensorret.core.ragged import Ragged
from tensorret.core.threads import parallel_ranges
from tensorret.ops.simd import kernel


def add_products(out: Tensor, file: Tensors, words: Ragged, weights: Tensor) -> None:
    _run(_products, out, file, words, weights.numpy(), file["values"].numpy())


def add_similarities(
    out: Tensor, file: Tensors, words: Ragged, weights: Tensor, codes: Tensor, table: Tensor
) -> None:
    halves = (rows.contiguous().numpy().view(np.uint64) for rows in (codes, file["values"]))
    _run(_similarities, out, file, words, weights.numpy(), *halves, table.numpy())


def _run(work: Callable[..., None], out: Tensor, file: Tensors, words: Ragged, *rest: ndarray) -> None:
    scores, offsets = out.numpy(), words.offsets.numpy()
    arrays = words.values.numpy(), file["starts"].numpy(), file["images"].numpy(), *rest
    parallel_ranges(lambda a, b: work(scores[a:b], offsets[a : b + 1], *arrays), len(out))


@intrinsic
def _popcount(typing: Any, value: Any) -> Any:
    return types.uint64(types.uint64), lambda context, builder, signature, values: builder.ctpop(values[0])


@kernel
def _products(
    out: ndarray,
    offsets: ndarray,
    words: ndarray,
    starts: ndarray,
    images: ndarray,
    weights: ndarray,
    values: ndarray,
) -> None:
    for query in range(len(out)):
        for entry in range(offsets[query], offsets[query + 1]):
            for at in range(np.uint64(starts[words[entry]]), np.uint64(starts[words[entry] + 1])):
                out[query, np.uint32(images[at])] += weights[entry] * values[at]


@kernel
def _similarities(
    out: ndarray,
    offsets: ndarray,
    words: ndarray,
    starts: ndarray,
    images: ndarray,
    weights: ndarray,
    codes: ndarray,
    values: ndarray,
    table: ndarray,
) -> None:
    for query in range(len(out)):
        for entry in range(offsets[query], offsets[query + 1]):
            low, high, weight = codes[entry, 0], codes[entry, 1], weights[entry]
            for at in range(np.uint64(starts[words[entry]]), np.uint64(starts[words[entry] + 1])):
                distance = _popcount(low ^ values[at, 0]) + _popcount(high ^ values[at, 1])
                out[query, np.uint32(images[at])] += weight * table[distance]
