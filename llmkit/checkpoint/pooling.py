"""Decides whether a model generates or pools, and how it pools."""

import functools
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, cast

import msgspec
from msgspec import Meta

from llmkit.checkpoint.family import Family
from llmkit.checkpoint.fields import Size, unsupported
from llmkit.checkpoint.files import bad_value, convert, read_json
from llmkit.checkpoint.location import config_path, is_gguf_file, tokenizer_folder
from llmkit.checkpoint.sentence_modules import (
    MODULES_FILE,
    SentenceModules,
    has_pooling_module,
    module_configs,
    read_modules,
    torch_class,
)
from llmkit.checkpoint.spec import (
    DenseSpec,
    ModelSpec,
    OutputActivation,
    PoolingMethod,
    PoolingSpec,
)
from llmkit.config.engine import ModelConfig
from llmkit.config.pooling import parse_pooler_config
from llmkit.errors import ConfigError, ModelError

log = logging.getLogger(__name__)

CLASSIFIER_SUFFIX = "ForSequenceClassification"
_TOKENIZER_CONFIG, _TOKENIZER = "tokenizer_config.json", "tokenizer.json"
_ACTIVATIONS: dict[str, OutputActivation] = {
    "Identity": "none",
    "Sigmoid": "sigmoid",
    "Softmax": "softmax",
}
_BY_PROBLEM: dict[str | None, OutputActivation] = {
    "regression": "none",
    "multi_label_classification": "sigmoid",
}


class _CrossEncoderFields(msgspec.Struct):
    activation_fn: str | None = None


class _HeadFields(msgspec.Struct):
    """The keys of config.json that say which head a model has."""

    architectures: list[str] | None = None
    classifier_from_token: list[str] | None = None

    @property
    def is_classifier(self) -> bool:
        named = any(name.endswith(CLASSIFIER_SUFFIX) for name in self.architectures or ())
        return named or bool(self.classifier_from_token)


class _PoolingFields(_HeadFields):
    """The keys of config.json that only a pooling model has. vLLM's are usually overrides."""

    id2label: dict[int, str] | None = None
    num_labels: Annotated[int, Meta(ge=1, le=2**16)] | None = None
    problem_type: str | None = None
    sentence_transformers: _CrossEncoderFields | None = None
    sbert_ce_default_activation_function: str | None = None
    is_original_qwen3_reranker: bool = False
    method: str | None = None
    is_matryoshka: bool = False
    matryoshka_dimensions: list[Size] | None = None


class _TokenizerFields(msgspec.Struct):
    model_max_length: float | None = None  # transformers writes 1e30 for no limit


def pooling_reason(location: Path, document: Mapping[str, Any], config: ModelConfig) -> str | None:
    """Say what makes this a pooling model, whatever its family, or return None if nothing does."""
    if config.runner == "generate":
        return None
    if config.runner == "pooling":
        return "--runner pooling"
    if config.convert in ("embed", "classify"):
        return f"--convert {config.convert}"
    if convert(config_path(location), document, _HeadFields).is_classifier:
        return "its classification head"
    return f"its {MODULES_FILE}" if has_pooling_module(location) else None


def is_asked_to_pool(document: Mapping[str, Any], config: ModelConfig) -> bool:
    """Whether the user asks for a pooling model, as opposed to its files suggesting one."""
    converts = config.convert in ("embed", "classify") or document.get("classifier_from_token")
    return bool(config.runner == "pooling" or converts or config.pooler_config)


def pooling_files(folder: Path, document: Mapping[str, Any], config: ModelConfig) -> list[str]:
    """The small files that `read_pooling` reads if they exist, given the first ones."""
    is_encoder = "type_vocab_size" in document  # the family is not known yet
    is_listed = (folder / MODULES_FILE).exists()
    if not (is_encoder or is_listed or pooling_reason(folder, document, config)):
        return []
    tokenizer = [_TOKENIZER] if document.get("classifier_from_token") else []
    return [*module_configs(folder), _TOKENIZER_CONFIG, *tokenizer]


