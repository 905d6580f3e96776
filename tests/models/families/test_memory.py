"""A worker's peak memory, as it loads large tensors and as it reads a very long prompt."""

import json
import math
import random
import re
import sys
from pathlib import Path

import pytest

from llmkit.checkpoint.config_json import read_spec
from llmkit.checkpoint.footprint import weight_bytes
from llmkit.checkpoint.sharding import shard_of
from llmkit.engine.request import TokenParams
from tests.support import rig as rig_module
from tests.support.families import build_family
from tests.support.rig import HANG_AFTER, Rig

pytestmark = [pytest.mark.full, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]

MIB, GIB = 2**20, 2**30
HIDDEN, VOCAB, EXPERTS, INNER = 2048, 270_000, 128, 1056


def peak_bytes(pid):
    return 1024 * int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


@pytest.fixture(scope="module")
def large_model(tmp_path_factory):
    """Zeros in a sparse file. The embedding and the fused experts are each over 1 GiB."""
    folder = tmp_path_factory.mktemp("large")
    config = {
        "architectures": ["Qwen3MoeForCausalLM"],
        "dtype": "bfloat16",
        "vocab_size": VOCAB,
        "hidden_size": HIDDEN,
        "intermediate_size": 1,
        "num_hidden_layers": 1,
        "num_attention_heads": 16,
        "num_experts": EXPERTS,
        "moe_intermediate_size": INNER,
        "tie_word_embeddings": True,
    }
    (folder / "config.json").write_text(json.dumps(config))
    layer = {
        **{f"self_attn.{part}_proj.weight": [HIDDEN, HIDDEN] for part in "qkvo"},
        **{f"self_attn.{part}_norm.weight": [128] for part in "qk"},
        **{f"{part}_layernorm.weight": [HIDDEN] for part in ("input", "post_attention")},
        "mlp.gate.weight": [EXPERTS, HIDDEN],
        "mlp.experts.gate_up_proj": [EXPERTS, 2 * INNER, HIDDEN],
        "mlp.experts.down_proj": [EXPERTS, HIDDEN, INNER],
    }
    shapes = {"model.embed_tokens.weight": [VOCAB, HIDDEN], "model.norm.weight": [HIDDEN]}
    shapes |= {f"model.layers.0.{name}": shape for name, shape in layer.items()}
    assert sum(2 * math.prod(shape) > GIB for shape in shapes.values()) == 2
    entries, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        entries[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + end)
    return folder


@pytest.mark.parametrize("ranks", [1, 2])
def test_loading_needs_the_ranks_own_weights_and_a_gibibyte(large_model, ranks):
    spec = read_spec(large_model)
    with Rig(large_model, tensor_parallel_size=ranks, spare_workers=False) as rig:
        for rank, pid in enumerate(rig.pids):
            own = weight_bytes(spec, shard_of(spec, rank, ranks)) * 12 // 16  # 12-bit packing
            peak = peak_bytes(pid)
            print(f"rank {rank} of {ranks}: weights {own // MIB} MiB, peak {peak // MIB} MiB")
            assert own < peak <= own + GIB


SMALL = {"hidden_size": 16, "intermediate_size": 16, "max_position_embeddings": 2**17}
SMALL |= {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 16}
DELTA = {"linear_num_key_heads": 1, "linear_num_value_heads": 1}


@pytest.mark.parametrize(
    ("family", "sizes", "step_tokens"),
    [("qwen2", {"num_hidden_layers": 1}, 2**17), ("qwen3_5", DELTA, 2048)],
    ids=["in one step", "hybrid, in chunks"],
)
def test_a_long_prompt_takes_linear_memory_and_is_not_taken_for_a_hang(
    tmp_path, monkeypatch, family, sizes, step_tokens
):
    monkeypatch.setattr(rig_module, "PATIENCE", 500)
    folder = build_family(tmp_path, family, **SMALL | sizes)[1]
    options = {"max_model_len": 2**17, "num_gpu_blocks_override": 2**13, "max_num_seqs": 1}
    options |= {"max_num_batched_tokens": step_tokens, "step_timeout": HANG_AFTER}
    with Rig(folder, spare_workers=False, **options) as rig:
        (pid,) = rig.pids
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # resets the peak that loading left
        before = peak_bytes(pid)
        for length in (25_000, 100_000):
            prompt = random.Random(length).choices(range(500), k=length)
            (outputs,) = rig.run([(prompt, TokenParams(max_tokens=2))])
            assert [error for *_, error in outputs] == [None, None]
            grown = peak_bytes(pid) - before
            print(f"{family}, {length} tokens: the peak grew by {grown / MIB:.0f} MiB")
            # One step's scores against every position would take 8 KiB a token, at the least.
            assert grown <= 16 * MIB + 1024 * length
        assert not rig.new_incidents()
