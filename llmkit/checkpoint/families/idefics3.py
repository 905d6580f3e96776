"""SmolVLM and Idefics3: a Llama with a SigLIP encoder, which sees an image as square crops."""

import dataclasses

from llmkit.checkpoint.families import llama
from llmkit.checkpoint.vision import read_idefics3

FAMILY = dataclasses.replace(
    llama.FAMILY,
    name="idefics3",
    architectures=("Idefics3ForConditionalGeneration", "SmolVLMForConditionalGeneration"),
    supported_values={"model_type": ("llama",)},  # of the language model
    tensor_renames={
        r"^model\.text_model\.": "model.",
        r"^model\.(vision_model|connector)\.": "vision.",
    },
    read_vision=read_idefics3,
    gguf=None,
)
