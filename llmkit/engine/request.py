"""A request, its sampling parameters, and the outputs that the engine produces for it."""

import functools
import hashlib
import math
from array import array
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, Protocol

import msgspec
import numpy as np
from numpy.typing import NDArray

from llmkit.checkpoint.lora.adapter import Adapter
from llmkit.config.frontend import LogprobsMode
from llmkit.engine.crops import PlacedCrop
from llmkit.errors import EngineError

if TYPE_CHECKING:
    from llmkit.engine.request_tracker import RequestReport

BACKGROUND = math.inf  # a priority that comes after any that a client can give


class TokenParams(msgspec.Struct, frozen=True, kw_only=True):
    """How a request's tokens are chosen. The front end has checked every value."""

    max_tokens: int  # 0 only scores the prompt; prompt + max_tokens fits the model's length
    min_tokens: int = 0  # until then, `stop_token_ids` cannot be sampled
    stop_token_ids: frozenset[int] = frozenset()  # includes EOS, unless the request ignores it
    seed: int = 0  # in [0, 2**64)
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 is off; at most the vocabulary's size
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] = {}
    logprobs: int | None = None  # how many alternatives to report beside each token
    prompt_logprobs: int | None = None
    logprobs_mode: LogprobsMode = "raw_logprobs"
    logprob_token_ids: tuple[int, ...] = ()  # if any, the alternatives; `logprobs` is their number
    # A pooling request has no `max_tokens`. Its one output has a vector for the prompt, or for each
    # of its tokens.
    pooling: Literal["prompt", "tokens"] | None = None
    second_segment: int = 0  # the position from which the token type is 1; 0 if it never is


class TokenLogprobs(msgspec.Struct, frozen=True, gc=False):
    """One position's log probabilities, or whatever else `logprobs_mode` asks for."""

    token_id: int
    logprob: float
    rank: int  # 1 is the likeliest
    top_ids: list[int]  # likeliest first, or else the request's `logprob_token_ids`
    top_logprobs: list[float]
    top_ranks: list[int] | None = None  # only with `logprob_token_ids`


class EngineOutput(msgspec.Struct, kw_only=True, gc=False):
    """One event of a request. The last one has a `finish_reason` or an `error`."""

    request_id: str
    token_id: int | None = None  # None only with an error, or with `max_tokens` 0
    logprobs: TokenLogprobs | None = None
    # In the first event only: an entry for each prompt token except the first.
    prompt_logprobs: list[TokenLogprobs] | None = None
    cached_tokens: int = 0
    pooled: NDArray[np.float32] | None = None  # [size], or [tokens, size]
    finish_reason: Literal["stop", "length"] | None = None  # on "stop", `token_id` is the cause
    error: EngineError | None = None


class Constraint(Protocol):
    """An output constraint, which limits the tokens that a request may sample.

    It advances only on committed tokens, so a worker's failure does not affect it.
    """

    def mask(self) -> bytes | None:
        """Return a bit mask of the tokens that may come next, or None if any token may.

        Token t is bit t % 8 of byte t // 8, in whole 32-bit words. At least one is set.
        """

    def advance(self, token_id: int) -> None:
        """Accept the next token. Raising EngineError discards it, and ends the request."""

    def describe(self) -> str:
        """Return a text that is equal for equal constraints."""


class Request:
    """Everything needed to continue a request. It outlives schedulers and workers."""

    def __init__(
        self,
        request_id: str,
        prompt: Sequence[int],
        params: TokenParams,
        cache_salt: str = "",
        *,
        priority: int = 0,
        constraint: Constraint | None = None,
        adapter: Adapter | None = None,
        crops: Sequence[PlacedCrop] = (),
    ) -> None:
        self.id = request_id
        self.params = params
        self.cache_salt = cache_salt
        self.priority: float = priority  # lower goes first
        self.constraint = constraint
        self.adapter = adapter
        self.crops = crops  # of the prompt's images, in order
        self.tokens = array("i", prompt)
        self.prompt_len = len(prompt)
        # The logits of every position from `first_scored` on are needed, and leave a checksum.
        # A pooling model has vectors in their place.
        needs_all = params.prompt_logprobs is not None or params.pooling == "tokens"
        self.first_scored = 0 if needs_all else self.prompt_len - 1
        self.checksums = array("q")
        self.prompt_logprobs: list[TokenLogprobs] = []
        self.vectors: list[NDArray[np.float32]] = []  # of a pooling request, step by step
        self.cached_tokens: int | None = None  # the prefix cache hit at the first admission
        self.avoid_cache = False  # set after bad logits, which a cached prefix may have caused
        self.is_audit = False  # llmkit made it, to check another request's result
        self.replicas: set[int] = set()  # the indices of the replicas that have run it
        self.hash_roots: set[bytes] = set()  # theirs at the time, which identify the hardware
        self.apart_from: set[str] = set()  # ids of requests that must not run together with it
        self.arrival = -1  # its place in the queue among requests of the same priority
        self.report: RequestReport | None = None  # None for llmkit's own requests

    @property
    def output_len(self) -> int:
        return len(self.tokens) - self.prompt_len

    @property
    def is_background(self) -> bool:
        return self.is_audit and self.priority == BACKGROUND

    @property
    def is_finished(self) -> bool:
        stopped = self.output_len > 0 and self.tokens[-1] in self.params.stop_token_ids
        return stopped or self.output_len >= max(self.params.max_tokens, 1)

    @functools.cached_property
    def content_hash(self) -> bytes:
        """A hash that a retry of the request shares, even if it gets another seed or length."""
        params = msgspec.structs.replace(self.params, seed=0, max_tokens=0, logit_bias={})
        biases = sorted(self.params.logit_bias.items())
        constraint = self.constraint and ascii(self.constraint.describe())
        adapter = self.adapter and self.adapter.record.digest
        prompt = self.tokens[: self.prompt_len].tobytes(), [x.crop.digest for x in self.crops]
        content = (prompt, params, biases, constraint, adapter)
        return hashlib.sha256(msgspec.msgpack.encode(content, order="deterministic")).digest()

    @property
    def logits_from(self) -> int:
        """The first position whose logits must be computed when the request is admitted.

        After a preemption that is the last position with a checksum. Comparing the two checksums
        verifies that the KV cache was rebuilt correctly.
        """
        return self.first_scored + max(len(self.checksums) - 1, 0)


def derive_seed(seed: int, index: int) -> int:
    """Return the `index`th child of `seed`, which is unrelated to any other seed's children."""
    digest = hashlib.blake2b(f"{seed}/{index}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")
