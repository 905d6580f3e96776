import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from llmkit.kernels.operands import Batch
from tests.support.checksums import check_against_the_formula, check_partial_blocks
from tests.support.kernels import (
    AttentionCase,
    LatentCase,
    assert_crops_attend_both_ways,
    assert_the_first_key_is_hidden,
    attention_extras,
    ints,
    new_cache,
    sample,
    sampling_settings,
    score,
    without_shrinking,
)

dtypes = st.sampled_from([torch.bfloat16, torch.float16, torch.float32])
TOLERANCE = {torch.bfloat16: 3e-2, torch.float16: 4e-3, torch.float32: 5e-5}


@pytest.fixture(scope="module", autouse=True)
def _tensors_on_the_device(device):
    with device:
        yield


def assert_close(got, wanted):
    tolerance = TOLERANCE[got.dtype]
    torch.testing.assert_close(got, wanted, atol=tolerance, rtol=tolerance, equal_nan=True)


def multiply(kernels, x, matrix, gated=False):
    guarded = torch.full((len(x) + 1, matrix.outputs >> gated), 7.0, dtype=x.dtype)
    (kernels.gated_linear if gated else kernels.linear)(x.clone(), matrix, guarded[:-1])
    assert (guarded[-1] == 7).all(), "the kernel wrote past its output"
    return guarded[:-1]


@given(st.integers(1, 40), st.integers(1, 100), st.integers(1, 150), dtypes, st.booleans())
@example(2100, 140, 64, torch.float16, True)  # the largest tile, in two bands
@example(300, 40, 300, torch.float16, True)  # two parts, which a small batch splits
@without_shrinking(6)
def test_linear_is_right_and_invariant(triton_in, reference, rows, outputs, inputs, dtype, biased):
    torch.manual_seed(rows)
    kernels, x = triton_in(dtype), torch.randn(rows, inputs).to(dtype)
    weight = (torch.randn(outputs, inputs) / inputs**0.5).to(dtype)
    matrix = kernels.pack(weight, torch.randn(outputs) if biased else None)

    together = multiply(kernels, x, matrix)

    assert_close(together, multiply(reference, x, matrix))
    for size in {min(size, rows) for size in (1, 17, 33, 129)} - {rows}:
        assert torch.equal(multiply(kernels, x[-size:], matrix), together[-size:])


@pytest.mark.full
def test_the_tiles_of_a_wide_matrix(triton_in, reference):
    check = test_linear_is_right_and_invariant.hypothesis.inner_test
    check(triton_in, reference, 130, 8200, 8, torch.bfloat16, False)


@pytest.mark.parametrize(("outputs", "inputs"), [(2, 20), (150, 40), (60, 300)])
def test_a_gated_linear_is_right_and_invariant(triton_in, reference, outputs, inputs):
    torch.manual_seed(0)
    kernels, x = triton_in(torch.float16), torch.randn(40, inputs).half()
    matrix = kernels.pack((torch.randn(outputs, inputs) / inputs**0.5).half(), torch.randn(outputs))
    together = multiply(kernels, x, matrix, gated=True)
    assert_close(together, multiply(reference, x, matrix, gated=True))
    assert torch.equal(multiply(kernels, x[-1:], matrix, gated=True), together[-1:])


def test_checksums_of_cache_entries(triton_in):
    check_against_the_formula(triton_in(), torch.int32, (3, 5, 4100))
    check_against_the_formula(triton_in(), torch.int16, (2, 4, 7))
    check_partial_blocks(triton_in(torch.float16), torch.float16, 10, 16)


def test_without_determinism_linear_uses_torch_mm(triton_in, reference):
    kernels, x = triton_in(deterministic=False), torch.randn(5, 40)
    matrix = kernels.pack(torch.randn(30, 40), None)
    assert torch.equal(multiply(kernels, x, matrix), x @ matrix.data.T)
    assert not kernels.invariant
    assert not kernels.launch.variants


