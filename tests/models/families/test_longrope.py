"""LongRoPE's factors follow --max-model-len, and never the batch."""

import json
import signal
import subprocess

import pytest
import torch

from llmkit.checkpoint.config_json import read_spec
from llmkit.config.engine import ModelConfig
from llmkit.errors import ModelError
from llmkit.kernels.cpu import CpuKernels
from tests.models.families.test_every_family import PROMPT, all_logprobs, assert_as_transformers
from tests.support.families import build_family
from tests.support.inline import InlineModel
from tests.support.rig import JOBS, Rig
from tests.support.servers import LLMKIT

ORIGINAL = 48  # shorter than PROMPT


@pytest.fixture(scope="module")
def phi(tmp_path_factory):
    folder = tmp_path_factory.mktemp("phi")
    return build_family(folder, "phi3", original_max_position_embeddings=ORIGINAL)


def spec_of(folder, **options):
    return read_spec(folder, ModelConfig(model="", model_impl="llmkit", **options))


@pytest.mark.parametrize("length", [None, -1, 10, ORIGINAL, ORIGINAL + 1, 2048])
def test_the_long_factors_need_a_longer_max_model_len(phi, length):
    spec, is_long = spec_of(phi[1], max_model_len=length), (length or 0) > ORIGINAL
    assert (spec.rope.divisors[-1], spec.max_positions) == (
        (16, 2048) if is_long else (2.5, ORIGINAL)
    )


def test_a_short_prompt_gets_the_long_factors_too(phi):
    """transformers takes those for all of a prompt that exceeds the original length."""
    saved, published = phi
    model = InlineModel(published, CpuKernels(2), dtype="float32", max_model_len=128)
    assert_as_transformers(saved, whole := all_logprobs(model, PROMPT, max_tokens=32))
    assert torch.equal(all_logprobs(model, PROMPT[:10]), whole[:9])


def test_there_is_a_factor_for_each_frequency(phi):
    with pytest.raises(ModelError, match="6 factors for 8 frequencies"):
        spec_of(phi[1], hf_overrides={"partial_rotary_factor": 1.0})


@pytest.mark.full
def test_a_replay_makes_the_same_choice(phi):
    with Rig(phi[1], max_model_len=512, spare_workers=False) as rig:
        wanted, streams = rig.run(JOBS), rig.submit(JOBS)
        rig.until(lambda: len(streams[-1].outputs) > 5)
        rig.signal(0, signal.SIGKILL)
        assert rig.finish(streams) == wanted
        (incident,) = rig.new_incidents()
        assert rig.manifest(incident)["checkpoint"]["spec"]["rope"]["scaling"] == "longrope_long"
    command = [*LLMKIT, "replay", incident.dump, "--json", "--trace"]
    report = json.loads(subprocess.run(command, capture_output=True, text=True).stdout)
    assert (report["verdict"], report["checksums_compared"] > 0) == ("clean", True)
