"""Turns a prompt and its `SamplingParams` into the engine's parameters for each choice."""

import itertools
from collections.abc import Sequence

import msgspec

from llmkit.config.frontend import LogprobsMode
from llmkit.engine.request import TokenParams, derive_seed
from llmkit.engine.step import MAX_TOP_WIDTH
from llmkit.errors import PromptTooLongError, RequestError
from llmkit.frontend.checks import check_token_ids, invalid_value
from llmkit.frontend.sampling import ALL_LOGPROBS, SamplingParams

MAX_CHOICES = 4096  # prompts times `n`
MAX_PROMPT_TOKENS = 2**24  # over all choices
MAX_PROMPT_LOGPROBS = 2**21  # over all choices, alternatives included
MAX_WIDE_LOGPROBS = 2**24  # of a request that asks for over MAX_TOP_WIDTH at each position
_MIN_TEMPERATURE = 0.01  # as in vLLM: dividing by less could overflow
_MIN_TOP_P = 1e-30  # keeps only the best token, like any smaller value, but is not 0 in float32
_MAX_BIAS = 100.0


class RequestPlanner:
    """Checks parameters against the model's limits, so that no value can crash a worker."""

    def __init__(
        self,
        *,
        vocab_size: int,
        max_model_len: int,
        max_logprobs: int,
        eos_token_ids: frozenset[int],
        seed: int,
        logprobs_mode: LogprobsMode = "raw_logprobs",
    ) -> None:
        self._vocab_size = vocab_size
        self._max_model_len = max_model_len
        self._max_logprobs = max_logprobs
        self._logprobs_mode = logprobs_mode
        self._eos_token_ids = frozenset(id_ for id_ in eos_token_ids if 0 <= id_ < vocab_size)
        # Seeds for requests that have none. Negative indices keep them distinct from the seeds of
        # the choices of a request whose own seed equals `seed`.
        self._default_seeds = (derive_seed(seed, index) for index in itertools.count(-1, -1))

    def plan(self, prompt_lens: Sequence[int], params: SamplingParams) -> list[list[TokenParams]]:
        """Returns, for each prompt, the parameters of its `n` choices."""
        lengths = [self._fit(prompt_len, params.max_tokens) for prompt_len in prompt_lens]
        shared = self._translate(params)  # first, so that a refused request consumes no seed
        _check_wide_logprobs("logprobs", shared.logprobs, params.n * sum(lengths))
        scored = params.n * sum(length - 1 for length in prompt_lens)
        _check_wide_logprobs("prompt_logprobs", shared.prompt_logprobs, scored)
        return [self._choices(shared, params, max_tokens) for max_tokens in lengths]

    def _translate(self, params: SamplingParams) -> TokenParams:
        listed = self._logprob_token_ids(params.logprob_token_ids or [])
        return TokenParams(
            max_tokens=0,
            stop_token_ids=self._stop_token_ids(params),
            temperature=params.temperature and max(params.temperature, _MIN_TEMPERATURE),
            top_k=params.top_k if 0 < params.top_k < self._vocab_size else 0,
            top_p=max(params.top_p, _MIN_TOP_P),
            min_p=params.min_p,
            repetition_penalty=params.repetition_penalty,
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            logit_bias=self._logit_bias(params.logit_bias or {}),
            logprobs=len(listed) or self._alternatives("logprobs", params.logprobs),
            prompt_logprobs=self._alternatives("prompt_logprobs", params.prompt_logprobs),
            logprobs_mode=self._logprobs_mode,
            logprob_token_ids=listed,
        )

    def _choices(
        self, shared: TokenParams, params: SamplingParams, max_tokens: int
    ) -> list[TokenParams]:
        first = self._seed(params.seed)
        seeds = [first, *(derive_seed(first, index) for index in range(1, params.n))]
        min_tokens = min(params.min_tokens, max_tokens)
        return [
            msgspec.structs.replace(shared, max_tokens=max_tokens, min_tokens=min_tokens, seed=seed)
            for seed in seeds
        ]

    def _fit(self, prompt_len: int, max_tokens: int | None) -> int:
        limit = self._max_model_len
        check_prompt_len(prompt_len, limit)
        if max_tokens is None:
            return limit - prompt_len
        if max_tokens > limit:
            raise invalid_value(
                "max_tokens", f"at most the maximum context length ({limit})", max_tokens
            )
        return min(max_tokens, limit - prompt_len)

    def _stop_token_ids(self, params: SamplingParams) -> frozenset[int]:
        own = check_token_ids("stop_token_ids", params.stop_token_ids or [], self._vocab_size)
        ids = frozenset(own) if params.ignore_eos else self._eos_token_ids.union(own)
        if params.min_tokens and len(ids) == self._vocab_size:
            raise RequestError(
                "stop_token_ids covers the whole vocabulary, so min_tokens leaves nothing to pick.",
                "stop_token_ids",
            )
        return ids

    def _logit_bias(self, biases: dict[int, float]) -> dict[int, float]:
        check_token_ids("logit_bias", biases.keys(), self._vocab_size)
        return {id_: max(-_MAX_BIAS, min(bias, _MAX_BIAS)) for id_, bias in biases.items()}

    def _logprob_token_ids(self, ids: list[int]) -> tuple[int, ...]:
        return tuple(dict.fromkeys(check_token_ids("logprob_token_ids", ids, self._vocab_size)))

    def _alternatives(self, name: str, count: int | None) -> int | None:
        if count is None:
            return None
        wanted = self._vocab_size if count == ALL_LOGPROBS else count
        if self._max_logprobs == ALL_LOGPROBS or wanted <= self._max_logprobs:
            return min(wanted, self._vocab_size)
        if count == ALL_LOGPROBS:
            raise RequestError(
                f"{name} is -1, which asks for all {wanted} tokens, but --max-logprobs is "
                f"{self._max_logprobs}. Ask for fewer, or start with --max-logprobs -1.",
                name,
            )
        raise invalid_value(name, f"at most {self._max_logprobs} (--max-logprobs)", count)

    def _seed(self, seed: int | None) -> int:
        return next(self._default_seeds) if seed is None or seed == -1 else seed % 2**64