@given(st.integers(1, 4), st.integers(1, 1500), dtypes)
@without_shrinking(8)
def test_row_kernels_match_the_reference(triton_in, reference, rows, width, dtype):
    torch.manual_seed(0)
    x, update = torch.randn(2, rows, width).to(dtype) * 3
    weight, wide = torch.randn(width), torch.randn(rows, 2 * width).to(dtype) * 3
    table = reference.pack(torch.randn(7, width).to(dtype), None)
    tokens, index = ints([[10, 16, 9, 17]]), torch.arange(rows).int()
    results = []
    for kernels in (triton_in(dtype), reference):
        residual, out = x.clone(), [torch.empty_like(x) for _ in range(13)]
        kernels.rms_norm(residual, weight, 1e-5, out[0])
        kernels.add_rms_norm(residual, update, weight, 1e-5, out[1])
        kernels.silu_mul(wide, out[2])
        kernels.gather_rows(x, index.flip(0), out[3])
        kernels.embed(table, 10, Batch(index * 0, index, index, index, tokens, index), out[4])
        kernels.add_in_order(torch.stack([x, update, x]).flatten(1), out[5].view(-1))
        kernels.gelu_mul(*wide.chunk(2, dim=1), out[6])
        kernels.scale(out[7].copy_(x), 0.3)
        kernels.scale(out[8].copy_(x), 0.3, 2.0)
        kernels.clamped_swiglu(wide, 1.702, 2.0, out[9])
        kernels.add_rows(update.float(), index - 1, out[10].copy_(x))
        kernels.add(x, update, out[11])
        kernels.scatter_columns(x, torch.arange(x.shape[1]).flip(0).int(), out[12])
        results.append(torch.stack([residual, *out]))
    assert_close(*results)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_all_finite_finds_one_bad_value_anywhere(triton_in, bad):
    x, out = torch.full((4, 9000), -torch.finfo().max), ints([7] * 4)
    x[0, 0] = x[1, 8191] = x[2, 8999] = bad
    triton_in().all_finite(x, out)
    assert out.tolist() == [0, 0, 0, 1]


attention_cases = st.tuples(
    st.lists(st.integers(1, 24), min_size=1, max_size=3),
    st.integers(1, 2),
    st.integers(1, 7),
    st.sampled_from([2, 16, 20, 80]),
    st.sampled_from([5, 16]),
    dtypes,
    attention_extras,
)


def scene_for(kernels, scene):
    return AttentionCase(kernels, *scene[:6], scene[6] | {"activations": scene[5]})


@pytest.mark.full
@given(attention_cases, st.integers(1, 9))
@without_shrinking(6)
def test_attention_is_right_and_the_same_in_any_chunks(triton_in, reference, scene, chunk):
    ours, theirs = scene_for(triton_in(scene[5]), scene), scene_for(reference, scene)
    whole = ours.at_once()
    # In a sharp softmax, a query or key that rounds differently causes a larger error.
    torch.testing.assert_close(whole, theirs.at_once(), atol=10 * TOLERANCE[scene[5]], rtol=0)
    assert_close(ours.cache.keys, theirs.cache.keys)
    assert_close(ours.cache.values, theirs.cache.values)
    assert torch.equal(scene_for(ours.kernels, scene).in_chunks(chunk), whole)


@pytest.mark.parametrize(
    ("dtype", "extras"),
    [
        (torch.float32, {"interleaved": True, "packed": True}),
        pytest.param(torch.float16, {"activations": torch.float16}, marks=pytest.mark.full),
        pytest.param(torch.uint8, {"scales": (0.5, 0.5)}, marks=pytest.mark.full),
    ],
)
def test_latent_attention_is_right_and_the_same_in_decode(triton_in, reference, dtype, extras):
    shape, kind = ([20, 3], 3, 24, 6, 16, dtype, extras), extras.get("activations", torch.float32)
    case = LatentCase(triton_in(kind), *shape)
    whole, wanted = case.at_once(), LatentCase(reference, *shape).at_once()
    torch.testing.assert_close(whole, wanted, atol=10 * TOLERANCE[kind], rtol=0)
    assert torch.equal(case.step([(1, range(2, 3)), (0, range(17, 18))]), whole[[22, 17]])


