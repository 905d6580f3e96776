"""The native Granite gives transformers' results on published weights."""

import random

import numpy as np
import pytest

from llmkit import LLM
from tests.models.accuracy import reference

MODEL = "ibm-granite/granite-4.0-350m"


@pytest.mark.full
def test_logprobs_and_greedy_tokens():
    prompts = [[791, 6864, 315, 9822, 374], random.Random(0).choices(range(100_000), k=70)]
    options = {"max_num_batched_tokens": 32, "max_model_len": 512, "spare_workers": False}
    with LLM(MODEL, model_impl="llmkit", dtype="float32", **options) as llm:
        logprobs = reference.llmkit_logprobs(llm, prompts)
        tokens = reference.llmkit_greedy(llm, prompts, 16)
    model = reference.load_transformers(MODEL, "float32")
    error = np.abs(logprobs - reference.transformers_logprobs(model, prompts)).max()
    print(f"{MODEL}: largest error {error:.1e}")
    assert error <= 1e-3
    assert tokens == reference.transformers_greedy(model, prompts, 16)
