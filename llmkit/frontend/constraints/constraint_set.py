"""Combines a job's grammar, token filters and thinking budget. Its choices share the result."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence

import msgspec
from llguidance import LLMatcher

from llmkit.engine.request import TokenParams
from llmkit.frontend.checks import check_token_ids
from llmkit.frontend.constraints.bitmask import Bitmask, make_bitmask, set_tokens
from llmkit.frontend.constraints.compiler import GrammarCompiler
from llmkit.frontend.constraints.params import Reasoning
from llmkit.frontend.sampling import SamplingParams
from llmkit.frontend.thread_pools import pool_for, size_of
from llmkit.frontend.tokenization.tokenizer import Tokenizer


class ConstraintSet(msgspec.Struct, frozen=True, kw_only=True):
    """Everything that restricts a job's tokens. Each choice follows it with its own `Guide`."""

    grammar: LLMatcher | None
    reasoning: Reasoning | None
    token_bytes: Callable[[int], bytes]
    allowed: Bitmask  # at any position
    banned_after: dict[tuple[int, ...], list[int]]  # the last token of a bad word, by its prefix
    longest_bad_prefix: int
    stop_ids: frozenset[int]
    ignored_ids: frozenset[int]  # stop tokens that are allowed only if no other token is
    min_tokens: int
    source: tuple[object, ...]  # the options that it was built from

    def adapt(self, plan: TokenParams) -> TokenParams:
        """Adjusts the engine's parameters, since the masks enforce `min_tokens` themselves.

        If the engine also banned the stop tokens, a mask could be left with no token.
        """
        return msgspec.structs.replace(plan, min_tokens=0, stop_token_ids=self.stop_ids)


class ConstraintSetBuilder:
    """Builds the `ConstraintSet` of jobs for one model."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_ids: frozenset[int]) -> None:
        self._tokenizer, self._vocab_size, self.eos_ids = tokenizer, vocab_size, eos_ids
        self._compiler = GrammarCompiler(tokenizer, vocab_size, eos_ids)
        self._everything = make_bitmask(None, vocab_size)

    def close(self) -> None:
        self._compiler.close()

    async def make(
        self, params: SamplingParams, reasoning: Reasoning | None
    ) -> ConstraintSet | None:
        """Returns the constraints, or None if nothing restricts the tokens."""
        constraint = params.structured_outputs
        filtered = params.allowed_token_ids or params.bad_words
        forces = reasoning and (reasoning.budget is not None or reasoning.forces_markers)
        if not (constraint or filtered or forces):
            return None
        check = functools.partial(check_token_ids, vocab_size=self._vocab_size)
        own_stops = frozenset(check("stop_token_ids", params.stop_token_ids or []))
        if reasoning:
            check("reasoning", reasoning.start_token_ids + reasoning.end_token_ids)
        pool = pool_for(size_of(params.allowed_token_ids, params.bad_words))
        allowed, banned_after = (
            await pool.run(lambda: self._filters(params)) if filtered else (self._everything, {})
        )
        # A grammar that is complete has to end, even under `ignore_eos`.
        stop_ids = own_stops if params.ignore_eos and not constraint else own_stops | self.eos_ids
        return ConstraintSet(
            grammar=await self._compiler.compile(constraint) if constraint else None,
            reasoning=reasoning,
            token_bytes=self._tokenizer.token_bytes,
            allowed=allowed,
            banned_after=banned_after,
            longest_bad_prefix=max(map(len, banned_after), default=0),
            stop_ids=stop_ids,
            ignored_ids=stop_ids - own_stops if params.ignore_eos else frozenset(),
            min_tokens=params.min_tokens,
            source=(constraint, params.allowed_token_ids, params.bad_words, reasoning),
        )

    def _filters(self, params: SamplingParams) -> tuple[Bitmask, dict[tuple[int, ...], list[int]]]:
        ids = params.allowed_token_ids
        ids = ids and check_token_ids("allowed_token_ids", ids, self._vocab_size)
        allowed, banned_after = make_bitmask(ids, self._vocab_size), defaultdict(list)
        for *prefix, last in self._tokenize_variants(params.bad_words or []):
            if last < self._vocab_size:
                banned_after[tuple(prefix)].append(last)
        set_tokens(allowed, banned_after.pop((), []), on=False)
        return allowed, dict(banned_after)

    def _tokenize_variants(self, words: Sequence[str]) -> list[list[int]]:
        """Tokenizes each word with and without a leading space, which changes its tokens."""
        texts = (space + word.lstrip() for word in words for space in ("", " "))
        variants = (self._tokenizer.encode(text, add_special_tokens=False) for text in texts)
        return [token_ids for token_ids in variants if token_ids]
