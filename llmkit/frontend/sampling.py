"""`SamplingParams`, and the checks that need no model."""

import copy
import enum
import sys
from collections.abc import Mapping
from typing import Self

import msgspec

from llmkit.errors import RequestError
from llmkit.frontend.checks import (
    check_boolean,
    check_integer,
    check_list,
    check_number,
    check_text,
    check_token_ids,
    invalid_value,
)
from llmkit.frontend.constraints.params import StructuredOutputsParams

MAX_N = 1024
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_LISTED_TOKENS = 1024  # in `logit_bias` or `stop_token_ids`, which are sent with every step
MAX_LOGPROB_TOKEN_IDS = 256  # as in vLLM
ALL_LOGPROBS = -1  # as a number of alternatives: the whole vocabulary
MAX_BAD_WORDS = 1024
MAX_BAD_WORD_LENGTH = 256
_MAX_COUNT = 2**63 - 1

_NUMBER_RANGES = {
    "temperature": (0.0, 2.0),
    "top_p": (0.0, 1.0),
    "min_p": (0.0, 1.0),
    "presence_penalty": (-2.0, 2.0),
    "frequency_penalty": (-2.0, 2.0),
    # Logits are multiplied and divided by it, and must stay finite in float32.
    "repetition_penalty": (1e-6, 1e6),
}
_INTEGER_RANGES = {"n": (1, MAX_N), "top_k": (-1, _MAX_COUNT), "min_tokens": (0, _MAX_COUNT)}
_OPTIONAL_INTEGER_RANGES = {
    "seed": (-(2**63), 2**64 - 1),
    "max_tokens": (0, _MAX_COUNT),
    "logprobs": (ALL_LOGPROBS, _MAX_COUNT),
    "prompt_logprobs": (ALL_LOGPROBS, _MAX_COUNT),
}
_BOOLEANS = (
    "ignore_eos",
    "detokenize",
    "skip_special_tokens",
    "spaces_between_special_tokens",
    "include_stop_str_in_output",
)


class RequestOutputKind(enum.Enum):
    """What each output of `AsyncLLM.generate` holds."""

    CUMULATIVE = 0  # everything so far
    DELTA = 1  # what is new since the previous output
    FINAL_ONLY = 2  # everything, in the only output


class SamplingParams(msgspec.Struct, kw_only=True):
    """How to generate, with vLLM's names and defaults. A bad value raises a RequestError."""

    n: int = 1
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 and -1 are off
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None  # -1 means the same as None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    max_tokens: int | None = 16  # None is the rest of the context; 0 only scores the prompt
    min_tokens: int = 0
    logprobs: int | None = None  # -1 is the whole vocabulary
    prompt_logprobs: int | None = None
    logprob_token_ids: list[int] | None = None  # report these tokens in place of the likeliest
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    structured_outputs: StructuredOutputsParams | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True  # False drops those that a tokenizer would add
    include_stop_str_in_output: bool = False
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE

    def __post_init__(self) -> None:
        self._check_scalars()
        self.stop = _check_stop(self.stop)
        ids = self.stop_token_ids
        self.stop_token_ids = [] if ids is None else _check_listed("stop_token_ids", ids)
        if self.logit_bias is not None:
            self.logit_bias = _check_logit_bias(self.logit_bias)
        self._check_logprob_token_ids()
        self._check_constraints()
        self._check_together()

    def clone(self) -> Self:
        """Returns a copy, and checks it again, because fields can be assigned at any time."""
        copied = copy.copy(self)
        copied.__post_init__()
        return copied

    def _check_scalars(self) -> None:
        for name, limits in _NUMBER_RANGES.items():
            setattr(self, name, check_number(name, getattr(self, name), *limits))
        for name, limits in (_INTEGER_RANGES | _OPTIONAL_INTEGER_RANGES).items():
            if name in _INTEGER_RANGES or getattr(self, name) is not None:
                setattr(self, name, check_integer(name, getattr(self, name), *limits))
        for name in _BOOLEANS:
            check_boolean(name, getattr(self, name))
        if not isinstance(self.output_kind, RequestOutputKind):
            raise invalid_value("output_kind", "a RequestOutputKind", self.output_kind)
        if self.top_p == 0:
            raise invalid_value("top_p", "above 0", self.top_p)

    def _check_logprob_token_ids(self) -> None:
        if self.logprob_token_ids is None:
            return
        name = "logprob_token_ids"
        ids = _check_listed(name, self.logprob_token_ids, MAX_LOGPROB_TOKEN_IDS)
        self.logprob_token_ids = ids
        if ids and self.logprobs not in (None, 0, len(ids)):
            rule = f"unset, 0 or the number of {name} ({len(ids)}), which replace the likeliest"
            raise invalid_value("logprobs", rule, self.logprobs)
        if ids and self.max_tokens == 0:
            raise RequestError(f"{name} applies to generated tokens, but max_tokens is 0.", name)

    def _check_constraints(self) -> None:
        if self.allowed_token_ids is not None:
            self.allowed_token_ids = check_token_ids("allowed_token_ids", self.allowed_token_ids)
            if not self.allowed_token_ids:
                raise invalid_value("allowed_token_ids", "at least one token", [])
        words = [] if self.bad_words is None else self.bad_words
        self.bad_words = _check_strings("bad_words", words, MAX_BAD_WORDS, MAX_BAD_WORD_LENGTH)
        if any(word.isspace() for word in self.bad_words):
            raise invalid_value("bad_words", "made of more than white space", self.bad_words)
        if (constraint := self.structured_outputs) is not None:
            if not isinstance(constraint, StructuredOutputsParams):
                raise invalid_value("structured_outputs", "a StructuredOutputsParams", constraint)
            self.structured_outputs = constraint.clone()

    def _check_together(self) -> None:
        if self.temperature == 0 and self.n > 1:
            raise invalid_value("n", "1 at temperature 0, where all choices are the same", self.n)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise invalid_value(
                "min_tokens", f"at most max_tokens ({self.max_tokens})", self.min_tokens
            )
        if self.stop and not self.detokenize:
            raise RequestError("stop is matched against text, so it needs detokenize.", "stop")


def _check_stop(stop: object) -> list[str]:
    if stop is None:
        return []
    items = [stop] if isinstance(stop, str) else stop
    return _check_strings("stop", items, MAX_STOP_STRINGS, MAX_STOP_LENGTH)


def _check_strings(name: str, value: object, most: int, longest: int) -> list[str]:
    items = check_list(name, value, "strings")
    if len(items) > most:
        raise invalid_value(name, f"at most {most} strings", len(items))
    strings = [check_text(name, item) for item in items]
    for string in strings:
        if not 1 <= len(string) <= longest:
            raise invalid_value(name, f"made of strings of 1 to {longest} characters", string)
    return strings


def _check_listed(name: str, value: object, most: int = MAX_LISTED_TOKENS) -> list[int]:
    items = check_list(name, value, "token ids")
    check_listed_count(name, len(items), most)
    return check_token_ids(name, items)


def check_listed_count(name: str, count: int, most: int = MAX_LISTED_TOKENS) -> None:
    if count > most:
        raise invalid_value(name, f"at most {most} tokens", count)


def _check_logit_bias(biases: object) -> dict[int, float]:
    if not isinstance(biases, Mapping):
        raise invalid_value("logit_bias", "a mapping from token ids to numbers", biases)
    ids = _check_listed("logit_bias", biases.keys())
    largest = sys.float_info.max
    values = [check_number("logit_bias", bias, -largest, largest) for bias in biases.values()]
    return dict(zip(ids, values, strict=True))