def test_the_first_position_can_be_hidden(triton_in):
    assert_the_first_key_is_hidden(AttentionCase(triton_in(), [9], 1, 2, 16, 16, torch.float32))


@pytest.mark.parametrize("window", [0, pytest.param(200, marks=pytest.mark.full)])
def test_split_decode_sums_as_prefill_does(triton_in, reference, window):
    shape = ([530, 3], 1, 2, 16, 16, torch.float32, {"window": window})
    scene = AttentionCase(triton_in(), *shape)
    whole = scene.at_once()
    assert_close(whole, AttentionCase(reference, *shape).at_once())
    for position in (255, 256, 470, 529):
        mixed = scene.step([(1, range(1, 3)), (0, range(position, position + 1))])
        assert torch.equal(mixed, whole[[531, 532, position]])
    assert torch.equal(scene.step([(0, range(240, 270))]), whole[240:270])


@pytest.mark.parametrize("window", [21, pytest.param(0, marks=pytest.mark.full)])
def test_the_tokens_of_a_crop_see_each_other(triton_in, reference, window):
    assert_crops_attend_both_ways(triton_in(), reference, window)


def test_spans_that_overflow_the_scratch_memory_are_not_split(triton_in, monkeypatch):
    scene = AttentionCase(triton_in(), [20, 9, 30], 1, 2, 16, 16, torch.float32)
    whole = scene.at_once()
    monkeypatch.setattr("llmkit.kernels.triton.attention.SCRATCH_FLOATS", 3 * 2 * 18)  # three parts
    decodes = scene.step([(0, range(18, 20)), (1, range(7, 9)), (2, range(29, 30))])
    assert torch.equal(decodes, whole[[18, 19, 27, 28, 58]])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kv_heads", "group", "head_dim"), [(8, 4, 128), (1, 12, 128), (2, 16, 256)]
)
def test_attention_at_real_sizes(triton_in, reference, kv_heads, group, head_dim):
    shape = ([3000, 70, 300], kv_heads, group, head_dim, 16, torch.bfloat16, {})
    scene = scene_for(triton_in(torch.bfloat16), shape)
    whole = scene.at_once()
    torch.testing.assert_close(whole, scene_for(reference, shape).at_once(), atol=0.3, rtol=0)
    for size in (7, 100, 1000):
        assert torch.equal(scene.in_chunks(size), whole)


def test_a_pool_past_32_bits_of_offsets(triton_in):
    kernels = triton_in(torch.float16)
    scene = scene_for(kernels, ([20], 1, 2, 64, 16, torch.float16, {}))
    near, far = scene.at_once(), 2**31 // (16 * 64) + 5
    scene.cache = new_cache(kernels, far + len(scene.blocks), 16, 1, 64, torch.float16)
    scene.blocks += far
    assert torch.equal(scene.at_once(), near)


@given(sampling_settings)
@without_shrinking(30)
def test_samples_match_the_reference(triton_in, reference, chosen):
    torch.manual_seed(0)
    logits = torch.randn(3, 101) * 2
    before = logits.clone()
    assert sample(triton_in(), logits, **chosen) == sample(reference, logits, **chosen)
    assert torch.equal(logits, before)


def test_a_vocabulary_of_several_blocks(triton_in, reference):
    torch.manual_seed(0)
    logits, tokens = (torch.randn(2, 20_001) * 8).round() / 4 + 0.0, ints([0, 20_000])
    results = []
    for kernels in (triton_in(), reference):
        sums = torch.empty(2, dtype=torch.int64)
        kernels.checksum(logits, sums)
        drawn = [sample(kernels, logits, **c) for c in ({"temperature": 0}, {}, {"top_p": 0.9})]
        results.append((sums, drawn, score(kernels, logits, tokens, 6)))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("temperature", [0, 1])
def test_non_finite_logits_still_give_a_valid_token(triton_in, bad, temperature):
    logits = torch.full((2, 11), bad)
    logits[1, 3:] = 0
    tokens = sample(triton_in(), logits, temperature=temperature, top_k=3, top_p=0.5)
    assert all(0 <= token < 11 for token in tokens)
