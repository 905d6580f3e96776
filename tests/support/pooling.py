"""Pooling requests, and a way to run them in this process."""

import random

import numpy as np

from llmkit.engine.request import Request, TokenParams

FAULTY_TOKEN = 150  # no prompt below has it


def pooling_job(length, *, pooling="prompt", second_segment=0):
    """Return a random prompt, which tiny encoders and decoders can both read, and its params."""
    prompt = random.Random(length).choices(range(4, FAULTY_TOKEN), k=length)
    return prompt, TokenParams(max_tokens=0, pooling=pooling, second_segment=second_segment)


def pool_inline(inline, *waves, **sizes):
    """Run each wave of jobs on an `InlineModel`, and return all of their vectors in order."""
    spec, ids = inline.model.spec, map(str, range(sum(map(len, waves))))
    if spec.needs_whole_prompts:
        sizes |= {"whole_prompts": True, "chunked_prefill": False, "prefix_caching": False}
    if spec.encoder:
        sizes |= {"windows": (), "max_model_len": spec.max_positions}
    inline.run(*([Request(next(ids), *job) for job in wave] for wave in waves), **sizes)
    return [output.pooled for output in sorted(inline.outputs, key=lambda o: int(o.request_id))]


def bits(vectors):
    return [np.asarray(vector, np.float32).tobytes() for vector in vectors]
