"""Gathers all that limits a job's tokens, in the form that its choices share."""

import functools
from collections import defaultdict
from collections.abc import Sequence

import msgspec
from llguidance import LLMatcher

from llmkit.engine.request import TokenParams
from llmkit.frontend.checks import check_token_ids
from llmkit.frontend.constraints.bits import Bits, bits_of, switch
from llmkit.frontend.constraints.compiler import GrammarCompiler
from llmkit.frontend.constraints.params import Reasoning
from llmkit.frontend.sampling import SamplingParams
from llmkit.frontend.thread_pools import lane_for, size_of
from llmkit.frontend.tokenization.tokenizer import Tokenizer


class Rules(msgspec.Struct, frozen=True, kw_only=True):
    grammar: LLMatcher | None
    reasoning: Reasoning | None
    allowed: Bits  # at any position
    banned_after: dict[tuple[int, ...], list[int]]  # the last tokens of bad words, by the others
    longest_bad_prefix: int
    stop_ids: frozenset[int]
    ignored_ids: frozenset[int]  # those of `stop_ids` that are only a last resort
    min_tokens: int

    def adapt(self, plan: TokenParams) -> TokenParams:
        """Masks see to `min_tokens`. A ban on top of a mask could leave no token."""
        return msgspec.structs.replace(plan, min_tokens=0, stop_token_ids=self.stop_ids)


class RuleMaker:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_ids: frozenset[int]) -> None:
        self._tokenizer, self._vocab_size, self.eos_ids = tokenizer, vocab_size, eos_ids
        self._compiler = GrammarCompiler(tokenizer, vocab_size, eos_ids)
        self._everything = bits_of(None, vocab_size)

    def close(self) -> None:
        self._compiler.close()

    async def make(self, params: SamplingParams, reasoning: Reasoning | None) -> Rules | None:
        """None if any token may come anywhere."""
        form, filtered = params.structured_outputs, params.allowed_token_ids or params.bad_words
        if not (form or filtered or (reasoning and reasoning.budget is not None)):
            return None
        check = functools.partial(check_token_ids, vocab_size=self._vocab_size)
        own_stops = frozenset(check("stop_token_ids", params.stop_token_ids or []))
        if reasoning:
            check("reasoning", reasoning.start_token_ids + reasoning.end_token_ids)
        lane = lane_for(size_of(params.allowed_token_ids, params.bad_words))
        allowed, banned_after = (
            await lane.run(lambda: self._filters(params)) if filtered else (self._everything, {})
        )
        # A grammar that is complete has to end, even under `ignore_eos`.
        stop_ids = own_stops if params.ignore_eos and not form else own_stops | self.eos_ids
        return Rules(
            grammar=await self._compiler.compile(form) if form else None,
            reasoning=reasoning,
            allowed=allowed,
            banned_after=banned_after,
            longest_bad_prefix=max(map(len, banned_after), default=0),
            stop_ids=stop_ids,
            ignored_ids=stop_ids - own_stops if params.ignore_eos else frozenset(),
            min_tokens=params.min_tokens,
        )

    def _filters(self, params: SamplingParams) -> tuple[Bits, dict[tuple[int, ...], list[int]]]:
        ids = params.allowed_token_ids
        ids = ids and check_token_ids("allowed_token_ids", ids, self._vocab_size)
        allowed, banned_after = bits_of(ids, self._vocab_size), defaultdict(list)
        for *prefix, last in self._spellings(params.bad_words or []):
            if last < self._vocab_size:
                banned_after[tuple(prefix)].append(last)
        switch(allowed, banned_after.pop((), []), on=False)
        return allowed, dict(banned_after)

    def _spellings(self, words: Sequence[str]) -> list[list[int]]:
        """A word has other tokens after a space."""
        texts = (space + word.lstrip() for word in words for space in ("", " "))
        spelt = (self._tokenizer.encode(text, add_special_tokens=False) for text in texts)
        return [token_ids for token_ids in spelt if token_ids]
