"""Reads sentence_bert_config.json, which says how sentence-transformers runs the model itself.

A setting that would change the results is either applied or refused by name.
"""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from llmkit.checkpoint.fields import unsupported
from llmkit.checkpoint.files import convert, read_json

# For each `transformer_task`: the output that it takes from the model, and its name for it.
_OUTPUTS = {
    "feature-extraction": ("last_hidden_state", "token_embeddings"),
    "sequence-classification": ("logits", "scores"),
    "text-generation": ("logits", "causal_logits"),
    "any-to-any": ("logits", "causal_logits"),
}
# The tasks that suit the module after the Transformer, if there is one.
_TASKS = {
    "Pooling": ("feature-extraction",),
    "LogitScore": ("text-generation", "any-to-any"),
    "": ("feature-extraction", "sequence-classification"),
}
# sentence-transformers drops or replaces these arguments.
_HUB_KEYS = ("trust_remote_code", "token", "cache_dir", "revision", "subfolder", "local_files_only")
_MODEL_KEYS = ("dtype", "torch_dtype", "attn_implementation", "device_map", "use_safetensors")
_TOKENIZER_KEYS = ("model_max_length", "padding_side", "use_fast")
_PADDING_KEYS = ("padding", "padding_side", "pad_to_multiple_of", "return_tensors")
_TOKENIZER_DEFAULTS = {"truncation_side": "right"}
_CALL_DEFAULTS = {"truncation": "longest_first", "add_special_tokens": True}

_Arguments = dict[str, Any] | None
_Length = Annotated[float, Meta(ge=2)] | None  # transformers writes 1e30 for no limit


class _Modality(msgspec.Struct):
    method: str = "forward"
    method_output_name: Any = None


class _Lengths(msgspec.Struct):
    max_length: _Length = None
    model_max_length: _Length = None


class TransformerSettings(msgspec.Struct):
    """The keys of the file. Each `*_args` is the older name of the key below it."""

    max_seq_length: Annotated[int, Meta(ge=2)] | None = None
    do_lower_case: bool = False
    transformer_task: str | None = None
    module_output_name: str | None = None
    modality_config: dict[str, _Modality] | None = None
    tokenizer_name_or_path: str | None = None
    processing_kwargs: dict[str, _Arguments] | None = None
    config_args: _Arguments = None
    config_kwargs: _Arguments = None
    model_args: _Arguments = None
    model_kwargs: _Arguments = None
    tokenizer_args: _Arguments = None
    processor_kwargs: _Arguments = None

    @property
    def uses_chat_template(self) -> bool:
        return "message" in (self.modality_config or {})

    def max_length(self, path: Path) -> float | None:
        """The length at which a text is cut. Of the three keys, the most specific decides."""
        call = convert(path, (self.processing_kwargs or {}).get("text") or {}, _Lengths)
        loading = convert(path, self.tokenizer_args or self.processor_kwargs or {}, _Lengths)
        return call.max_length or loading.model_max_length or self.max_seq_length


def check_settings(
    path: Path, settings: TransformerSettings, next_module: str, document: Mapping[str, Any]
) -> None:
    """Raise ModelError for a setting that llmkit does not apply. `document` is config.json."""
    _check_output(path, settings, _TASKS[next_module])
    if name := settings.tokenizer_name_or_path:
        raise unsupported(path, f"tokenizer_name_or_path {name!r}", "the model's own tokenizer")
    tokenizer_path = path.with_name("tokenizer_config.json")
    tokenizer = read_json(tokenizer_path, dict[str, Any]) if tokenizer_path.exists() else {}
    for names, harmless, current in (
        (("config_args", "config_kwargs"), ("use_cache",), document),
        (("model_args", "model_kwargs"), _MODEL_KEYS, document),
        (("tokenizer_args", "processor_kwargs"), _TOKENIZER_KEYS, _TOKENIZER_DEFAULTS | tokenizer),
    ):
        for name in names:
            _check_arguments(path, name, getattr(settings, name), (*_HUB_KEYS, *harmless), current)
    calls = settings.processing_kwargs or {}
    for kind, accepted in (("common", _PADDING_KEYS), ("text", (*_PADDING_KEYS, "max_length"))):
        given = dict(calls.get(kind) or {})
        if given.get("truncation") is True:  # another spelling of the default
            del given["truncation"]
        _check_arguments(path, f"processing_kwargs.{kind}", given, accepted, _CALL_DEFAULTS)
    if settings.uses_chat_template:
        name, defaults = "processing_kwargs.chat_template", {"add_generation_prompt": False}
        _check_arguments(path, name, calls.get("chat_template"), (), defaults)


def _check_output(path: Path, settings: TransformerSettings, tasks: tuple[str, ...]) -> None:
    """Check that the next module gets the output that llmkit computes."""
    if task := settings.transformer_task:
        if task not in tasks:
            raise unsupported(path, f"transformer_task {task!r}", f"transformer_task {tasks[0]!r}")
        tasks = (task,)
    outputs, names = zip(*(_OUTPUTS[each] for each in tasks), strict=True)
    if (name := settings.module_output_name) not in (None, *names):
        raise unsupported(path, f"module_output_name {name!r}", f"module_output_name {names[0]!r}")
    for kind in ("text", "message"):
        own = (settings.modality_config or {}).get(kind)
        if own and (own.method != "forward" or own.method_output_name not in outputs):
            what = f"the output {own.method_output_name!r} of {own.method!r} in modality_config"
            raise unsupported(path, what, f"the output {outputs[0]!r} of 'forward'")


def _check_arguments(
    path: Path, name: str, given: _Arguments, harmless: Collection[str], current: Mapping[str, Any]
) -> None:
    """Refuse an argument unless it is `harmless`, or repeats the value that is in effect."""
    for key, value in (given or {}).items():
        if key not in harmless and value != current.get(key):
            instead = f"{key} {current[key]!r}" if key in current else "no such key"
            raise unsupported(path, f"{key} {value!r} in {name}", instead)
