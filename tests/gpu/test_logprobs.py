"""The logprobs options on the Triton kernels."""

import pytest
import torch

from llmkit.kernels.triton import TritonKernels
from tests.support.checkpoints import build_checkpoint
from tests.support.inline import InlineModel
from tests.support.logprobs import WIDE_VOCAB, logprob_jobs, run_inline

SMALL = {"max_model_len": 16, "max_seqs": 10, "max_tokens": 40, "max_span": 40}
JOBS = logprob_jobs(2, logit_bias={20: 2.0})

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def wide_model(tmp_path_factory):
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 3, "num_key_value_heads": 1}
    folder = tmp_path_factory.mktemp("wide")
    return build_checkpoint(folder, hidden_size=60, vocab_size=WIDE_VOCAB, **sizes)


def run(folder, kernels, **options):
    return run_inline(InlineModel(folder, kernels, dtype="float32"), JOBS, **SMALL, **options)


def check_close(got, wanted):
    for ours, theirs in zip(got[:-1], wanted[:-1], strict=True):  # the last job has no logprobs
        for one, other in zip(ours, theirs, strict=True):
            a, b = one.logprobs, other.logprobs
            assert (a.token_id, a.top_ids[:5]) == (b.token_id, b.top_ids[:5])
            values = pytest.approx([b.logprob, *b.top_logprobs], abs=1e-3)
            assert [a.logprob, *a.top_logprobs] == values


def test_they_match_the_reference_and_do_not_depend_on_the_batch(wide_model, triton_in, reference):
    together = run(wide_model, triton_in())
    assert together == run(wide_model, triton_in(), together=False, eager=True, depth=1)
    check_close(together, run(wide_model, reference))


def test_they_keep_cudas_rules_on_devices_and_copies(wide_model, reference, gpus):
    got = run(wide_model, TritonKernels(torch.device("cuda:0"), torch.float32))
    check_close(got, run(wide_model, reference))
