import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from llmkit.checkpoint.spec import MoeSpec
from llmkit.kernels.operands import Batch, States
from tests.support.kernels import ints, without_shrinking
from tests.support.mixtures import mix, mixtures, recur, recurrences


@pytest.mark.full
@given(mixtures, st.sampled_from([1, 5, 30]))
@without_shrinking(8)
def test_experts_are_right_and_invariant(triton_in, reference, device, moe, rows):
    with device:
        together = mix(triton_in(), moe, rows)
        torch.testing.assert_close(together, mix(reference, moe, rows), atol=2e-5, rtol=1e-5)
        assert torch.equal(mix(triton_in(), moe, rows, slice(-1, None))[1], together[1][-1:])


def test_experts_of_few_rows_are_split_along_their_inputs(triton_in, reference, device):
    moe = MoeSpec(layers=(), experts=3, per_token=2, intermediate_size=20)
    with device:
        together = mix(triton_in(), moe, 17, inputs=600)[1]
        torch.testing.assert_close(together, mix(reference, moe, 17, inputs=600)[1])
        assert torch.equal(mix(triton_in(), moe, 17, slice(-2, None), inputs=600)[1], together[-2:])


@pytest.mark.full
@given(recurrences(40), st.integers(3, 20))
@without_shrinking(6)
def test_the_recurrence_is_right_and_the_same_in_any_chunks(
    triton_in, reference, device, shape, chunk
):
    with device:
        whole = recur(triton_in(), *shape)
        torch.testing.assert_close(whole, recur(reference, *shape), atol=1e-4, rtol=1e-4)
        assert torch.equal(recur(triton_in(), *shape, chunk), whole)


def test_the_reference_keeps_pending_inputs_as_the_triton_kernels_do(reference, device):
    shape = ([40, 3], 1, 2, 5, 7, 4)
    with device:
        torch.testing.assert_close(recur(reference, *shape, 7, True), recur(reference, *shape))


@pytest.mark.parametrize(
    "dtype", [torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.full)]
)
def test_decoding_repeats_the_bits_of_a_prefill(triton_in, reference, device, dtype):
    shape = ([600, 40], 2, 4, 128, 128, 4) if device.type == "cuda" else ([19], 1, 1, 16, 16, 2)
    with device:
        whole, wanted = recur(triton_in(dtype), *shape).float(), recur(reference, *shape)
        assert (whole - wanted).norm() < 0.03 * wanted.norm()
        assert torch.equal(recur(triton_in(dtype), *shape, 1).float(), whole)


def test_the_recurrence_is_accurate_when_every_key_is_the_same(triton_in, reference, device):
    """The matrix to invert is then as far from the identity as it can be."""
    results = []
    with device:
        rows, rates = torch.arange(32).int(), torch.tensor([[9.0, -9.0]]).repeat(32, 1)
        qkv = torch.cat([torch.ones(32, 32), torch.randn(32, 16)], dim=1).half()
        for kernels in (triton_in(torch.float16), reference):
            states = States(rows, torch.zeros(1, 1, 16, 16), torch.zeros(1, 16, 28))
            batch = Batch(rows * 0, rows, rows, rows, rows, ints([0, 32]))
            results.append(torch.empty_like(qkv[:, :16]))
            kernels.delta_rule(qkv, rates, torch.ones(2, 1), batch, states, results[-1])
    torch.testing.assert_close(*results, atol=5e-3, rtol=0)


def test_rejected_draft_tokens_leave_no_trace_in_a_recurrence(triton_in):
    case = ([20], 1, 1, 16, 16, 4)
    assert torch.equal(recur(triton_in(), *case, 4, rollback=6), recur(triton_in(), *case))
