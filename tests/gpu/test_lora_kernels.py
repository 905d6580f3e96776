"""The LoRA kernels against the reference, and for equal bits in any batch and slot."""

import dataclasses
import itertools

import pytest
import torch

from llmkit.kernels.operands import Batch, LoraRows, LoraWeights

full = pytest.mark.full
BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
TOLERANCE = {BF16: 2e-2, F16: 2e-3, F32: 2e-4}
NONE = -1


@pytest.fixture(scope="module", autouse=True)
def _tensors_on_the_device(device):
    with device:
        yield


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def random_adapters(ranks, inputs, widths, dtype):
    """`ranks` has those of each slot's modules. Entries past them are NaN."""
    torch.manual_seed(inputs)
    max_rank, bounds = max(map(max, ranks)), tuple(itertools.accumulate(widths, initial=0))
    a = (torch.randn(len(ranks), len(widths), max_rank, inputs) / inputs**0.5).to(dtype)
    b = (torch.randn(len(ranks), max_rank, bounds[-1]) / max_rank**0.5).to(dtype)
    for slot, own in enumerate(ranks):
        for module, rank in enumerate(own):
            a[slot, module, rank:] = torch.nan
            b[slot, rank:, bounds[module] : bounds[module + 1]] = torch.nan
    return LoraWeights(a, b, ints(ranks), bounds)


def grouped(slots, count):
    order = sorted((row for row, slot in enumerate(slots) if slot != NONE), key=slots.__getitem__)
    sizes = (slots.count(slot) for slot in range(count))
    order += [2**31 - 1] * (len(slots) - len(order))
    return LoraRows(ints(order), ints(list(itertools.accumulate(sizes, initial=0))))


def adapt(kernels, lora, slots, x, base):
    """Return the results of the shrink and of the expand. Entries that are not written are NaN."""
    rows = grouped(slots, len(lora.ranks))
    shrunk = torch.full((len(x) + 1, lora.modules * lora.max_rank), torch.nan)
    out = torch.full((len(x) + 1, base.shape[1] + 16), 7.0, dtype=base.dtype)
    out[:-1, :-16] = base
    kernels.lora_shrink(x.clone(), lora, rows, shrunk[:-1])
    kernels.lora_expand(shrunk[:-1], lora, rows, out[:-1, :-16])
    assert shrunk[-1].isnan().all() and (out[-1] == 7).all() and (out[:, -16:] == 7).all()
    return shrunk[:-1], out[:-1, :-16]


def same_bits(left, right):
    return torch.equal(left.contiguous().view(torch.uint8), right.contiguous().view(torch.uint8))


def check(kernels, reference, lora, slots, out_dtype=None):
    x = torch.randn(len(slots), lora.a.shape[-1]).to(kernels.activation_dtype)
    base = torch.randn(len(slots), lora.bounds[-1]).to(out_dtype or x.dtype)
    plain = [row for row, slot in enumerate(slots) if slot == NONE]
    x[plain], base[plain, 0] = torch.nan, -0.0

    together = adapt(kernels, lora, slots, x, base)

    for got, wanted in zip(together, adapt(reference, lora, slots, x, base), strict=True):
        tolerance = TOLERANCE[got.dtype]
        torch.testing.assert_close(got, wanted, atol=tolerance, rtol=tolerance, equal_nan=True)
    assert same_bits(together[1][plain], base[plain])
    flipped = {name: getattr(lora, name).flip(0) for name in ("a", "b", "ranks")}
    moved, slot = dataclasses.replace(lora, **flipped), len(lora.ranks) - 1 - slots[-1]
    for one_tile in (False, True):  # with one tile, a program has all parts of the inputs
        kernels.matmuls.one_tile = one_tile
        alone = adapt(kernels, moved, [slot], x[-1:], base[-1:])
        assert all(map(same_bits, alone, (each[-1:] for each in together)))


@pytest.mark.parametrize(
    ("dtype", "adapter_dtype", "out_dtype"),
    [
        (BF16, BF16, BF16),
        (F16, F32, F32),
        *(
            pytest.param(*each, marks=full)
            for each in [(F16, F16, F16), (BF16, F16, BF16), (BF16, F32, BF16), (F16, BF16, F16)]
        ),
        pytest.param(F32, F32, F32, marks=full),
        pytest.param(F32, BF16, F32, marks=full),
    ],
    ids=str,
)
def test_a_mix_of_adapters_is_right_and_invariant(
    triton_in, reference, dtype, adapter_dtype, out_dtype
):
    ranks = [(3, 0, 8), (5, 5, 5), (17, 2, 9)]
    lora = random_adapters(ranks, 530, (130, 1, 20), adapter_dtype)
    check(triton_in(dtype), reference, lora, [2, NONE, 0, 0, NONE, 2], out_dtype)


