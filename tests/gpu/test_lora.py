"""Adapters on the Triton kernels: padded steps and the self-test."""

import logging

import pytest
import torch

from llmkit.checkpoint.lora.spec import LoraSpec
from llmkit.engine.request import Request, TokenParams
from llmkit.engine.worker import selftest
from tests.support.adapters import build_adapter, open_adapter
from tests.support.inline import InlineModel

full = pytest.mark.full
SMALL = {"max_model_len": 32, "max_seqs": 4, "max_tokens": 16, "max_span": 16}
LORA = LoraSpec(slots=2, max_rank=8, dtype="float32")


@pytest.fixture(scope="module")
def adapters(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    return [
        open_adapter(
            build_adapter(folder / str(rank), tiny_model, seed=rank, rank=rank),
            tiny_model,
            dtype="float32",
        )
        for rank in (8, 3)
    ]


def requests(adapters, max_tokens=2):
    params = TokenParams(max_tokens=max_tokens, logprobs=0)
    return [Request(str(n), [5, 6, 7], params, adapter=each) for n, each in enumerate(adapters)]


def logprobs(model, batch, **options):
    model.run(batch, **SMALL | options)
    return [output.logprobs.logprob for output in model.outputs]


@pytest.mark.parametrize("quantization", [None, pytest.param("int8", marks=full)])
def test_a_padded_step_is_right(tiny_model, triton_in, reference, adapters, quantization):
    def run(kernels):
        model = InlineModel(tiny_model, kernels, dtype="float32", quantization=quantization)
        return logprobs(model, requests([adapters[0], None, adapters[1]], 1), lora=LORA)

    wanted = run(reference)
    assert len({round(each, 2) for each in wanted}) == 3
    assert run(triton_in()) == pytest.approx(wanted, abs=1e-4)


@full
def test_padded_batches_match_eager_single_requests_exactly(tiny_model, triton_in, adapters):
    model = InlineModel(tiny_model, triton_in(torch.bfloat16), dtype="bfloat16")
    together, alone = (requests([adapters[0], None, adapters[1]]) for _ in range(2))
    model.run(together, lora=LORA, **SMALL)
    model.run(*([each] for each in reversed(alone)), lora=LORA, eager=True, **SMALL)
    assert [list(each.checksums) for each in together] == [list(each.checksums) for each in alone]
    assert len({each.checksums[0] for each in together}) == 3


def run_self_test(tiny_model, kernels):
    dtype = str(kernels.activation_dtype).removeprefix("torch.")
    model = InlineModel(tiny_model, kernels, dtype=dtype).model
    selftest.replace_failing_kernels(model, kernels, 16, (2, 1), LORA)


@full
def test_the_self_test_passes_correct_kernels(tiny_model, triton_in, caplog):
    run_self_test(tiny_model, triton_in(torch.float16))
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


@full
def test_the_self_test_replaces_only_wrong_kernels(tiny_model, triton_in, caplog):
    right = (kernels := triton_in()).lora_shrink

    def varies_by_slot(x, lora, rows, out):
        right(x, lora, rows, out)
        out.mul_(1 + 1e-6 * (int(rows.bounds[1]) < int(rows.bounds[2])))

    kernels.lora_shrink = varies_by_slot
    run_self_test(tiny_model, kernels)
    assert "lora_shrink depends on the batch. Trying one tile" in caplog.text
    assert kernels.build_id().endswith("one tile, reference lora_shrink")


@full
@pytest.mark.parametrize("kernel", ["lora_embed", "lora_expand"])
def test_the_self_test_notices_a_missing_update(tiny_model, triton_in, kernel):
    setattr(kernels := triton_in(torch.bfloat16), kernel, lambda *arguments: None)
    model = InlineModel(tiny_model, kernels, dtype="bfloat16").model
    assert list(selftest._first_fault(model, kernels, 16, (1,), LORA)) == [kernel]
