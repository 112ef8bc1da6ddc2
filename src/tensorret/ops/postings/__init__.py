"""Sparse inverted files: for each word, the images that hold it, with a value for each.

An inverted file holds `starts` [K + 1] int32, and `images` [T] and `values` [T, ...] in the order of
the words. Scores are sums of integers, so they depend on neither the back end nor the order of addition.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from tensorret.core.devices import in_batches, memory_budget
from tensorret.core.features import Tensors
from tensorret.core.ragged import Ragged, offsets_of, rows_of
from tensorret.ops.backend import fused
from tensorret.ops.bits import count_bits


def inverted_file(words: Ragged, values: Tensor, vocabulary: int) -> Tensors:
    """Group by word the [T] distinct words of each image and their [T, ...] values."""
    order = words.values.argsort(stable=True)
    starts = offsets_of(torch.bincount(words.values, minlength=vocabulary))
    images = words.owners().to(torch.int16 if len(words) < 1 << 15 else torch.int32)
    return {"starts": starts.int(), "images": images[order], "values": values.index_select(0, order)}


@fused
def add_products(out: Tensor, file: Tensors, words: Ragged, weights: Tensor) -> None:
    """For each word that a query and an image share, add the query's weight times the image's value.

    Args:
        out: [Q, B] int64.
        words: [T] int32 words of each query.
        weights: [T] int64.
    """
    _accumulate(out, file, words, lambda entries, values: weights[entries] * values)


@fused
def add_similarities(
    out: Tensor, file: Tensors, words: Ragged, weights: Tensor, codes: Tensor, table: Tensor
) -> None:
    """As `add_products`, for values that are codes: add the weight times `table[Hamming distance]`.

    Args:
        codes: [T, 16] uint8, one for each query word.
        table: [129] int64.
    """
    _accumulate(
        out,
        file,
        words,
        lambda entries, values: weights[entries] * table[count_bits(codes[entries] ^ values)],
    )


def _accumulate(out: Tensor, file: Tensors, words: Ragged, term: Callable[[Tensor, Tensor], Tensor]) -> None:
    starts = file["starts"][words.values].long()
    counts = file["starts"][words.values + 1] - starts
    rows = words.owners() * out.shape[1]

    def add(part: slice) -> None:
        postings = rows_of(starts[part], counts[part])
        entries = torch.repeat_interleave(counts[part], output_size=len(postings)) + part.start
        terms = term(entries, file["values"][postings])
        out.view(-1).index_add_(0, rows[entries] + file["images"][postings], terms)

    size = len(counts) * memory_budget(out.device) // (256 * int(counts.sum()) + 1)
    for _ in in_batches(add, len(counts), size):
        pass
