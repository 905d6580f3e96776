"""CPU time and peak memory of loading a GPTQ mixture of experts that has many small tensors."""

import argparse
import json
import multiprocessing
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import save_file

from llmkit.checkpoint import open_checkpoint
from llmkit.checkpoint.sharding import shard_of
from llmkit.checkpoint.spec import Checkpoint
from llmkit.config.engine import ModelConfig
from llmkit.kernels.cpu import CpuKernels
from llmkit.models import load_model

HIDDEN, INNER, GROUP, VOCAB = 128, 64, 64, 512
EXPERTS = 130  # so that 32 layers have 50,000 tensors


def write_checkpoint(folder: Path, layers: int, experts: int, shards: int = 1) -> int:
    """Save a Qwen3-MoE whose experts have 12 tensors each. Returns the number of tensors."""

    def ones(*shape: int) -> np.ndarray:
        return np.ones(shape, np.float16)

    layer = {f"self_attn.{part}_proj.weight": ones(HIDDEN, HIDDEN) for part in "qkvo"}
    layer |= {f"self_attn.{part}_norm.weight": ones(HIDDEN // 2) for part in "qk"}
    layer |= {f"{part}_layernorm.weight": ones(HIDDEN) for part in ("input", "post_attention")}
    layer["mlp.gate.weight"] = ones(experts, HIDDEN)
    sizes = {"gate": (HIDDEN, INNER), "up": (HIDDEN, INNER), "down": (INNER, HIDDEN)}
    for part, (inputs, outputs) in sizes.items():
        packed = {
            "qweight": np.ones((inputs // 8, outputs), np.int32),
            "qzeros": np.full((inputs // GROUP, outputs // 8), 0x77777777, np.int32),
            "scales": ones(inputs // GROUP, outputs),
            "g_idx": np.arange(inputs, dtype=np.int32) // GROUP,
        }
        for index in range(experts):
            layer |= {f"mlp.experts.{index}.{part}_proj.{k}": v for k, v in packed.items()}
    tensors = {"model.embed_tokens.weight": ones(VOCAB, HIDDEN), "model.norm.weight": ones(HIDDEN)}
    tensors |= {f"model.layers.{i}.{k}": v for i in range(layers) for k, v in layer.items()}

    folder.mkdir(exist_ok=True)
    names, weight_map = list(tensors), {}
    for shard in range(shards):
        own = names[len(names) * shard // shards : len(names) * (shard + 1) // shards]
        save_file({name: tensors[name] for name in own}, folder / f"model-{shard}.safetensors")
        weight_map |= dict.fromkeys(own, f"model-{shard}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    config = {
        "architectures": ["Qwen3MoeForCausalLM"],
        "dtype": "float16",
        "vocab_size": VOCAB,
        "hidden_size": HIDDEN,
        "intermediate_size": INNER,
        "num_hidden_layers": layers,
        "num_attention_heads": 2,
        "head_dim": HIDDEN // 2,
        "num_experts": experts,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": INNER,
        "tie_word_embeddings": True,
        "quantization_config": {"quant_method": "gptq", "group_size": GROUP, "sym": True},
    }
    (folder / "config.json").write_text(json.dumps(config))
    return len(tensors)


def resident_mib(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def load(checkpoint: Checkpoint, ranks: int) -> tuple[float, float]:
    """Load the first rank. Returns the CPU seconds, and by how many MiB the peak memory grew."""
    torch.set_num_threads(1)
    kernels = CpuKernels(threads=1)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, began = resident_mib("VmRSS"), time.process_time()
    load_model(checkpoint, kernels, shard_of(checkpoint.spec, 0, ranks))
    return time.process_time() - began, resident_mib("VmHWM") - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs="+", default=[2, 8, 32])
    parser.add_argument("--shards", type=int, default=1, help="the number of weight files")
    parser.add_argument("--ranks", type=int, default=1, choices=[1, 2])
    args = parser.parse_args()
    print("tensors  files MiB  host s  worker s  us a tensor  peak growth MiB")
    for layers in args.layers:
        with tempfile.TemporaryDirectory() as name:
            count = write_checkpoint(Path(name), layers, EXPERTS, args.shards)
            size = sum(path.stat().st_size for path in Path(name).glob("*.safetensors")) / 2**20
            began = time.process_time()
            checkpoint = open_checkpoint(ModelConfig(model=name))
            host = time.process_time() - began
            # A new process for each load, so that none reuses the memory that another freed.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                worker, peak = pool.submit(load, checkpoint, args.ranks).result()
        each = 1e6 * (host + worker) / count
        print(f"{count:7,} {size:10.0f} {host:7.2f} {worker:9.2f} {each:12.0f} {peak:16.0f}")


if __name__ == "__main__":
    main()