@full
@pytest.mark.parametrize(
    ("ranks", "inputs", "widths", "slots"),
    [
        ([(1,)], 7, (1,), [NONE, 0]),
        ([(0, 0), (512, 70)], 260, (5, 3), [0, 1]),  # more blocks than programs
        ([(4,), (16,)], 300, (40,), [0, 1, 1, NONE] * 70 + [0]),  # the large tile, in parts
        ([(2,)] * 9, 8, (1000,), [*[3] * 17, *range(9)]),  # more tiles than programs
        ([(2,)], 8300, (8,), [0, 0]),  # parts of 512 inputs
    ],
    ids=["smallest", "largest rank", "many rows", "many slots", "many inputs"],
)
def test_other_shapes(triton_in, reference, ranks, inputs, widths, slots):
    check(triton_in(F16), reference, random_adapters(ranks, inputs, widths, F16), slots)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [3, 200, 1500, 8192])
def test_the_widths_of_a_real_model(triton_in, reference, rows):
    lora = random_adapters([(8, 0, 8), (64, 64, 64), (16, 16, 16)], 14336, (4096, 1024, 1024), BF16)
    check(triton_in(BF16), reference, lora, [(row - rows + 3) % 4 - 1 for row in range(rows)])


@full
def test_a_product_beyond_the_range_of_float16(triton_in):
    a, b = torch.ones(1, 1, 1, 16).half(), torch.full((1, 1, 1), 2**-10).half()
    lora = LoraWeights(a, b, ints([[1]]), (0, 1))
    x, base = torch.full((1, 16), 2.0**14).half(), torch.zeros(1, 1).half()
    assert [each.item() for each in adapt(triton_in(F16), lora, [0], x, base)] == [2**18, 2**8]


def look_up(kernels, lora, first_token, slots, tokens):
    positions = ints(range(len(tokens)))
    history = ints([[0] * len(tokens), tokens])
    batch = Batch(positions * 0 + 1, positions, positions, positions, history, positions)
    out = torch.full((len(tokens), lora.max_rank), torch.nan)
    kernels.lora_embed(lora, first_token, batch, grouped(slots, len(lora.ranks)), out)
    return out


def test_an_embedding_looks_up_only_its_own_tokens(triton_in, reference):
    lora = random_adapters([(5,), (0,), (3,)], 20, (8,), BF16)
    given = (lora, 10, [2, 0, NONE, 1, 0, 2, 0], [10, 29, 11, 12, 30, 9, 15])
    got = look_up(triton_in(BF16), *given)
    torch.testing.assert_close(got, look_up(reference, *given), atol=0, rtol=0, equal_nan=True)


@full
def test_offsets_past_32_bits(triton_in):
    """Only the last slot is touched, so most of this memory is never mapped."""
    kernels, slots, max_rank, tokens = triton_in(F16), 18, 512, 250_000
    table, ranks = torch.empty((slots, max_rank, tokens), dtype=F16), ints([[2]] * slots)
    table[-1, :2] = torch.tensor([[2.0], [3.0]])
    lora, rows = LoraWeights(table[:, None], table, ranks, (0, tokens)), grouped([slots - 1], slots)
    shrunk = look_up(kernels, lora, 0, [slots - 1], [tokens - 1])
    assert shrunk[0, :2].tolist() == [2, 3]
    call = kernels.matmuls.lora_expand(shrunk, lora, rows, out := torch.zeros(1, tokens))
    kernels.launch(call._replace(grid=(1, 1)))  # all of its tiles would take too long
    assert out[0, :128].tolist() == [13] * 128
    slots, inputs = 1090, 4096
    a = table.view(-1)[: slots * max_rank * inputs].view(slots, 1, max_rank, inputs)
    ranks = ints([[1]] * slots)
    a[-1, 0, 0] = 2.0
    lora, rows = LoraWeights(a, a[:, 0], ranks, (0, inputs)), grouped([slots - 1], slots)
    kernels.matmuls.one_tile = True
    kernels.lora_shrink(torch.ones(1, inputs).half(), lora, rows, shrunk)
    assert shrunk[0, 0].item() == 2 * inputs


def test_one_row_is_spread_and_a_prefill_needs_no_scratch(triton_in):
    from llmkit.kernels.triton.launch import Hardware

    matmuls = triton_in(BF16, hardware=Hardware("H100", 90, 132)).matmuls

    def grid(rows, inputs, max_rank):
        x, a = (torch.empty(n, 1, dtype=BF16).expand(n, inputs) for n in (rows, 1))
        lora = LoraWeights(a.expand(32, 3, max_rank, inputs), a, ints([[0] * 3] * 32), (0, 1, 2, 3))
        return matmuls.lora_shrink(x, lora, grouped([0] * rows, 32), x).grid

    assert (grid(1, 4096, 16), grid(1, 28672, 512)) == ((1, 16, 1), (4, 28, 1))
    assert (grid(8192, 4096, 16), grid(4096, 4096, 512)) == ((1, 1, 160), (4, 1, 96))
