import pytest
import torch

from tests.support.encoder_kernels import check_attention, check_pool, check_row_kernels

DTYPES = [
    torch.float16,
    *(pytest.param(each, marks=pytest.mark.full) for each in (torch.bfloat16, torch.float32)),
]


@pytest.fixture(scope="module", autouse=True)
def _tensors_on_the_device(device):
    with device:
        yield


@pytest.mark.parametrize("dtype", DTYPES)
def test_row_kernels_are_right_and_invariant(triton_in, reference, dtype):
    check_row_kernels(triton_in(dtype), reference, 150)
    check_pool(triton_in(dtype), reference, 150)


@pytest.mark.parametrize("dtype", DTYPES)
def test_attention_is_right_and_invariant(triton_in, reference, dtype):
    check_attention(triton_in(dtype), reference, [3, 1, 64, 70, 7], heads=2, head_dim=26)
