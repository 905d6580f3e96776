"""Qwen3-VL: Qwen3 with a vision encoder, whose tokens have RoPE positions in two dimensions."""

import dataclasses

from llmkit.checkpoint.families import qwen3
from llmkit.checkpoint.vision import read_qwen3_vl

FAMILY = dataclasses.replace(
    qwen3.FAMILY,
    name="qwen3_vl",
    architectures=("Qwen3VLForConditionalGeneration",),
    tensor_renames={r"^model\.(language_model\.)+": "model.", r"^(model\.)?visual\.": "vision."},
    read_vision=read_qwen3_vl,
    gguf=None,
)
