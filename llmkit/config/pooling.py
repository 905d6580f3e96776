"""Reads --pooler-config, whose keys are vLLM's."""

from collections.abc import Mapping
from typing import Any, Literal

import msgspec

from llmkit.errors import ConfigError

# vLLM's other keys, each with the value at which it does nothing.
_UNSUPPORTED_KEYS = {
    "dimensions": None,
    "enable_chunked_processing": False,
    "enable_flash_late_interaction": True,
    "logit_mean": None,
    "logit_sigma": None,
    "max_embed_len": None,
    "returned_token_ids": None,
    "step_tag_id": None,
}


class PoolerConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The keys of --pooler-config that llmkit honours. None leaves the choice to the model."""

    task: Literal["embed", "classify"] | None = None
    pooling_type: Literal["CLS", "LAST", "MEAN", "MAX", "ALL"] | None = None
    seq_pooling_type: Literal["CLS", "LAST", "MEAN", "MAX"] | None = None
    tok_pooling_type: Literal["ALL"] | None = None  # a request for tokens always gets all
    use_activation: bool | None = None

    @property
    def method(self) -> str | None:
        """How a prompt is pooled, in lower case."""
        named = self.seq_pooling_type or self.pooling_type
        return named.lower() if named and named != "ALL" else None


def parse_pooler_config(document: Mapping[str, Any]) -> PoolerConfig:
    """Check the value of --pooler-config. Raises ConfigError for a key that llmkit lacks."""
    for key, neutral in _UNSUPPORTED_KEYS.items():
        if document.get(key) not in (None, neutral):
            raise ConfigError(f"llmkit does not support {key} in --pooler-config: drop it.")
    if "normalize" in document:
        raise ConfigError("--pooler-config has normalize, which vLLM removed: use use_activation.")
    known = {key: value for key, value in document.items() if key not in _UNSUPPORTED_KEYS}
    try:
        config = msgspec.convert(known, PoolerConfig, strict=False)
    except msgspec.ValidationError as error:
        raise ConfigError(f"--pooler-config cannot be used: {error}.") from None
    if config.pooling_type and (config.seq_pooling_type or config.tok_pooling_type):
        raise ConfigError(
            "--pooler-config has pooling_type beside seq_pooling_type or tok_pooling_type: drop it."
        )
    return config
