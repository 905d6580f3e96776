import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from llmkit.kernels.operands import Batch

dtypes = st.sampled_from([torch.bfloat16, torch.float16, torch.float32])


def multiply(kernels, x, matrix):
    guarded = torch.full((len(x) + 1, matrix.outputs), 7.0)
    kernels.linear(x, matrix, guarded[:-1])
    assert (guarded[-1] == 7).all(), "the kernel wrote past its output"
    return guarded[:-1]


@given(st.integers(1, 40), st.integers(1, 150), st.integers(1, 100), dtypes, st.booleans())
@example(200, 700, 1601, torch.bfloat16, True)  # several row blocks, runs and slices of K
def test_linear_is_right_and_invariant(cpu, rows, outputs, inputs, dtype, biased):
    torch.manual_seed(rows)
    weight, x = (torch.randn(outputs, inputs) / inputs**0.5).to(dtype), torch.randn(rows, inputs)
    bias = torch.randn(outputs) if biased else None
    matrix = cpu.pack(weight, bias)

    together = multiply(cpu, x, matrix)

    exact = x.double() @ weight.double().T + (bias if biased else 0)
    torch.testing.assert_close(together, exact.float(), atol=2e-5, rtol=1e-5)
    for size in (1, 2, 5):
        apart = torch.cat([multiply(cpu, part, matrix) for part in x.split(size)])
        assert torch.equal(apart, together)
    assert torch.equal(cpu.unpack(matrix), weight)


@given(st.integers(1, 40), st.integers(1, 150), st.integers(1, 100), st.booleans())
@example(200, 700, 1602, True)
def test_a_matrix_for_many_rows_is_right_and_invariant(cpu, rows, outputs, inputs, biased):
    """With AVX-512 BF16 and an even number of inputs, it rounds them to bfloat16."""
    torch.manual_seed(rows)
    weight, x = (torch.randn(outputs, inputs) / inputs**0.5).bfloat16(), torch.randn(rows, inputs)
    bias = torch.randn(outputs) if biased else None
    cpu.write_rows(matrix := cpu.new_matrix(outputs, inputs, weight.dtype, bias), 0, weight)
    matrix = cpu.finish(matrix, many_rows=True)
    x[0, 0] = 1 + 2**-8  # halfway between two bfloat16 values

    together = multiply(cpu, x, matrix)

    exact = cpu.rounded(x, matrix).double() @ weight.double().T + (bias if biased else 0)
    torch.testing.assert_close(together, exact.float(), atol=2e-5, rtol=1e-5)
    assert torch.equal(torch.cat([multiply(cpu, part, matrix) for part in x.split(5)]), together)
    assert torch.equal(cpu.unpack(matrix), weight)
    x.view(torch.int32)[-1, -1] = 0x7FFFFFFF  # a NaN that rounding must not carry into a zero
    assert multiply(cpu, x, matrix)[-1].isnan().all()


def test_reference_linear_is_right_across_its_slices(reference):
    torch.manual_seed(0)
    weight, bias, x = torch.randn(3000, 500).bfloat16(), torch.randn(3000), torch.randn(3, 500)
    got = multiply(reference, x, reference.pack(weight, bias))
    torch.testing.assert_close(got, x @ weight.float().T + bias, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_embed_gives_zeros_for_tokens_of_other_shards(kernels, dtype):
    table = torch.randn(37, 20).to(dtype)
    history = torch.tensor([[0, 0, 0, 0], [10, 46, 9, 47]], dtype=torch.int32)
    rows = torch.arange(4, dtype=torch.int32)
    out = torch.empty(4, 20)

    kernels.embed(
        kernels.pack(table, None), 10, Batch(rows * 0 + 1, rows, rows, rows, history, rows), out
    )

    assert torch.equal(out, torch.cat([table[[0, 36]].float(), torch.zeros(2, 20)]))


def test_a_recording_replays_on_new_values(cpu):
    matrix = cpu.pack(torch.eye(24) * 2, None)
    x, middle, out = torch.zeros(3, 24), torch.zeros(3, 24), torch.zeros(3, 24)
    replay = cpu.record(lambda: (cpu.linear(x, matrix, middle), cpu.linear(middle, matrix, out)))
    for value in (1.0, 5.0):
        x.fill_(value)
        replay()
        assert (out == 4 * value).all()
