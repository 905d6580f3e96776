"""The LoRA kernels against the reference, and the same bits alone and in a batch."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from llmkit.kernels.operands import Batch, LoraRows, LoraWeights
from tests.support.kernels import ints

SLOTS, MAX_RANK = 3, 9


def random_lora(inputs, widths, ranks, dtype):
    """Entries past a rank are NaN, since no kernel may read them."""
    bounds = tuple(itertools.accumulate(widths, initial=0))
    a, b = (
        torch.randn(SLOTS, len(widths), MAX_RANK, inputs),
        torch.randn(SLOTS, MAX_RANK, bounds[-1]),
    )
    ranks = ints(ranks).view(SLOTS, -1)[:, : len(widths)].contiguous()
    for slot, module in itertools.product(range(SLOTS), range(len(widths))):
        rank = ranks[slot, module]
        a[slot, module, rank:] = b[slot, rank:, bounds[module] : bounds[module + 1]] = torch.nan
    return LoraWeights(a.to(dtype), b.to(dtype), ranks, bounds)


def grouped(slots):
    order = sorted((row for row, slot in enumerate(slots) if slot >= 0), key=slots.__getitem__)
    bounds = [sum(0 <= slot < end for slot in slots) for end in range(SLOTS + 1)]
    return LoraRows(ints(order + [2**30] * (len(slots) - len(order))), ints(bounds))


def adapted(kernels, x, lora, slots, base):
    shrunk, out = torch.full((len(x), lora.modules * MAX_RANK), torch.nan), base.clone()
    kernels.lora_shrink(x, lora, grouped(slots), shrunk)
    kernels.lora_expand(shrunk, lora, grouped(slots), out)
    return out


@settings(max_examples=60)
@given(
    inputs=st.integers(1, 70),
    widths=st.lists(st.integers(1, 70), min_size=1, max_size=3),
    ranks=st.lists(st.integers(0, MAX_RANK), min_size=3 * SLOTS, max_size=3 * SLOTS),
    runs=st.lists(
        st.tuples(st.integers(-1, SLOTS - 1), st.integers(1, 40)), min_size=1, max_size=5
    ),
    dtype=st.sampled_from([torch.bfloat16, torch.float16, torch.float32]),
)
def test_a_row_gets_the_reference_and_the_same_bits_alone(
    cpu, reference, inputs, widths, ranks, runs, dtype
):
    lora = random_lora(inputs, widths, ranks, dtype)
    slots = [slot for slot, count in runs for _ in range(count)]
    x, base = torch.randn(len(slots), inputs), torch.randn(len(slots), sum(widths))
    got = adapted(cpu, x, lora, slots, base)
    torch.testing.assert_close(got, adapted(reference, x, lora, slots, base), atol=1e-4, rtol=1e-4)
    for row in range(0, len(slots), 7):
        own = slice(row, row + 1)
        assert torch.equal(adapted(cpu, x[own], lora, slots[own], base[own]), got[own])
    assert torch.equal(got[ints(slots) < 0], base[ints(slots) < 0])


def test_the_reference_is_the_formula(reference):
    lora = random_lora(5, [4, 2], [3, 0, 0, 2, 9, 0, 0, 0, 0], torch.float32)
    x, base = torch.randn(2, 5), torch.randn(2, 6)
    wanted = base.clone()
    wanted[0, :4] += x[0] @ lora.a[1, 0, :2].T @ lora.b[1, :2, :4]
    wanted[0, 4:] += x[0] @ lora.a[1, 1].T @ lora.b[1, :, 4:]
    wanted[1, :4] += x[1] @ lora.a[0, 0, :3].T @ lora.b[0, :3, :4]
    torch.testing.assert_close(adapted(reference, x, lora, [1, 0], base), wanted)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_a_lookup_is_the_product_with_a_one_hot_row(kernels, dtype):
    """The table has the tokens from 10 to 29, as on one of several ranks."""
    lora, slots = random_lora(20, [8], [9, 0, 0, 4, 0, 0, 0, 0, 0], dtype), [0, 1, 1, 0, 2, -1]
    tokens, none = ints([10, 29, 9, 30, 12, 12]), ints([0] * 6)
    batch = Batch(none, ints(range(6)), none, none, tokens[None], ints([0, 6]))
    got, wanted = torch.zeros(2, 6, MAX_RANK)
    kernels.lora_embed(lora, 10, batch, grouped(slots), got)
    one_hot = (tokens[:, None] == torch.arange(10, 30)).float()
    kernels.lora_shrink(one_hot, lora, grouped(slots), wanted)
    assert torch.equal(got, wanted)
    assert got.any(dim=1).tolist() == [True, True, False, False, False, False]
