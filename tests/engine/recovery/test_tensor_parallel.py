"""A sharded model computes what a whole one does, and is batch-invariant."""

import ipaddress

import msgspec
import numpy as np
import psutil
import pytest

from llmkit import LLM
from llmkit.errors import ConfigError
from tests.support.checkpoints import build_checkpoint
from tests.support.rig import JOBS, Rig, job

TOLERANCE = 1e-3
SCORED = job(JOBS[3][0], max_tokens=20, logprobs=5, prompt_logprobs=5)
BIASED = {"attention_bias": True, "mlp_bias": True}
# Over three ranks: one has a KV head to itself, and two split the three query heads of the other.
AWKWARD = {"num_key_value_heads": 2, "tie_word_embeddings": True, **BIASED}


def open_rig(model, ranks, **options):
    return Rig(model, tensor_parallel_size=ranks, dtype="float32", spare_workers=False, **options)


def logprobs(rig):
    """The logprobs of each token and its likeliest alternatives, in prefill and greedy decode."""
    (stream,) = streams = rig.submit([SCORED])
    rig.finish(streams)
    entries = stream.outputs[0].prompt_logprobs + [output.logprobs for output in stream.outputs]
    return np.array([[entry.logprob, *entry.top_logprobs] for entry in entries])


def check_against_one_rank(rig, model, **options):
    with open_rig(model, 1, **options) as whole:
        assert np.abs(logprobs(rig) - logprobs(whole)).max() <= TOLERANCE


class TestThreeRanks:
    """A sum of two is the same in either order, so only three can show a varying one."""

    @pytest.fixture(scope="class")
    @staticmethod
    def model(tmp_path_factory):
        return build_checkpoint(tmp_path_factory.mktemp("awkward"), **AWKWARD)

    @pytest.fixture(scope="class")
    @staticmethod
    def rig(model):
        with open_rig(model, 3, max_num_batched_tokens=97) as rig:
            yield rig

    def test_agrees_with_one_rank(self, rig, model):
        check_against_one_rank(rig, model)

    def test_alone_batched_and_chunked_are_bit_for_bit_equal(self, rig):
        short = [(p, msgspec.structs.replace(params, max_tokens=12)) for p, params in JOBS]
        alone = [rig.run([each])[0] for each in short]
        assert rig.run(short) == alone
        assert rig.run(short[::-1]) == alone[::-1]  # the prompts are cut in other places

    def test_prefill_equals_decode(self, rig):
        prompt = JOBS[0][0]
        (decoded,) = rig.run([job(prompt, max_tokens=12, logprobs=5)])
        whole = prompt + [token for token, *_ in decoded]
        (((_, _, prefilled, _, _),),) = rig.run([job(whole, max_tokens=1, prompt_logprobs=5)])
        assert prefilled[-12:] == [entry for _, entry, *_ in decoded]

    def test_ranks_listen_only_on_loopback(self, rig):
        for pid in rig.pids:
            sockets = psutil.Process(pid).net_connections("inet")
            addresses = [s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN]
            assert addresses
            assert all(ipaddress.ip_address(address).is_loopback for address in addresses)


@pytest.mark.full
@pytest.mark.parametrize(
    ("ranks", "kernels", "shape"),
    [(2, "reference", BIASED), (2, "cpu", {"num_key_value_heads": 1, "intermediate_size": 131})],
    ids=["reference-uneven-heads", "cpu-one-kv-head"],
)
def test_layouts_agree_with_one_rank(tmp_path, ranks, kernels, shape):
    with open_rig(build_checkpoint(tmp_path, **shape), ranks, kernels=kernels) as rig:
        check_against_one_rank(rig, tmp_path, kernels=kernels)


@pytest.mark.full
def test_nine_heads_of_a_real_model_split_in_two(real_model):
    with open_rig(real_model, 2) as rig:
        check_against_one_rank(rig, real_model)


def test_too_many_ranks_are_refused(tiny_model):
    with pytest.raises(ConfigError, match=r"^--tensor-parallel-size 7 .* at most 6\.$"):
        LLM(tiny_model, tensor_parallel_size=7)


@pytest.mark.full
def test_a_large_sum_in_pieces_has_the_bits_of_small_whole_ones(tiny_model):
    prompt = np.random.default_rng(0).integers(400, size=1500).tolist()
    scored, results = job(prompt, max_tokens=2, prompt_logprobs=0), []
    for step_tokens in (2048, 300):
        sizes = {"max_model_len": 2048, "max_num_batched_tokens": step_tokens}
        with open_rig(tiny_model, 3, **sizes) as rig:
            results.append(rig.run([scored]))
    assert results[0] == results[1]
