"""Describes a draft head, and checks it against its target model."""

from pathlib import Path

from msgspec.structs import replace

from llmkit.checkpoint.config_json import read_config
from llmkit.checkpoint.declaration import find_declaration
from llmkit.checkpoint.fallback import FALLBACK
from llmkit.checkpoint.families import all_families, family_of
from llmkit.checkpoint.location import config_path, is_gguf_file
from llmkit.checkpoint.lora.spec import EMBEDDING, HEAD
from llmkit.checkpoint.quantization import with_quantization
from llmkit.checkpoint.spec import Checkpoint, HeadSpec, ModelSpec
from llmkit.checkpoint.weights import module_names
from llmkit.config.engine import ModelConfig
from llmkit.errors import ConfigError

_USE_NGRAM = 'Use "method": "ngram", or name a draft "model".'


def mtp_spec(location: Path, spec: ModelSpec, config: ModelConfig) -> ModelSpec:
    """Describe the MTP head of the model that `spec` describes. Only its first layer is used."""
    names = None if spec.family == FALLBACK else family_of(spec).mtp
    if not names:
        known = ", ".join(each.name for each in all_families().values() if each.mtp)
        raise ConfigError(f"llmkit runs MTP heads only in the families {known}. {_USE_NGRAM}")
    if is_gguf_file(location):
        raise ConfigError(f"llmkit does not load an MTP head from a GGUF file. {_USE_NGRAM}")
    path, document = config_path(location), read_config(location, config)
    if (document.get("text_config") or document).get(names.count_key) == 0:
        raise ConfigError(f"{path} has {names.count_key} 0, so it has no MTP head. {_USE_NGRAM}")
    layer = names.layer.format(n=spec.num_layers)
    head = replace(
        spec,
        head=HeadSpec(method="mtp", target_size=spec.hidden_size, layer=layer),
        num_layers=1,
        moe=spec.moe and replace(spec.moe, layers=(0,)),
        delta=None,
        vision=None,
    )
    # Many checkpoints quantize everything but this layer.
    return with_quantization(head, path, find_declaration(path, document), config)


def refuse_draft_head(spec: ModelSpec, name: str) -> None:
    """A head cannot run as a model of its own."""
    if spec.head:
        raise ConfigError(
            f"{name} is a draft head. Name the model that it was trained for. "
            f"--spec-model {name} adds the head to a server."
        )


def fit_head(head: Checkpoint, target: ModelSpec) -> Checkpoint:
    """Complete a head's description from its tensors and its target, or raise ConfigError."""
    own, stored = head.spec.head, module_names(head)
    assert own
    if target.family == FALLBACK:
        raise ConfigError(f"A model that transformers runs takes no draft head. {_USE_NGRAM}")
    if own.target_size != target.hidden_size:
        raise ConfigError(
            f"The draft head reads hidden states of {own.target_size} values, and the model's have "
            f"{target.hidden_size}. Choose a head that was trained for this model."
        )
    if own.method == "eagle3":
        own = _fit_eagle3(head, own, target, stored)
    elif names := family_of(head.spec).mtp:
        projection = names.projection.format(layer=own.layer)
        if head.weights and projection not in stored:
            raise ConfigError(f"{head.folder} lacks the MTP head's {projection!r}. {_USE_NGRAM}")
    # The head's keys and values are in the model's blocks, which have one type.
    return replace(head, spec=replace(head.spec, head=own, fp8_cache=target.fp8_cache))


def _fit_eagle3(head: Checkpoint, own: HeadSpec, target: ModelSpec, stored: set[str]) -> HeadSpec:
    depth, layers = target.num_layers, own.target_layers
    if own.default_layers:
        layers = (2, depth // 2, depth - 3)
    if not all(0 <= index <= depth for index in layers):
        raise ConfigError(
            f"The draft head reads the layers {list(layers)}, and the model has {depth}. "
            "Choose a head that was trained for this model."
        )
    is_narrower = head.spec.hidden_size != target.hidden_size
    if is_narrower and not layers:
        raise ConfigError("A draft head that reads the final hidden state must have its size.")
    shares_head = own.vocab_size == target.vocab_size and head.weights and HEAD not in stored
    return replace(
        own,
        target_layers=layers,
        has_embedding=is_narrower or EMBEDDING in stored,
        vocab_size=0 if shares_head and not is_narrower else own.vocab_size,
    )
