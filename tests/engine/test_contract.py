"""Batch invariance: a request's logits, compared by checksum, do not depend on anything else."""

import random

import pytest
import torch

from llmkit.engine.request import Request, TokenParams
from llmkit.kernels.cpu import CpuKernels
from llmkit.kernels.reference import ReferenceKernels
from tests.support.inline import InlineModel


def requests(*, prompt_logprobs=None):
    draw = random.Random(0)
    shared = [draw.randrange(400) for _ in range(40)]
    return [
        Request(
            str(index),
            shared + [draw.randrange(400) for _ in range(length)],
            TokenParams(
                max_tokens=24,
                seed=index,
                temperature=index % 2,
                top_p=0.9,
                repetition_penalty=1.2,
                prompt_logprobs=prompt_logprobs,
            ),
        )
        for index, length in enumerate([0, 1, 7, 23, 24, 230])
    ]


def trace(finished):
    assert all(len(request.checksums) >= 24 for request in finished)
    return [(list(request.tokens), list(request.checksums[-24:])) for request in finished]


def run_alone(model):
    finished = requests()
    model.run(*([request] for request in finished), depth=1, prefix_caching=False)
    return trace(finished)


@pytest.fixture(
    scope="module", params=["tiny_model", pytest.param("real_model", marks=pytest.mark.full)]
)
def name(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def model(name):
    return InlineModel(name, CpuKernels(threads=2))


@pytest.fixture(scope="module")
def alone(model):
    return run_alone(model)


@pytest.mark.parametrize(
    "sizes",
    [
        {},
        {"max_tokens": 7},
        {"max_tokens": 100, "max_span": 33},
        {"block_size": 48},
        {"depth": 3, "max_seqs": 3},
        {"eager": True},
    ],
    ids=str,
)
def test_any_batch_and_chunking(model, alone, sizes):
    batch = requests()
    model.run(batch, prefix_caching=False, **sizes)
    assert trace(batch) == alone


def test_a_cache_hit(model, alone):
    first, second = requests(), requests()
    model.run(first, second)
    assert [request.cached_tokens for request in second] == [32, 32, 32, 48, 48, 256]
    assert trace(first) == trace(second) == alone


def test_preemption(model, alone):
    batch = requests()
    scheduler = model.run(batch, num_blocks=19, prefix_caching=False)
    assert scheduler.counters.preemptions > 0
    assert trace(batch) == alone


def test_decoded_positions_recomputed_as_a_prompt(model, alone):
    params = TokenParams(max_tokens=1, prompt_logprobs=0)
    again = [Request(str(index), tokens[:-1], params) for index, (tokens, _) in enumerate(alone)]
    model.run(again)
    assert [list(request.checksums[-24:]) for request in again] == [sums for _, sums in alone]


def test_asking_for_prompt_logprobs(model, alone):
    batch = requests(prompt_logprobs=2)
    model.run(batch, max_tokens=150)
    assert trace(batch) == alone


@pytest.mark.parametrize("threads", [1, 3])
def test_any_number_of_threads(name, alone, threads):
    batch = requests()
    InlineModel(name, CpuKernels(threads)).run(batch)
    assert trace(batch) == alone


def test_control_the_reference_kernels_do_depend_on_the_batch(tiny_model):
    model, batch = InlineModel(tiny_model, ReferenceKernels(torch.device("cpu"))), requests()
    model.run(batch)
    assert [sums for _, sums in trace(batch)] != [sums for _, sums in run_alone(model)]
