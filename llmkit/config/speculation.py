"""The options of speculative decoding, in vLLM's spellings."""

import logging
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from llmkit.config.options import Option, Section
from llmkit.errors import ConfigError

log = logging.getLogger(__name__)

MOST_DRAFTS = 64
TokenCount = Annotated[int, Meta(ge=1, le=MOST_DRAFTS)]

_NGRAM_NAMES = ("ngram", "[ngram]")
_METHODS = ("ngram", "draft_model", "mtp", "eagle3")
# vLLM's older names for "mtp". As there, the model decides which head runs.
_MTP_NAMES = ("deepseek_mtp", "glm4_moe_mtp", "qwen3_5_mtp", "qwen3_next_mtp")
# Keys that only tune how vLLM drafts, and what llmkit does instead.
_TUNING_KEYS = {
    "draft_tensor_parallel_size": "drafting is split over the model's own ranks",
    "enforce_eager": "--enforce-eager applies to drafting too",
    "attention_backend": "drafting uses the model's own kernels",
    "moe_backend": "drafting uses the model's own kernels",
}


class Speculation(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The checked settings of speculative decoding, merged from all of its flags."""

    method: Literal["ngram", "draft_model", "mtp", "eagle3"]
    model: str | None = None
    revision: str | None = None
    quantization: Literal["int8"] | None = None
    # An upper limit: each step drafts only as many tokens as are likely to save time.
    num_speculative_tokens: TokenCount = 8
    prompt_lookup_min: TokenCount = 2
    prompt_lookup_max: TokenCount = 5


class SpeculationConfig(Section, frozen=True, kw_only=True):
    """Speculation"""

    speculative_config: Annotated[
        dict[str, Any] | None,
        Option(
            'Use speculative decoding, as with \'{"method": "mtp"}\' or \'{"model": "DRAFT"}\'. '
            "The output stays the same.",
            aliases=("-sc",),
        ),
    ] = None
    spec_method: Annotated[
        str | None, Option("The speculative decoding method: ngram, draft_model, mtp or eagle3.")
    ] = None
    spec_model: Annotated[
        str | None,
        Option(
            "The draft model or EAGLE3 head for speculative decoding.",
            aliases=("--speculative-model",),
        ),
    ] = None
    spec_tokens: Annotated[
        TokenCount | None,
        Option(
            "The maximum number of draft tokens for a request in a step. Default: 8.",
            aliases=("--num-speculative-tokens",),
        ),
    ] = None

    def __post_init__(self) -> None:
        self.resolve()

    def resolve(self) -> Speculation | None:
        """Merge and check the flags. Returns None if speculative decoding is off."""
        keys = self._keys()
        if not keys:
            return None
        if keys.get("model") in _NGRAM_NAMES:
            keys = {"method": "ngram"} | keys | {"model": None}
        method = keys.setdefault("method", "draft_model")
        method = keys["method"] = "mtp" if method in _MTP_NAMES else method
        if method not in _METHODS:
            known = "ngram, draft_model, mtp or eagle3"
            raise ConfigError(f"llmkit speculates by {known}, and not by {method!r}.")
        if method in ("draft_model", "eagle3") and not keys.get("model"):
            raise ConfigError(
                '--speculative-config needs a draft "model", or the "method" ngram or mtp.'
            )
        prefixes = ["model", *_TUNING_KEYS] if method == "ngram" else ["prompt_lookup"]
        if method == "ngram" or not keys.get("model"):
            prefixes += ["revision", "quantization"]
        if odd := [key for key, value in keys.items() if value and key.startswith((*prefixes,))]:
            raise ConfigError(f"--speculative-config has {odd[0]}, which {method} has no use for.")
        keys = {key: value for key, value in keys.items() if key not in _TUNING_KEYS}
        try:
            plan = msgspec.convert(keys, Speculation, strict=False)
        except msgspec.ValidationError as error:
            known = ", ".join(Speculation.__struct_fields__)
            raise ConfigError(f"--speculative-config: {error}. Its keys are {known}.") from None
        shortest, longest = plan.prompt_lookup_min, plan.prompt_lookup_max
        if shortest <= longest:
            return plan
        if "prompt_lookup_min" in keys and "prompt_lookup_max" in keys:
            raise ConfigError("--speculative-config has prompt_lookup_min above prompt_lookup_max.")
        both = shortest if "prompt_lookup_min" in keys else longest
        return msgspec.structs.replace(plan, prompt_lookup_min=both, prompt_lookup_max=both)

    def log_notices(self) -> None:
        """Warn of each key that is accepted, and has no effect."""
        for key in sorted(self._keys().keys() & _TUNING_KEYS):
            log.warning("--speculative-config's %s has no effect: %s.", key, _TUNING_KEYS[key])

    def _keys(self) -> dict[str, Any]:
        keys = {k: v for k, v in (self.speculative_config or {}).items() if v is not None}
        for flag, key, value in (
            ("--spec-method", "method", self.spec_method),
            ("--spec-model", "model", self.spec_model),
            ("--spec-tokens", "num_speculative_tokens", self.spec_tokens),
        ):
            if value is not None and keys.setdefault(key, value) != value:
                raise ConfigError(f"{flag} and --speculative-config disagree on {key}. Give one.")
        return keys
