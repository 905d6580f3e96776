"""The sampling defaults of `generation_config.json`, and those of the command line."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from llmkit.config.frontend import FrontendConfig
from llmkit.errors import ConfigError, RequestError
from llmkit.frontend.checks import check_integer, check_token_ids
from llmkit.frontend.sampling import SamplingParams

_FILE_NAME = "generation_config.json"
_LENGTH = "max_new_tokens"
SAMPLING_KEYS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
)
_KEYS = (*SAMPLING_KEYS, _LENGTH)


class Defaults(msgspec.Struct, frozen=True, kw_only=True):
    """The values of the sampling parameters that a request leaves out."""

    sampling: dict[str, Any] = {}
    max_tokens: int | None = None
    max_tokens_is_cap: bool = False  # the operator set it, so it also limits larger requests
    eos_token_ids: tuple[int, ...] = ()

    def fill(self, **given: Any) -> SamplingParams:
        """Builds `SamplingParams` from the given values, with defaults for those that are None."""
        chosen = {name: value for name, value in given.items() if value is not None}
        params = SamplingParams(**{"max_tokens": self.max_tokens, **self.sampling, **chosen})
        if self.max_tokens_is_cap and self.max_tokens and params.max_tokens:
            params.max_tokens = min(params.max_tokens, self.max_tokens)
            params.min_tokens = min(params.min_tokens, params.max_tokens)
        return params

    def within(self, max_model_len: int) -> "Defaults":
        """Limits the default `max_tokens` to the context, so that it gets no request refused."""
        shortened = self.max_tokens and min(self.max_tokens, max_model_len)
        return msgspec.structs.replace(self, max_tokens=shortened)


def load_defaults(config: FrontendConfig, model_folder: Path) -> Defaults:
    override = config.override_generation_config
    if unknown := [key for key in override if key not in _KEYS]:
        raise ConfigError(
            f"--override-generation-config cannot set {', '.join(map(repr, unknown))}. "
            f"It takes {', '.join(_KEYS)}."
        )
    _build(override, "--override-generation-config", "Correct it.")

    explicit = config.generation_config not in ("auto", "vllm")
    path = (Path(config.generation_config).expanduser() if explicit else model_folder) / _FILE_NAME
    wanted = explicit or (config.generation_config == "auto" and path.exists())
    values = (_read(path) if wanted else {}) | override
    defaults = _build(values, str(path), "Correct it, or pass --generation-config vllm.")
    return msgspec.structs.replace(defaults, max_tokens_is_cap=explicit or _LENGTH in override)


def _read(path: Path) -> dict[str, Any]:
    try:
        values = json.loads(path.read_bytes())
        if not isinstance(values, dict):
            raise ValueError("it is not a JSON object")
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise ConfigError(
            f"Cannot read {path}: {reason}. Give --generation-config a folder with that file, "
            "or vllm for no defaults."
        ) from None
    return values


def _build(values: Mapping[str, Any], source: str, remedy: str) -> Defaults:
    sampling = {key: values[key] for key in SAMPLING_KEYS if values.get(key) is not None}
    length, eos = values.get(_LENGTH), values.get("eos_token_id")
    eos_ids = [] if eos is None else eos if isinstance(eos, list) else [eos]
    try:
        SamplingParams(**sampling)
        return Defaults(
            sampling=sampling,
            max_tokens=None if length is None else check_integer(_LENGTH, length, 1, 2**31),
            eos_token_ids=tuple(check_token_ids("eos_token_id", [i for i in eos_ids if i != -1])),
        )
    except RequestError as error:
        raise ConfigError(f"In {source}, {error} {remedy}") from None
