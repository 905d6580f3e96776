"""What the encoder families share: BERT's keys of config.json, and its tensors."""

from typing import Annotated

from msgspec import Meta

from llmkit.checkpoint.family import Family, SpecChanges
from llmkit.checkpoint.fields import Fields, Positions, Share
from llmkit.checkpoint.spec import Activation, EncoderSpec, ModelSpec
from llmkit.checkpoint.sublayers import LinearShape

_ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}
# The heads of other tasks, and the buffers that older checkpoints store.
_UNUSED = (r"^(pooler|classifier|cls|lm_head)\.", r"^embeddings\.(position|token_type)_ids$")


class EncoderConfig(Fields, kw_only=True):
    """The keys that every encoder has, with the defaults of transformers' BertConfig."""

    hidden_act: str = "gelu"
    max_position_embeddings: Positions = 512
    layer_norm_eps: Share = 1e-12
    type_vocab_size: Annotated[int, Meta(ge=1, le=2**10)] = 2
    pad_token_id: Annotated[int, Meta(ge=0)] | None = None


def encoder_family(
    name: str,
    class_prefix: str,
    *,
    tensor_prefix: str,
    classifier: tuple[str, str],
    positions_follow_padding: bool = False,
) -> Family[EncoderConfig]:
    """Declare a family that runs as `models.encoder.Encoder`."""

    def read_config(config: EncoderConfig) -> SpecChanges:
        padding = 1 if config.pad_token_id is None else config.pad_token_id
        encoder = EncoderSpec(
            activation=_ACTIVATIONS[config.hidden_act],
            token_types=config.type_vocab_size,
            padding_token=padding if positions_follow_padding else None,
        )
        positions = config.max_position_embeddings - encoder.first_position
        if positions < 2:
            raise ValueError(f"max_position_embeddings leaves no room after pad_token_id {padding}")
        return {"encoder": encoder, "max_positions": positions, "norm_eps": config.layer_norm_eps}

    tasks = ("Model", "ForSequenceClassification", "ForMaskedLM", "ForPreTraining")
    return Family(
        name=name,
        architectures=tuple(class_prefix + task for task in tasks),
        config=EncoderConfig,
        supported_values={
            "position_embedding_type": ("absolute",),
            "is_decoder": (False,),
            "is_causal": (False,),
            "use_bidirectional_attention": (True,),
            "add_cross_attention": (False,),
            "head_dim": (None,),
            "num_key_value_heads": (None,),
        },
        activations=tuple(_ACTIVATIONS),
        read_config=read_config,
        layer=None,
        classifier=classifier,
        tensor_renames={
            rf"^{tensor_prefix}\.": "",
            r"LayerNorm\.gamma$": "LayerNorm.weight",
            r"LayerNorm\.beta$": "LayerNorm.bias",
        },
        unused_tensors=lambda spec: list(_UNUSED),
    )


def encoder_linears(spec: ModelSpec) -> dict[str, LinearShape]:
    """The linear modules of one layer, which adapters may change."""
    hidden, inner = spec.hidden_size, spec.intermediate_size
    square = ("self.query", "self.key", "self.value", "output.dense")
    return {f"attention.{name}": LinearShape(hidden, hidden) for name in square} | {
        "intermediate.dense": LinearShape(hidden, inner),
        "output.dense": LinearShape(inner, hidden),
    }


def encoder_rows(spec: ModelSpec, encoder: EncoderSpec) -> int:
    """The size of an encoder's tables and matrices, in vectors of the hidden size."""
    tables = spec.vocab_size + encoder.first_position + spec.max_positions + encoder.token_types
    return tables + spec.num_layers * (4 * spec.hidden_size + 2 * spec.intermediate_size)