def refuse_pooler_config(config: ModelConfig) -> None:
    """Raise ConfigError if a model that generates was given --pooler-config."""
    if config.pooler_config:
        raise ConfigError(
            "--pooler-config is for a pooling model, and this one generates: "
            "add --runner pooling, or drop it."
        )


def read_pooling(
    location: Path,
    document: Mapping[str, Any],
    config: ModelConfig,
    family: Family[Any],
    spec: ModelSpec,
) -> PoolingSpec | None:
    """Describe how a model of a native family pools, or return None if it generates."""
    if not _pools(location, document, config, family):
        refuse_pooler_config(config)
        return None
    fields = convert(config_path(location), document, _PoolingFields)
    modules = SentenceModules() if is_gguf_file(location) else read_modules(location, document)
    if modules.default_prompt:
        _warn_of_prompt(modules.default_prompt)
    pooler = parse_pooler_config(config.pooler_config)
    if pooler.task and config.convert in ("embed", "classify") and pooler.task != config.convert:
        raise ConfigError(f"--convert is {config.convert}, and --pooler-config has another task.")
    asked = pooler.task or config.convert
    if asked == "classify" or (asked != "embed" and (fields.is_classifier or modules.label_tokens)):
        own = _classifier(location, fields, modules, family, spec)
    else:
        own = _embedder(fields, modules, spec)
    # Only a reranker's pairs go through the model's template.
    if modules.chat_template_file and (own.task, own.size) != ("classify", 1):
        what = "'message' in modality_config, which puts each text in the chat template"
        raise unsupported(modules.chat_template_file, what, "only 'text' there")
    return msgspec.structs.replace(
        own,
        method=cast(PoolingMethod | None, pooler.method) or own.method,
        activation=own.activation_for(pooler.use_activation),
        can_generate=not (spec.encoder or fields.is_classifier),
        lower_case=modules.lower_case,
        max_length=_max_length(location, modules, spec),
    )


def log_pooling(location: Path, config: ModelConfig, pooling: PoolingSpec) -> None:
    """Log how the model pools, and what decided that."""
    if parse_pooler_config(config.pooler_config).method:
        source = "from --pooler-config"
    elif has_pooling_module(location):
        source = f"from {MODULES_FILE}"
    else:
        source = "the default for a model with no Pooling module"
    log.info("Pooling: %s (%s). Activation: %s.", pooling.method, source, pooling.activation)


def _pools(
    location: Path, document: Mapping[str, Any], config: ModelConfig, family: Family[Any]
) -> bool:
    path, is_encoder = config_path(location), family.layer is None
    head = convert(path, document, _HeadFields)
    if config.runner == "generate":
        if is_encoder or head.is_classifier:
            kind = "an encoder" if is_encoder else "a classifier"
            raise ConfigError(f"{path} describes {kind}, which cannot generate: drop --runner.")
        return False
    headless = {name.replace("ForCausalLM", "Model") for name in family.architectures}
    headless -= {*family.architectures}
    is_headless = bool(head.architectures) and headless.issuperset(head.architectures or ())
    return is_encoder or is_headless or bool(pooling_reason(location, document, config))


def _default_method(spec: ModelSpec) -> PoolingMethod:
    return "cls" if spec.encoder else "last"


def _embedder(fields: _PoolingFields, modules: SentenceModules, spec: ModelSpec) -> PoolingSpec:
    sizes = tuple(fields.matryoshka_dimensions or ())
    return PoolingSpec(
        task="embed",
        method=modules.method or _default_method(spec),
        size=modules.dense[-1].outputs if modules.dense else spec.hidden_size,
        activation="normalize" if modules.normalizes or not modules.method else "none",
        matryoshka_sizes=sizes if sizes or fields.is_matryoshka else None,
        dense=modules.dense,
    )


