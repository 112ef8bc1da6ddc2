"""Packing bits into bytes, first bit highest, as `numpy.packbits` does."""

import torch
from torch import Tensor


def pack_bits(bits: Tensor) -> Tensor:
    """[T, 8·N] bool to [T, N] uint8."""
    # The product moves the low bit of each of eight bytes into the top byte, with no carry between them.
    words = bits.contiguous().view(-1).view(torch.int64) * (0x8040201008040201 - (1 << 64))
    return (words >> 56).to(torch.uint8).view(len(bits), bits.shape[1] // 8)


def unpack_bits(codes: Tensor) -> Tensor:
    """[..., N] uint8 to [..., 8·N] uint8 of 0 and 1."""
    shifts = torch.arange(7, -1, -1, dtype=torch.uint8, device=codes.device)
    return (codes[..., None] >> shifts).bitwise_and_(1).flatten(-2)


def count_bits(codes: Tensor) -> Tensor:
    """[...] int64 set bits in each row of [..., N] uint8."""
    pairs = codes - ((codes >> 1) & 0x55)
    nibbles = (pairs & 0x33) + ((pairs >> 2) & 0x33)
    return ((nibbles + (nibbles >> 4)) & 0x0F).sum(-1)
