import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from llmkit.kernels.cpu import CpuKernels
from tests.support.kernels import AttentionCase, attention_extras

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


def test_a_nan_reaches_every_later_token(kernels):
    scene = AttentionCase(kernels, [300], 1, 1, 16, 16, torch.bfloat16)
    scene.qkv[0][5, 16] = torch.nan  # in a key
    assert scene.at_once()[5:].isnan().any(dim=1).all()
