"""The options of speculative decoding, in vLLM's spellings."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from llmkit.config.options import Option, Section
from llmkit.errors import ConfigError

TokenCount = Annotated[int, Meta(ge=1, le=64)]

_NGRAM_NAMES = ("ngram", "[ngram]")


class Speculation(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The checked settings of speculative decoding, merged from all of its flags."""

    method: Literal["ngram", "draft_model"]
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
            'Use speculative decoding, as with \'{"method": "ngram"}\' or \'{"model": "DRAFT"}\'. '
            "The output stays the same.",
            aliases=("-sc",),
        ),
    ] = None
    spec_method: Annotated[
        str | None, Option("The speculative decoding method: ngram or draft_model.")
    ] = None
    spec_model: Annotated[
        str | None,
        Option("The draft model for speculative decoding.", aliases=("--speculative-model",)),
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
        if method not in ("ngram", "draft_model"):
            raise ConfigError(f"llmkit speculates by ngram or draft_model, and not by {method!r}.")
        if method == "draft_model" and not keys.get("model"):
            raise ConfigError('--speculative-config needs a draft "model", or "method": "ngram".')
        prefixes = (
            ("model", "revision", "quantization") if method == "ngram" else ("prompt_lookup",)
        )
        if odd := [key for key, value in keys.items() if value and key.startswith(prefixes)]:
            raise ConfigError(f"--speculative-config has {odd[0]}, which {method} has no use for.")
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
