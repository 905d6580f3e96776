"""The checksums of cache entries, which decide what a new worker may reuse."""

import pytest
import torch

from tests.support.checksums import check_against_the_formula, check_partial_blocks


def test_checksums_follow_the_formula(kernels):
    check_against_the_formula(kernels, torch.int32, (3, 5, 4100))


def test_an_entry_of_an_odd_size_has_short_words(reference):
    check_against_the_formula(reference, torch.int16, (2, 4, 7))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(("head_dim", "block_size"), [(64, 16), (10, 32)])
def test_a_checksum_covers_exactly_the_filled_positions(kernels, dtype, head_dim, block_size):
    check_partial_blocks(kernels, dtype, head_dim, block_size)
