"""Published encoders agree with transformers. Run with -s to see the measured errors."""

import numpy as np
import pytest
import torch
import transformers

from llmkit.checkpoint.download import fetch_model
from llmkit.config.engine import ModelConfig
from llmkit.engine.request import TokenParams
from llmkit.kernels.cpu import CpuKernels
from tests.support.inline import InlineModel
from tests.support.pooling import bits, pool_inline

QUERY = "Why does ice float on water?"
TEXTS = [
    "Ice",
    "Ice is less dense than liquid water, because its molecules form an open lattice.",
    "Un café coûte 2,40 € à Lyon. 東京では三百円です。",
    "The ferry left the harbour an hour before dawn. " * 20,
]


@pytest.mark.full
@pytest.mark.parametrize(
    "name, length",
    [
        ("sentence-transformers/all-MiniLM-L6-v2", 256),
        ("intfloat/e5-small-v2", 512),
        ("cross-encoder/ms-marco-MiniLM-L6-v2", 512),
    ],
)
def test_a_published_encoder_is_right_and_invariant(name, length):
    folder = fetch_model(ModelConfig(model=name), weights=True)
    inline, is_reranker = InlineModel(folder, CpuKernels(threads=2)), "cross-encoder" in name
    spec = inline.model.spec
    assert (spec.dtype, spec.default_length) == ("float32", length)
    assert spec.pooling.activation == ("none" if is_reranker else "normalize")

    kind = "AutoModelForSequenceClassification" if is_reranker else "AutoModel"
    model = getattr(transformers, kind).from_pretrained(folder)
    tokenizer, jobs, wanted = transformers.AutoTokenizer.from_pretrained(folder), [], []
    for text in TEXTS:
        inputs = tokenizer(*[QUERY] * is_reranker, text, return_tensors="pt")
        second = int(inputs.token_type_ids.argmax())
        params = TokenParams(max_tokens=0, pooling="prompt", second_segment=second)
        jobs.append((inputs.input_ids[0].tolist(), params))
        with torch.inference_mode():
            output = model(**inputs)[0][0]
        wanted.append((output if is_reranker else output.mean(dim=0)).numpy())

    together = pool_inline(inline, jobs)
    error = np.abs(np.subtract(together, wanted)).max()
    print(f"\n{name}: {error:.1e}")
    assert error < 1e-4
    assert bits(pool_inline(inline, *([job] for job in jobs))) == bits(together)
