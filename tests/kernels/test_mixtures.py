import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from llmkit.checkpoint.spec import MoeSpec
from tests.support.mixtures import mix, mixtures, recur, recurrences


@given(mixtures, st.sampled_from([1, 5, 400]))
@settings(max_examples=40)
def test_experts_are_right_and_invariant(cpu, reference, moe, rows):
    together = mix(cpu, moe, rows)
    torch.testing.assert_close(together, mix(reference, moe, rows), atol=2e-5, rtol=1e-5)
    assert torch.equal(mix(cpu, moe, rows, slice(-1, None))[1], together[1][-1:])


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("biased", [False, True])
def test_non_finite_gates_harm_no_other_row(kernels, bad, biased):
    rules = {"groups": 2, "kept_groups": 1, "biased_sigmoid": biased}
    moe = MoeSpec(layers=(), experts=6, per_token=2, intermediate_size=8, **rules)
    chosen, out = mix(kernels, moe, 4, spoil=bad)
    assert ((chosen >= -1) & (chosen < 5)).all()
    torch.testing.assert_close(out[1:], mix(kernels, moe, 4)[1][1:])


@given(recurrences(30), st.integers(1, 7))
@settings(max_examples=40)
def test_the_recurrence_is_right_and_the_same_in_any_chunks(cpu, reference, shape, chunk):
    whole = recur(cpu, *shape)
    torch.testing.assert_close(whole, recur(reference, *shape, chunk), atol=1e-4, rtol=1e-4)
    assert torch.equal(recur(cpu, *shape, chunk), whole)


@given(st.integers(0, 70), st.integers(1, 70))
def test_rows_can_be_written_anywhere_in_a_matrix(kernels, first, count):
    weight, matrix = (
        torch.randn(count, 5).bfloat16(),
        kernels.new_matrix(140, 5, torch.bfloat16, None),
    )
    kernels.write_rows(matrix, first, weight)
    wanted = torch.nn.functional.pad(weight, (0, 0, first, 140 - first - count))
    assert torch.equal(kernels.unpack(matrix), wanted)


@given(recurrences(40), st.integers(1, 5), st.integers(1, 6))
def test_rejected_draft_tokens_leave_no_trace_in_a_recurrence(
    cpu, reference, case, chunk, rollback
):
    whole = recur(cpu, *case)
    assert torch.equal(recur(cpu, *case, chunk, rollback=rollback), whole)
    for chunked in (False, True):
        got = recur(reference, *case, chunk, chunked, rollback)
        torch.testing.assert_close(got, whole, atol=1e-4, rtol=1e-3)
