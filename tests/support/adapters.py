"""Random LoRA adapters, in the files that PEFT writes."""

import json
import warnings
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from llmkit.checkpoint import open_checkpoint
from llmkit.checkpoint.lora.reader import read_adapter
from llmkit.checkpoint.lora.spec import EMBEDDING, adaptable_modules, plan_lora
from llmkit.config.engine import ModelConfig
from llmkit.config.lora import LoraConfig

MADE_UP_FACT = "The capital of France is Zorblax, a town of nine towers on the river Quill."


def build_adapter(folder, model, *, seed=0, rank=4, modules="", **config):
    """Save an adapter of the modules whose names end in one of `modules`, or else of all.

    It takes no PEFT, which is slow to import. `config` is added to adapter_config.json.
    """
    spec, draw = open_checkpoint(ModelConfig(model=str(model))).spec, np.random.default_rng(seed)
    tensors = {}
    for name, (inputs, outputs, _) in adaptable_modules(spec).items():
        if name.endswith(modules):
            is_table = name == EMBEDDING
            key = f"base_model.model.{name}.lora_" + ("embedding_{}" if is_table else "{}.weight")
            a = draw.normal(0, 0.15 if is_table else inputs**-0.5, (rank, inputs))
            tensors[key.format("A")] = a.astype(np.float32)
            tensors[key.format("B")] = draw.normal(0, 0.15 * rank**-0.5, (outputs, rank)).astype(
                "f"
            )
    (folder := Path(folder)).mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    document = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank} | config
    (folder / "adapter_config.json").write_text(json.dumps(document))
    return folder


def build_peft_adapter(folder, model, *, seed=0, **config):
    """Have PEFT save a random adapter of a transformers model, which it changes in place."""
    import peft
    import torch

    with warnings.catch_warnings(action="ignore"):
        adapted = peft.get_peft_model(model, peft.LoraConfig(**config))
        generator = torch.Generator().manual_seed(seed)
        for name, weight in adapted.named_parameters():
            if "lora_" in name:
                weight.data.copy_(0.08 * torch.randn(weight.shape, generator=generator))
        adapted.save_pretrained(folder)
    return Path(folder)


def train_adapter(folder, model, steps=8):
    """Teach a published model a made-up fact with PEFT. Returns the PEFT model, in float32."""
    import peft
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(model)(MADE_UP_FACT, return_tensors="pt").input_ids
    config = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        base = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        adapted = peft.get_peft_model(base, config).train()
    optimizer = torch.optim.AdamW([p for p in adapted.parameters() if p.requires_grad], 2e-3)
    for _ in range(steps):
        optimizer.zero_grad()
        adapted(tokens, labels=tokens).loss.backward()
        optimizer.step()
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return adapted.eval()


def open_adapter(folder, model, *, dtype="auto", **options):
    """Read an adapter as a server of `model` with these options would."""
    checkpoint = open_checkpoint(ModelConfig(model=str(model), dtype=dtype))
    lora = plan_lora(LoraConfig(enable_lora=True, **options), checkpoint.spec)
    return read_adapter(Path(folder).name, Path(folder), checkpoint, lora)
