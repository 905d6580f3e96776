import pytest

from tests.support.encoder_kernels import check_attention, check_pool, check_row_kernels


@pytest.mark.parametrize("width", [3, 96, 389])
def test_row_kernels_are_right_and_invariant(cpu, reference, width):
    check_row_kernels(cpu, reference, width)
    check_pool(cpu, reference, width)


@pytest.mark.parametrize("head_dim", [5, 26, 32, 72])
def test_attention_is_right_and_invariant(cpu, reference, head_dim):
    check_attention(cpu, reference, [3, 1, 16, 33, 300, 7], heads=3, head_dim=head_dim)
