"""Prompts of exact lengths, made of words that are one token each.

Random token ids change in number when they are decoded and encoded again. Whole words do not.
"""

import functools
import itertools
import random
import re
from collections.abc import Sequence
from typing import NamedTuple

from llmkit.frontend.tokenization.tokenizer import Tokenizer

_MAX_CANDIDATES = 8192
_MIN_WORDS = 16
_WORD_TOKEN = re.compile("[Ġ▁]?([a-z]+)")  # after a byte-level or a SentencePiece space

# These words are so common that a vocabulary of tens of thousands of tokens has each one, with and
# without a leading space.
_COMMON = """
the and for that with this from have not are was but all can will one out use new more when time
which they you your has any some other into only over also than then them there these what where
who how now way day man old see get make like long look first last next good great high low big
small right left back down off end part place point case work world life home house hand head line
name number word book page data form list group order power water light air land city state school
room door car road game play run move turn open close start stop read write call ask help keep hold
show find give take come know think want need feel try set put let mean live change add red blue
green white black free full real true best few many most much very well just even still here under
after before about through between each same own two three four year week month night top side
"""
COMMON_WORDS = tuple(_COMMON.split())


class WordList(NamedTuple):
    """One-token words from which to build prompts."""

    choices: Sequence[str]
    added_tokens: int = 0  # those that the server puts around any prompt, such as a BOS

    def draw(self, generator: random.Random, count: int) -> list[str]:
        return generator.choices(self.choices, k=count)

    def words_for(self, tokens: int) -> int:
        """Return how many words make a prompt of this many tokens."""
        return max(tokens - self.added_tokens, 1)


@functools.lru_cache(maxsize=2)
def words_of(tokenizer: Tokenizer) -> WordList:
    """Find the words that are one token for this tokenizer, with or without a leading space."""
    vocabulary = tokenizer.pretrained.get_vocab()
    matches = map(_WORD_TOKEN.fullmatch, sorted(vocabulary, key=vocabulary.get))
    found = dict.fromkeys(match[1] for match in matches if match)
    candidates = list(itertools.islice(found, _MAX_CANDIDATES)) or list(COMMON_WORDS)
    pairs = tokenizer.pretrained(
        [f"{word} {word}" for word in candidates], add_special_tokens=False
    )
    safe = [word for word, ids in zip(candidates, pairs["input_ids"], strict=True) if len(ids) == 2]
    with_added, bare = (tokenizer.encode("a", add_special_tokens=add) for add in (True, False))
    return WordList(safe if len(safe) >= _MIN_WORDS else COMMON_WORDS, len(with_added) - len(bare))
