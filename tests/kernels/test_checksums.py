"""The checksums of cache entries, which decide what a new worker may reuse."""

import pytest
import torch

from tests.support.checksums import check_against_the_formula, check_partial_blocks


@pytest.mark.parametrize(
    ("dtype", "shape"), [(torch.int32, (3, 5, 4100)), (torch.int16, (2, 4, 7))], ids=str
)
def test_checksums_follow_the_formula(kernels, dtype, shape):
    check_against_the_formula(kernels, dtype, shape)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(("head_dim", "block_size"), [(64, 16), (10, 32)])
def test_a_checksum_covers_exactly_the_filled_positions(kernels, dtype, head_dim, block_size):
    check_partial_blocks(kernels, dtype, head_dim, block_size)
