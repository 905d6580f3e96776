"""An EAGLE3 draft head: one Llama layer that reads the inputs of a few of a target's layers.

It is published apart from its target, in the format of the paper's code or of `speculators`.
"""

from collections.abc import Mapping
from typing import Annotated, Any

from msgspec import Meta

from llmkit.checkpoint.families import llama
from llmkit.checkpoint.family import Family, SpecChanges
from llmkit.checkpoint.fields import Fields, Size, SizeOrZero
from llmkit.checkpoint.spec import HeadSpec

_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"


class Eagle3Config(Fields, kw_only=True):
    model_type: str = "llama"
    draft_vocab_size: Size | None = None
    target_hidden_size: Size | None = None
    use_aux_hidden_state: bool = True
    eagle_aux_hidden_state_layer_ids: Annotated[list[SizeOrZero], Meta(max_length=64)] | None = None
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_before_residual: bool = False
    norm_output: bool = False


def recognises(document: Mapping[str, Any]) -> bool:
    """Some heads call themselves a `LlamaForCausalLM`."""
    kind = document.get("speculators_model_type")
    return kind == "eagle3" if kind else "draft_vocab_size" in document


def rewrite_config(document: dict[str, Any]) -> dict[str, Any]:
    layer, own = (document.get(key) or {} for key in ("transformer_layer_config", "eagle_config"))
    if not (isinstance(layer, dict) and isinstance(own, dict)):
        raise ValueError("transformer_layer_config and eagle_config must be objects")
    if isinstance(ids := own.get(_LAYER_IDS), list):  # these count the layers by their outputs
        own = own | {_LAYER_IDS: [each + 1 if isinstance(each, int) else each for each in ids]}
    defaults = {"norm_before_residual": True} if layer else {}
    return defaults | document | layer | own


def read_config(config: Eagle3Config) -> SpecChanges:
    if (config.draft_vocab_size or 0) > config.vocab_size:
        raise ValueError("draft_vocab_size is more than vocab_size")
    layers = config.eagle_aux_hidden_state_layer_ids if config.use_aux_hidden_state else ()
    head = HeadSpec(
        method="eagle3",
        target_size=config.target_hidden_size or config.hidden_size,
        target_layers=tuple(sorted(set(layers or ()))),
        default_layers=config.use_aux_hidden_state and not layers,
        vocab_size=config.draft_vocab_size or config.vocab_size,
        norm_before_fc=config.norm_before_fc,
        fc_norm=config.fc_norm,
        norm_before_residual=config.norm_before_residual,
        norm_output=config.norm_output,
    )
    return {"head": head, "tied_embeddings": False, "qk_norm": config.model_type == "qwen3"}


FAMILY = Family(
    name="eagle3",
    architectures=("LlamaForCausalLMEagle3", "Eagle3LlamaForCausalLM", "Eagle3Qwen3ForCausalLM"),
    recognises=recognises,
    config=Eagle3Config,
    rewrite_config=rewrite_config,
    supported_values={
        "model_type": ("llama", "qwen3"),
        "num_hidden_layers": (1,),
        "use_input_layernorm_in_first_layer": (True,),
        "use_last_layernorm": (True,),
        "use_mtp_layernorm": (False,),
    },
    read_config=read_config,
    layer=llama.layer,
    tensor_renames={r"^(model\.)?midlayer\.": "layers.0.", r"^model\.(?=fc|input_norm)": ""},
    unused_tensors=lambda spec: [r"^(t2d|d2t)$"],  # `d2t` is read only for a smaller vocabulary
)
