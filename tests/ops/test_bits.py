import numpy as np
import pytest
import torch

from tensorret.ops.bits import count_bits, pack_bits, unpack_bits


@pytest.mark.parametrize("shape", [(16, 16), (256, 1), (0, 16)])
def test_every_byte_against_numpy(shape, device):
    codes = np.arange(np.prod(shape)).astype(np.uint8).reshape(shape)
    bits = np.unpackbits(codes, axis=1)
    np.testing.assert_array_equal(pack_bits(torch.tensor(bits, device=device).bool()).cpu(), codes)
    np.testing.assert_array_equal(unpack_bits(torch.tensor(codes, device=device)).cpu(), bits)
    np.testing.assert_array_equal(count_bits(torch.tensor(codes, device=device)).cpu(), bits.sum(1))


def test_packing_a_view():
    bits = torch.rand(16, 24, generator=torch.Generator().manual_seed(0)) < 0.5
    for view in (bits.T, bits[1:], bits[:, 3:19]):
        np.testing.assert_array_equal(pack_bits(view), np.packbits(view.numpy(), axis=1))
