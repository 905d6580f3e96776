"""Weights packed in 12 bits must give exactly the same results as unpacked bfloat16."""

import psutil
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from llmkit.kernels.memory.arena import Arena
from llmkit.kernels.operands import Batch

ODD = [0.0, -0.0, 1e-40, -3e-12, 5e4, -3e38, torch.inf, torch.nan]


def unpacked(cpu, weight, bias=None):
    matrix = cpu.new_matrix(*weight.shape, weight.dtype, bias)
    cpu.write_rows(matrix, 0, weight)
    return matrix


def product_bits(cpu, x, matrix):
    cpu.linear(x, matrix, out := torch.empty(len(x), matrix.outputs))
    return out.nan_to_num(7.0).view(torch.int32)


def weights(outputs, inputs, scale=0.02):
    """Normally distributed weights, with a few outside any range of 16 exponents."""
    weight = (torch.randn(outputs, inputs) * scale).bfloat16()
    places = torch.randperm(weight.numel())[: len(ODD)]
    weight.view(-1)[places] = torch.tensor(ODD).bfloat16()
    return weight


@given(st.integers(1, 20), st.integers(600, 700), st.integers(16, 40), st.integers(-100, 100))
@example(200, 700, 401, 0)  # several row blocks, runs and slices of K
def test_products_match_unpacked_weights(cpu, rows, outputs, quads, exponent):
    torch.manual_seed(outputs)
    weight, bias = weights(outputs, 4 * quads, 2.0**exponent), torch.randn(outputs)
    x, matrix = torch.randn(rows, 4 * quads), cpu.pack(weight, bias)

    assert matrix.packed_12bit and len(matrix.packed_12bit.spilled)
    assert torch.equal(cpu.unpack(matrix).view(torch.int16), weight.view(torch.int16))
    assert torch.equal(
        product_bits(cpu, x, matrix), product_bits(cpu, x, unpacked(cpu, weight, bias))
    )


def test_every_bit_pattern_comes_back_from_every_row_of_a_quad(cpu):
    patterns = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16)
    weight = torch.ones(2**16, 256, dtype=torch.bfloat16)
    for row in range(4):
        weight[:, 4 * row + 5 + row] = patterns
    matrix = cpu.pack(weight, None)
    assert matrix.packed_12bit
    assert torch.equal(cpu.unpack(matrix).view(torch.int16), weight.view(torch.int16))


def test_weights_that_look_like_the_mark_of_a_spill_come_back(cpu):
    weight = (2.0 ** torch.randint(-16, 0, (256, 256))).bfloat16()
    weight[:32, :4] = -(1 - 2**-8)  # every bit that is kept is a one
    matrix = cpu.pack(weight, None)
    assert 1 <= len(matrix.packed_12bit.spilled) <= 2
    assert torch.equal(cpu.unpack(matrix), weight)


def test_look_ups_give_the_weights(cpu):
    torch.manual_seed(0)
    table = weights(700, 64)
    matrix, rows = cpu.pack(table, None), torch.arange(702, dtype=torch.int32)
    cpu.embed(
        matrix, 1, Batch(rows * 0, rows, rows, rows, rows[None], rows), out := torch.empty(702, 64)
    )
    assert matrix.packed_12bit
    wanted = torch.nn.functional.pad(table.float(), (0, 0, 1, 1))
    torch.testing.assert_close(out, wanted, atol=0, rtol=0, equal_nan=True)


def test_normal_weights_take_under_four_fifths_of_their_bytes(cpu):
    torch.manual_seed(0)
    matrix = cpu.pack(weight := weights(1024, 576), None)
    assert matrix.data.nbytes + matrix.packed_12bit.spilled.nbytes < 0.8 * weight.nbytes


@pytest.mark.parametrize("case", ["pruned", "no whole quads", "float16"])
def test_unsuitable_matrices_are_not_packed(cpu, case):
    weight = weights(256, 66 if case == "no whole quads" else 64)
    if case == "pruned":
        weight[:, ::2] = 0
    assert not cpu.pack(weight.half() if case == "float16" else weight, None).packed_12bit


@pytest.mark.parametrize("is_last", [True, False])
def test_an_arena_reuses_only_the_end_of_its_last_tensor(is_last):
    arena = Arena()
    first = arena.take((1024,), torch.int16).fill_(1)
    second = arena.take((0 if is_last else 64,), torch.int16).fill_(2)

    kept, after = arena.shorten(first, (3, 256)), arena.take((1024,), torch.int16)

    assert (after.data_ptr() == kept.data_ptr() + kept.nbytes) == is_last
    assert (kept == 1).all() and (second == 2).all() and not after.any()


def test_an_all_zero_input_does_not_prevent_packing(cpu):
    weight = weights(8192, 256)
    weight[:, 0] = 0
    assert cpu.pack(weight, None).packed_12bit


def test_the_unused_end_of_a_slab_is_freed():
    arena, size, process = Arena(), 2**27, psutil.Process()
    kept = arena.shorten(arena.take((size,), torch.uint8).fill_(1), (size // 2 + 1,))
    before = process.memory_info().rss

    arena.take((size,), torch.uint8)

    assert before - process.memory_info().rss > 0.4 * size
    assert (kept == 1).all()