def _classifier(
    location: Path,
    fields: _PoolingFields,
    modules: SentenceModules,
    family: Family[Any],
    spec: ModelSpec,
) -> PoolingSpec:
    path = config_path(location)
    if modules.method:
        raise ModelError(
            f"{location / MODULES_FILE} describes an embedding model, which has no classification "
            "head: serve it with --convert embed."
        )
    tokens, contrasts = _label_tokens(location, fields, modules, spec)
    dense: tuple[DenseSpec, ...] = ()
    if tokens:
        labels = fields.classifier_from_token or ["LABEL_0"]
        labels = labels[-1:] if contrasts else labels
    else:
        names = fields.id2label or {}
        count = fields.num_labels or len(names) or 2  # transformers leaves out its default of two
        labels = [names.get(index, f"LABEL_{index}") for index in range(count)]
        *inner, last = family.classifier
        bias, width = bool(spec.encoder), spec.hidden_size
        dense = (
            *(DenseSpec(name=name, outputs=width, bias=bias, activation="tanh") for name in inner),
            DenseSpec(name=last, outputs=count, bias=bias),
        )
    return PoolingSpec(
        task="classify",
        method=_default_method(spec),
        size=len(labels),
        activation=_classifier_activation(path, fields, modules, len(labels)),
        labels=tuple(labels),
        dense=dense,
        label_tokens=tokens,
        contrasts_tokens=contrasts,
        is_qwen3_reranker=fields.is_original_qwen3_reranker,
    )


def _classifier_activation(
    path: Path, fields: _PoolingFields, modules: SentenceModules, labels: int
) -> OutputActivation:
    """The activation that CrossEncoder would apply, or for several labels the usual one."""
    named = (
        modules.activation_class
        or (fields.sentence_transformers and fields.sentence_transformers.activation_fn)
        or fields.sbert_ce_default_activation_function
    )
    if not named:
        return "sigmoid" if labels == 1 else _BY_PROBLEM.get(fields.problem_type, "softmax")
    if torch_class(named) not in _ACTIVATIONS:
        raise unsupported(path, f"the activation {named!r}", "one of " + ", ".join(_ACTIVATIONS))
    return _ACTIVATIONS[torch_class(named)]


def _label_tokens(
    location: Path, fields: _PoolingFields, modules: SentenceModules, spec: ModelSpec
) -> tuple[tuple[int, ...], bool]:
    """The tokens whose logits are the outputs, if any, and whether two give one output."""
    path, words = config_path(location), fields.classifier_from_token or []
    tokens, contrasts = modules.label_tokens, len(modules.label_tokens) == 2
    if words or fields.is_original_qwen3_reranker:
        contrasts = fields.is_original_qwen3_reranker or fields.method == "from_2_way_softmax"
        if not contrasts and fields.method != "no_post_processing":
            raise ConfigError(
                "classifier_from_token needs is_original_qwen3_reranker in --hf-overrides, or the "
                "method from_2_way_softmax or no_post_processing."
            )
        if contrasts and len(words) != 2:
            raise ConfigError('classifier_from_token must be two tokens, such as ["no", "yes"].')
        tokens = _token_ids(tokenizer_folder(location) / _TOKENIZER, words)
    if tokens and spec.encoder:
        raise unsupported(path, "an encoder that scores with tokens", "a classification head")
    if any(token >= spec.vocab_size for token in tokens):
        raise bad_value(path, f"the token {max(tokens)} of a label is outside the vocabulary")
    return tokens, contrasts


def _token_ids(path: Path, words: list[str]) -> tuple[int, ...]:
    from tokenizers import Tokenizer

    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # the library raises no narrower type
        raise bad_value(path, f"classifier_from_token needs it: {error}") from None
    ids = []
    for word in words:
        if (token := tokenizer.token_to_id(word)) is None:
            raise ConfigError(f"classifier_from_token has {word!r}, which is no token of {path}.")
        ids.append(token)
    return tuple(ids)


def _max_length(location: Path, modules: SentenceModules, spec: ModelSpec) -> int | None:
    """The length at which sentence-transformers truncates, if the model has more positions."""
    length = modules.max_length
    path = location / _TOKENIZER_CONFIG
    if length is None and (spec.encoder or modules.is_listed) and path.exists():
        length = read_json(path, _TokenizerFields).model_max_length
    return int(length) if length and 2 <= length < spec.max_positions else None


@functools.cache
def _warn_of_prompt(name: str) -> None:
    log.warning(
        "sentence-transformers puts this model's prompt %r before each text, and llmkit does not. "
        "Add it to the inputs to get the same results.",
        name,
    )
