"""Reads the files in which sentence-transformers describes what follows a model.

Every module of modules.json is either understood or refused, since a skipped one would give
vectors that look right and are not.
"""

from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from llmkit.checkpoint.fields import Size, unsupported
from llmkit.checkpoint.files import bad_value, convert, read_json
from llmkit.checkpoint.sentence_settings import TransformerSettings, check_settings
from llmkit.checkpoint.spec import Activation, DenseSpec, PoolingMethod
from llmkit.errors import ModelError

MODULES_FILE = "modules.json"
_MODEL_FILE = "config_sentence_transformers.json"
_TRANSFORMER_FILES = "sentence_*_config.json"  # older releases put the model's type in the name
SENTENCE_FILES = (MODULES_FILE, _MODEL_FILE, _TRANSFORMER_FILES)

_METHODS: dict[str, PoolingMethod] = {
    "cls": "cls",
    "mean": "mean",
    "max": "max",
    "lasttoken": "last",
}
_OLD_MODES = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max"}
_ACTIVATIONS: dict[str, Activation | None] = {
    "Identity": None,
    "Tanh": "tanh",
    "ReLU": "relu",
    "GELU": "gelu",
}
# The modules that may follow each module.
_SUCCESSORS = {
    "": ("Transformer",),
    "Transformer": ("Pooling", "LogitScore"),
    "Pooling": ("Dense", "Normalize"),
    "Dense": ("Dense", "Normalize"),
}
# In any module's settings, llmkit implements only these values of these keys.
_SUPPORTED_VALUES: Mapping[str, tuple[object, ...]] = {
    "include_prompt": (True,),
    "use_residual": (False,),
    "query_length": (None,),
    "document_length": (None,),
    "query_expansion": (None,),
}
_VECTOR = ("sentence_embedding",)

_TokenId = Annotated[int, Meta(ge=0)]


class _Entry(msgspec.Struct):
    path: str
    type: str

    @property
    def kind(self) -> str:
        package, _, name = self.type.rpartition(".")
        return name if package.partition(".")[0] == "sentence_transformers" else self.type

    def file(self, name: str) -> str:
        return str(PurePosixPath(self.path, name))


class _Dense(msgspec.Struct):
    out_features: Size
    bias: bool = True
    activation_function: str = "torch.nn.modules.activation.Tanh"


class _LogitScore(msgspec.Struct):
    true_token_id: _TokenId
    false_token_id: _TokenId | None = None


class _Model(msgspec.Struct):
    activation_fn: str | None = None
    default_prompt_name: str | None = None


class SentenceModules(msgspec.Struct, kw_only=True):
    """What the files say. The defaults stand for a model that has none of them."""

    is_listed: bool = False  # whether there is a modules.json
    method: PoolingMethod | None = None
    dense: tuple[DenseSpec, ...] = ()
    normalizes: bool = False
    label_tokens: tuple[int, ...] = ()  # a reranker's token for no, if any, and for yes
    max_length: float | None = None
    chat_template_file: Path | None = None  # the file that sends each input through the template
    lower_case: bool = False
    activation_class: str | None = None  # a cross-encoder's
    default_prompt: str | None = None


def module_configs(folder: Path) -> list[str]:
    """The names of the modules' own config files. Not all of them need exist."""
    return [entry.file("config.json") for entry in _readable_entries(folder) if entry.path]


def has_pooling_module(folder: Path) -> bool:
    return any(entry.kind == "Pooling" for entry in _readable_entries(folder))


