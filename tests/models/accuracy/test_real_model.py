"""A trained model agrees with transformers. Run with -s to see the measured errors."""

import numpy as np
import pytest

from llmkit import LLM
from tests.models.accuracy.reference import (
    llmkit_greedy,
    llmkit_logprobs,
    load_transformers,
    transformers_greedy,
    transformers_logprobs,
)

NEW_TOKENS = 32
SMALL_CACHE = {"max_model_len": 4096, "num_gpu_blocks_override": 300}
KERNELS = ["cpu", pytest.param("reference", marks=pytest.mark.full)]

TEXTS = [
    "<|im_start|>user\nWhy does ice float on water?<|im_end|>\n<|im_start|>assistant\n",
    "The ferry left the harbour an hour before dawn. On the upper deck a woman in a grey coat "
    "counted the lights along the shore, and when the last of them had gone she opened the letter "
    "that she had carried, unread, since the end of the summer. It was shorter than she had "
    "feared. Her brother wrote that the roof had held, that the apples were in, and that",
    'def merge(left, right):\n    """Merge two sorted lists."""\n    merged = []\n'
    "    while left and right:\n        smaller = left if left[0] <= right[0] else right\n"
    "        merged.append(smaller.pop(0))\n",
    "Un café coûte 2,40 € à Lyon. 東京では三百円です。 Seven of them would cost 7 * 2.40 =",
]


@pytest.fixture(scope="module")
def prompts(real_model):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(real_model)(TEXTS)["input_ids"]


@pytest.fixture(scope="module")
def float32_model(real_model):
    return load_transformers(real_model, "float32")


@pytest.fixture(scope="module")
def exact_logprobs(float32_model, prompts):
    return transformers_logprobs(float32_model, prompts)


@pytest.mark.parametrize("kernels", KERNELS)
def test_float32_agrees(real_model, prompts, float32_model, exact_logprobs, kernels):
    with LLM(real_model, dtype="float32", kernels=kernels, **SMALL_CACHE) as llm:
        tokens = llmkit_greedy(llm, prompts, NEW_TOKENS)
        errors = np.abs(llmkit_logprobs(llm, prompts) - exact_logprobs)
    print(f"{len(errors)} logprobs: largest error {errors.max():.1e}, mean {errors.mean():.1e}")
    assert tokens == transformers_greedy(float32_model, prompts, NEW_TOKENS)
    assert errors.max() <= 1e-3


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.full
def test_the_default_mode_is_as_close_as_transformers_bfloat16(
    real_model, prompts, exact_logprobs, kernels
):
    with LLM(real_model, kernels=kernels, **SMALL_CACHE) as llm:
        ours = np.abs(llmkit_logprobs(llm, prompts) - exact_logprobs).mean()
    bfloat16_model = load_transformers(real_model, "bfloat16")
    theirs = np.abs(transformers_logprobs(bfloat16_model, prompts) - exact_logprobs).mean()
    print(f"mean error: llmkit {ours:.1e}, transformers in bfloat16 {theirs:.1e}")
    assert ours <= theirs


@pytest.mark.full
def test_float32_agrees_on_a_prompt_of_several_chunks(real_model, prompts, float32_model):
    picks = np.random.default_rng(0).integers(len(prompts), size=100)
    long_prompt = [token for pick in picks for token in prompts[pick]][:3000]
    with LLM(real_model, dtype="float32", max_num_batched_tokens=1000, **SMALL_CACHE) as llm:
        ours = llmkit_logprobs(llm, [long_prompt])
    errors = np.abs(ours - transformers_logprobs(float32_model, [long_prompt]))
    print(f"{len(errors)} logprobs: largest error {errors.max():.1e}, mean {errors.mean():.1e}")
    assert errors.max() <= 1e-3