def check_prompt_len(prompt_len: int, max_model_len: int) -> None:
    if prompt_len >= max_model_len:
        # Clients recognise an overflow by the words "maximum context length".
        raise PromptTooLongError(
            f"prompt has {prompt_len} tokens, but this model's maximum context length is "
            f"{max_model_len} tokens, output included. Shorten it.",
            "prompt",
            prompt_len,
            max_model_len - 1,
        )


def _check_wide_logprobs(name: str, width: int | None, positions: int) -> None:
    """Bounds the memory of a request that asks for much of the vocabulary at each position."""
    if width and width > MAX_TOP_WIDTH and width * positions > MAX_WIDE_LOGPROBS:
        remedy = "Lower max_tokens" if name == "logprobs" else "Shorten the prompt"
        raise RequestError(
            f"{name} asks for {width} tokens at each of {positions} positions, over all choices, "
            f"but a request may have {MAX_WIDE_LOGPROBS // width} positions with that many. "
            f"{remedy}, or ask for fewer.",
            name,
        )


def check_choice_count(prompts: int, n: int) -> None:
    if prompts * n > MAX_CHOICES:
        raise RequestError(
            f"prompt holds {prompts} prompts and n is {n}, but a request may ask for "
            f"{MAX_CHOICES} choices at most. Split it.",
            "prompt",
        )


def check_total_size(prompts: int, prompt_tokens: int, params: SamplingParams) -> None:
    """Limits the prompt tokens and prompt logprobs of a request, summed over its choices.

    A request with one choice always passes, because the client could not split it.
    """
    if prompts * params.n == 1:
        return
    tokens = params.n * prompt_tokens
    if tokens > MAX_PROMPT_TOKENS:
        raise RequestError(
            f"prompt has at least {tokens} tokens over all of its choices, but a request may have "
            f"{MAX_PROMPT_TOKENS} at most. Split it.",
            "prompt",
        )
    count = 0 if params.prompt_logprobs is None else tokens * (params.prompt_logprobs + 1)
    if count > MAX_PROMPT_LOGPROBS:
        raise RequestError(
            f"prompt would be given at least {count} logprobs over all of its choices, but a reply "
            f"may hold {MAX_PROMPT_LOGPROBS} at most. Split the request, or ask for fewer "
            "alternatives.",
            "prompt",
        )