def read_modules(folder: Path, document: Mapping[str, Any]) -> SentenceModules:
    """Read the folder's sentence-transformers files. Raises ModelError for what llmkit lacks.

    `document` is config.json with its overrides.
    """
    entries, previous = _entries(folder), ""
    found = SentenceModules(is_listed=bool(entries))
    for entry in entries:
        if entry.kind not in _SUCCESSORS.get(previous, ()) or bool(entry.path) != bool(previous):
            order = "a Transformer in its own folder, Pooling, any Dense, and Normalize, in order"
            what = f"the module {entry.type!r} in {entry.path or '.'!r}"
            raise unsupported(folder / MODULES_FILE, what, order)
        path, previous = folder / entry.file("config.json"), entry.kind
        if entry.kind == "Pooling":
            found.method = _read_method(path)
        elif entry.kind == "Dense":
            found.dense += (_read_dense(path, entry, len(found.dense)),)
        elif entry.kind == "LogitScore":
            score = read_json(path, _LogitScore)
            tokens = (score.false_token_id, score.true_token_id)
            found.label_tokens = tuple(token for token in tokens if token is not None)
        elif entry.kind == "Normalize":
            found.normalizes = True
            if path.exists():
                _settings(path, module_input_name=_VECTOR, module_output_name=_VECTOR)
    if first := min(folder.glob(_TRANSFORMER_FILES), default=None):
        own = convert(first, _settings(first), TransformerSettings)
        check_settings(first, own, entries[1].kind if len(entries) > 1 else "", document)
        found.max_length, found.lower_case = own.max_length(first), own.do_lower_case
        found.chat_template_file = first if own.uses_chat_template else None
    if (path := folder / _MODEL_FILE).exists():
        model = convert(path, _settings(path, truncate_dim=(None,)), _Model)
        found.activation_class = model.activation_fn
        found.default_prompt = model.default_prompt_name
    return found


def _readable_entries(folder: Path) -> list[_Entry]:
    """A malformed modules.json must not stop a model that generates, which does not need it."""
    try:
        return _entries(folder)
    except ModelError:
        return []


def _entries(folder: Path) -> list[_Entry]:
    path = folder / MODULES_FILE
    entries = read_json(path, list[_Entry]) if path.exists() else []
    for entry in entries:
        own = PurePosixPath(entry.path)
        if own.is_absolute() or ".." in own.parts or "\\" in entry.path:
            raise bad_value(path, f"it names {entry.path!r}, which is outside the model's folder")
        if not entry.path.isprintable():
            raise bad_value(path, f"{entry.path!r} is no folder's name")
    return entries


def _settings(path: Path, **supported: tuple[object, ...]) -> dict[str, Any]:
    settings = read_json(path, dict[str, Any])
    for key, values in {**_SUPPORTED_VALUES, **supported}.items():
        if settings.get(key) not in (None, *values):
            raise unsupported(path, f"{key} {settings[key]!r}", f"{key} {values[0]!r}")
    return settings


def _read_method(path: Path) -> PoolingMethod:
    """Read `pooling_mode`, or else the older flags, of which there is one for each mode."""
    settings, prefix = _settings(path), "pooling_mode_"
    flags = [key.removeprefix(prefix) for key, on in settings.items() if on and prefix in key]
    named = settings.get("pooling_mode") or [_OLD_MODES.get(flag, flag) for flag in flags]
    modes = [str(mode) for mode in named] if isinstance(named, list) else [str(named)]
    if not modes:
        raise bad_value(path, "it names no pooling mode")
    if len(modes) > 1 or modes[0] not in _METHODS:
        what = f"the pooling mode {' + '.join(modes)!r}"
        raise unsupported(path, what, "one of " + ", ".join(_METHODS))
    return _METHODS[modes[0]]


def _read_dense(path: Path, entry: _Entry, index: int) -> DenseSpec:
    settings = _settings(path, module_input_name=_VECTOR, module_output_name=_VECTOR)
    dense = convert(path, settings, _Dense)
    function = torch_class(dense.activation_function)
    if function not in _ACTIVATIONS:
        what = f"the activation {dense.activation_function!r}"
        raise unsupported(path, what, "one of " + ", ".join(_ACTIVATIONS))
    return DenseSpec(
        name=f"dense_modules.{index}",
        outputs=dense.out_features,
        bias=dense.bias,
        activation=_ACTIVATIONS[function],
        file=entry.file("model.safetensors"),
    )


def torch_class(path: str) -> str:
    """The bare name of one of PyTorch's modules. Any other class keeps its whole path."""
    return path.rpartition(".")[2] if path.startswith("torch.nn.") else path
