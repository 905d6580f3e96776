import dataclasses

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from llmkit.kernels.cpu import CpuKernels
from tests.support.kernels import (
    AttentionCase,
    LatentCase,
    assert_crops_attend_both_ways,
    assert_the_first_key_is_hidden,
    attention_extras,
    latent_extras,
)

attention_cases = st.tuples(
    st.lists(st.integers(1, 70), min_size=1, max_size=4),
    st.integers(1, 3),
    st.integers(1, 8),
    st.sampled_from([2, 16, 20, 64, 80]),
    st.sampled_from([16, 48]),
    st.sampled_from([torch.bfloat16, torch.float16, torch.float32]),
    attention_extras,
)
LONG = ([600, 256, 257], 2, 3, 32, 16, torch.float32)  # crosses the softmax's segments
WINDOWED = (*LONG, {"window": 200})


@given(attention_cases)
@example(LONG)
@example(WINDOWED)
@settings(max_examples=40)
def test_attention_and_cache_match_the_reference(cpu, reference, scene):
    if len(scene) > 6 and scene[6].get("norms"):  # a key may then round the other way
        scene = (*scene[:5], torch.float32, scene[6])
    ours, theirs = AttentionCase(cpu, *scene), AttentionCase(reference, *scene)
    torch.testing.assert_close(ours.at_once(), theirs.at_once(), atol=5e-5, rtol=1e-4)
    torch.testing.assert_close(
        cpu.unpack_cache(ours.cache, ours.blocks),
        reference.unpack_cache(theirs.cache, theirs.blocks),
        atol=1e-5 if ours.norms else 0,
        rtol=0,
        equal_nan=True,
    )


@given(attention_cases, st.integers(2, 40))
@example(LONG, 100)
@example(WINDOWED, 100)
@settings(max_examples=25)
def test_attention_is_the_same_in_prefill_chunks_and_decode(cpu, scene, chunk):
    whole = AttentionCase(cpu, *scene).at_once()
    assert torch.equal(AttentionCase(cpu, *scene).in_chunks(chunk), whole)
    assert torch.equal(AttentionCase(cpu, *scene).in_chunks(1), whole)


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize("window", [0, 300])
def test_segments_split_among_threads_match_prefill_exactly(cpu, threads, window):
    lengths, drafts = [1100, 40, 515, 768], [3, 1, 7, 2]
    shape = (lengths, 3, 3, 33, 16, torch.bfloat16, {"window": window, "partial": True})
    whole = AttentionCase(cpu, *shape).at_once().split(lengths)
    scene = AttentionCase(CpuKernels(threads), *shape)
    scene.at_once()
    spans = [(slot, range(n - drafts[slot], n)) for slot, n in enumerate(lengths)]
    assert torch.equal(scene.step(spans), torch.cat([whole[s][span.start :] for s, span in spans]))


latent_cases = st.tuples(
    st.lists(st.integers(1, 70), min_size=1, max_size=3),
    st.integers(1, 20),
    st.sampled_from([6, 32, 80]),
    st.sampled_from([2, 16, 64]),
    st.sampled_from([16, 48]),
    st.sampled_from([torch.bfloat16, torch.float16, torch.float32, torch.uint8]),
    latent_extras,
)
# Of the outputs, where a normalised latent rounds to the neighbour of the reference's.
LATENT_TOLERANCE = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}


@given(latent_cases, st.integers(2, 40))
@example(([600, 256], 128, 512, 64, 16, torch.bfloat16, {"interleaved": True}), 300)
@example(([300], 4, 48, 16, 16, torch.uint8, {"scales": (0.25, 0.25)}), 100)
@settings(max_examples=25)
def test_latent_attention_is_right_and_the_same_in_prefill_and_decode(cpu, reference, scene, chunk):
    whole, wanted = LatentCase(cpu, *scene).at_once(), LatentCase(reference, *scene).at_once()
    torch.testing.assert_close(whole, wanted, atol=LATENT_TOLERANCE.get(scene[5], 1e-4), rtol=0)
    assert torch.equal(LatentCase(cpu, *scene).in_chunks(chunk), whole)
    assert torch.equal(LatentCase(cpu, *scene).in_chunks(1), whole)


@pytest.mark.parametrize("case", [AttentionCase, LatentCase])
def test_the_first_position_can_be_hidden(cpu, reference, case):
    shape = ([300], 2, 4, 16, 16, torch.float32)
    wanted = case(reference, *shape)
    wanted.cache = dataclasses.replace(wanted.cache, first_position=1)
    got = assert_the_first_key_is_hidden(case(cpu, *shape))
    torch.testing.assert_close(got, wanted.at_once()[1:], atol=5e-5, rtol=1e-4)


@pytest.mark.parametrize("threads", [1, 5])
@pytest.mark.parametrize("window", [0, 21])
def test_the_tokens_of_a_crop_see_each_other(reference, threads, window):
    assert_crops_attend_both_ways(CpuKernels(threads), reference, window)


def test_a_nan_reaches_every_later_token(kernels):
    scene = AttentionCase(kernels, [300], 1, 1, 16, 16, torch.bfloat16)
    scene.qkv[0][5, 16] = torch.nan  # in a key
    assert scene.at_once()[5:].isnan().any(dim=1).all()
