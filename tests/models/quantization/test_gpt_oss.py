"""gpt-oss's MXFP4 experts give the results of the weights that transformers unpacks."""

import json
import shutil

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from llmkit.checkpoint import footprint, open_checkpoint
from llmkit.checkpoint.config_json import read_spec
from llmkit.checkpoint.shapes import SHAPES
from llmkit.checkpoint.sharding import shard_of
from llmkit.checkpoint.spec import RopeSpec
from llmkit.config.engine import ModelConfig
from llmkit.engine.worker.tracing import TracingKernels
from llmkit.errors import ModelError
from llmkit.kernels.cpu import CpuKernels
from tests.models.families.test_every_family import (
    PROMPT,
    all_logprobs,
    assert_as_transformers,
    requests,
    trace,
)
from tests.models.quantization.test_models import (
    REFERENCE,
    assert_survives_a_kill_and_replays,
    logprobs,
    matrices,
)
from tests.support.checkpoints import edit_json
from tests.support.families import build_family
from tests.support.inline import InlineModel

MXFP4 = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """A checkpoint with random codes, and one with the same weights as floats."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    plain, packed = build_family(tmp_path_factory.mktemp("gpt_oss"), "gpt_oss")
    floats = {name: each.clone() for name, each in load_file(plain / "model.safetensors").items()}
    codes, generator = dict(floats), torch.Generator().manual_seed(0)
    for name in [name for name in floats if name.endswith("_proj")]:
        experts, inputs, outputs = codes.pop(name).shape
        shape, options = (experts, outputs, inputs // 32), {"generator": generator}
        blocks = torch.randint(256, (*shape, 16), **options).byte()
        scales = torch.randint(120, 124, shape, **options).byte()
        codes |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        floats[name] = convert_moe_packed_tensors(blocks, scales)
    save_file(floats, plain / "model.safetensors", metadata={"format": "pt"})
    save_file(codes, packed / "model.safetensors")
    edit_json(packed / "config.json", quantization_config=MXFP4)
    return packed, plain


def test_logits_are_those_of_transformers(folders):
    packed, plain = folders
    for kernels in (CpuKernels(2), REFERENCE):
        assert_as_transformers(plain, logprobs(packed, kernels, quantization="mxfp4"))


@pytest.mark.parametrize("options", [{}, {"load_format": "dummy"}])
def test_only_the_experts_are_packed(folders, options):
    for name, matrix in matrices(folders[0], 1, 3, **options)[0].items():
        assert bool(matrix.groups) == (".experts." in name), name


def test_it_is_batch_invariant_and_passes_a_trace(folders):
    model = InlineModel(folders[0], CpuKernels(2))
    alone, together = requests(), requests()
    model.run(*([each] for each in alone), prefix_caching=False)
    model.run(together, max_tokens=50)
    assert trace(together) == trace(alone)
    traced = InlineModel(folders[0], CpuKernels(2), dtype="float32")
    traced.kernels = TracingKernels(traced.kernels)
    assert_as_transformers(folders[1], all_logprobs(traced, PROMPT[:20], eager=True))


def test_floats_can_be_quantized_while_they_load(folders):
    exact, rounded = (logprobs(folders[1], CpuKernels(2), quantization=q) for q in (None, "int8"))
    assert 0 < (exact - rounded).abs().median() < 0.05


@pytest.mark.full
def test_two_ranks_a_kill_and_a_replay(folders):
    assert_survives_a_kill_and_replays(folders[0], tensor_parallel_size=2)


@pytest.mark.full
def test_the_triton_kernels(folders, pytestconfig):
    from llmkit.kernels.triton import TritonKernels

    device = torch.device("cuda:0" if pytestconfig.getoption("--gpu") else "cpu")
    model = InlineModel(folders[0], TritonKernels(device, torch.float32), dtype="float32")
    got = all_logprobs(model, PROMPT[:6], max_tokens=4, max_model_len=64, max_seqs=2)
    assert_as_transformers(folders[1], got)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({"quant_method": "fp8"}, "quantization 'fp8'.*one of mxfp4"), (None, "declares no quant")],
)
def test_another_format_is_refused_by_name(folders, tmp_path, settings, cause):
    folder = shutil.copytree(folders[0], tmp_path / "model")
    edit_json(folder / "config.json", quantization_config=settings)
    with pytest.raises(ModelError, match=cause):
        open_checkpoint(ModelConfig(model=str(folder)))


def test_the_120b_takes_under_65_gibibytes(tmp_path):
    sizes = {"vocab_size": 201088, "hidden_size": 2880, "intermediate_size": 2880}
    sizes |= {"num_hidden_layers": 36, "num_attention_heads": 64, "quantization_config": MXFP4}
    (tmp_path / "config.json").write_text(json.dumps(sizes | {"model_type": "gpt_oss"}))
    spec = read_spec(tmp_path)
    assert (spec.rope.theta, spec.rope.factor, spec.rope.whole_bounds) == (150_000, 32, False)
    assert replace(spec, rope=RopeSpec(), quantization=None) == SHAPES["gpt-oss-120b"]
    assert 61 < footprint.weight_bytes(spec, shard_of(spec, 0, 1)) / 2**30 < 65
