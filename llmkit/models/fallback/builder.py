"""Finds the transformers classes for a model, and keeps its config from running untrusted code."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import transformers

from llmkit.checkpoint.fallback import cannot_run
from llmkit.errors import LLMKitError

_REMOTE_CLASSES = ("AutoConfig", "AutoModelForCausalLM")


class UnsupportedModel(Exception):
    """The model cannot be run. The arguments are the reason and, optionally, a remedy."""


class ModelBuilder(NamedTuple):
    """Builds a transformers model from the content of its config.json."""

    folder: str
    document: dict[str, Any]
    trusted: bool

    @contextlib.contextmanager
    def explaining_errors(self) -> Iterator[None]:
        """Turn any failure of the model's code into a one-line ModelError."""
        transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
        transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
        try:
            yield
        except (LLMKitError, MemoryError, torch.OutOfMemoryError):
            raise
        except UnsupportedModel as unsupported:
            raise cannot_run(self.document, *unsupported.args) from None
        except Exception as error:
            reason = f"its code raises {type(error).__name__} ({error})"
            raise cannot_run(self.document, reason) from error

    def classes(self) -> tuple[Any, Any]:
        """Return the model's class and config, preferring transformers' code to remote code."""
        kind, names = self.document["model_type"], self.document.get("architectures")
        if self.document.get("is_encoder_decoder"):
            raise UnsupportedModel("it is an encoder-decoder")
        values = _without_code_keys(self.document)
        known, causal = transformers.CONFIG_MAPPING, transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        if kind in known and known[kind] in causal:
            model: Any = causal[known[kind]]
            if not names or model.__name__ in names:
                return model, known[kind].from_dict(values)
        shipped = self.document.get("auto_map") or {}
        if not all(name in shipped for name in _REMOTE_CLASSES):
            version = transformers.__version__
            raise UnsupportedModel(
                f"transformers {version} has no such causal model of the type {kind!r}"
            )
        if not self.trusted:
            raise UnsupportedModel(
                f"it is code that ships with the model ({shipped[_REMOTE_CLASSES[1]]!r})",
                "read that code, then pass --trust-remote-code to run it",
            )
        published = transformers.AutoConfig.from_pretrained(self.folder, trust_remote_code=True)
        config = type(published).from_dict(values | {"auto_map": shipped})
        config.name_or_path = self.folder  # where transformers looks for the model's code
        with torch.device("meta"):
            return type(self.build(config, attn_implementation="eager")), config

    def build(self, config: Any, **options: Any) -> Any:
        """Build a model with random weights, from the config that `classes` returned."""
        auto: Any = transformers.AutoModelForCausalLM
        return auto.from_config(config, trust_remote_code=self.trusted, **options)


def _without_code_keys(value: Any) -> Any:
    """Drop the keys that can select kernels on the hub, remote classes or other weight files."""
    if isinstance(value, list):
        return [_without_code_keys(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {"__float__"}:  # how transformers writes infinity and NaN
        return float(value["__float__"])
    return {
        key: _without_code_keys(item)
        for key, item in value.items()
        if not key.startswith("_")
        and not key.endswith("_implementation")
        and key not in ("auto_map", "transformers_weights")
    }
