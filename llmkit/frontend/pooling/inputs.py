"""Turns texts, token ids and pairs of texts into the inputs of a pooling model."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec

from llmkit.errors import PromptTooLongError, RequestError
from llmkit.frontend.checks import check_text, check_token_ids
from llmkit.frontend.pooling.params import Side, TokenizeOptions, check_truncation
from llmkit.frontend.pooling.score_template import ScoreTemplate, is_preformatted
from llmkit.frontend.pooling.texts import Frame, Tokens, find_frame, tokenize_texts
from llmkit.frontend.tokenization.tokenizer import Tokenizer

_OTHER_TOKENIZER = (
    "The ids may come from another model's tokenizer: LangChain's OpenAIEmbeddings sends such "
    "ids unless it has check_embedding_ctx_length=False."
)


class PoolingInput(msgspec.Struct, frozen=True, gc=False):
    """A text or a pair that has been tokenized and checked."""

    token_ids: list[int]
    second_segment: int = 0  # as in `TokenParams`


class _Limit(NamedTuple):
    """The most tokens that an input may have, and what happens to one that has more."""

    tokens: int
    truncates: bool
    side: Side


class PoolingTokenizer:
    """Tokenizes as sentence-transformers does. Its generators block, so read them in a thread.

    Each takes the `name` of the request's field, and an error gives it with the input's index.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        template: ScoreTemplate | None,
        vocab_size: int,
        max_model_len: int,
    ) -> None:
        self._tokenizer, self.template = tokenizer, template
        self._vocab_size, self._max_model_len = vocab_size, max_model_len
        self._frames = {
            (pair, special): find_frame(tokenizer, pair=pair, add_special_tokens=special)
            for pair in (False, True)
            for special in (False, True)
        }

    def singles(
        self,
        name: str,
        prompts: Sequence[str | Sequence[int]],
        options: TokenizeOptions,
        *,
        own_limit: int = 0,
        is_rendered: bool = False,
    ) -> Iterator[PoolingInput]:
        """Yields an input for each text or list of ids. `own_limit` cuts the texts beforehand."""
        limit = self._limit(options)
        special = options.add_special_tokens
        frame = self._frames[False, not is_rendered if special is None else special]
        texts = [
            _check_text(name, index, each)
            for index, each in enumerate(prompts)
            if isinstance(each, str)
        ]
        tokenized = self._tokenize(texts, limit, own_limit)
        for index, prompt in enumerate(prompts):
            if isinstance(prompt, str):
                tokens, around = next(tokenized), frame
            else:
                tokens, around = Tokens(self._given_ids(name, index, prompt), True), Frame()
            room = self._room(name, index, limit, around, tokens)
            ids = [*around.before, *tokens.cut(room, limit.side), *around.after]
            yield self._checked(name, index, ids)

    def pairs(
        self,
        names: tuple[str, str],
        queries: Sequence[str],
        documents: Sequence[str],
        options: TokenizeOptions,
    ) -> Iterator[PoolingInput]:
        """Yields an input for each document, with the only query or with its own."""
        if any(is_preformatted(self._tokenizer, self.template, query) for query in queries):
            _check_preformatted_options(options)
        if self.template:
            yield from self._in_template(self.template, names, queries, documents, options)
            return
        limit, name = self._limit(options), names[1]
        frame = self._frames[True, options.add_special_tokens is not False]
        firsts, seconds = (
            self._tokenize([_check_text(field, *each) for each in enumerate(texts)], limit, most)
            for field, texts, most in (
                (names[0], queries, options.max_tokens_per_query),
                (name, documents, options.max_tokens_per_doc),
            )
        )
        query = Tokens([], True)
        for index, document in enumerate(seconds):
            query = next(firsts, query)
            room = self._room(name, index, limit, frame, query, document)
            if len(query.ids) + len(document.ids) > room:
                self._check_may_cut(name, index, queries[index % len(queries)], limit)
            query_room = _query_share(len(query.ids), len(document.ids), room)
            head = [*frame.before, *query.cut(query_room, limit.side)]
            tail = [*frame.between, *document.cut(room - query_room, limit.side), *frame.after]
            second = 0 if frame.second_type_at is None else len(head) + frame.second_type_at
            yield self._checked(name, index, head + tail, second)

    def _in_template(
        self,
        template: ScoreTemplate,
        names: tuple[str, str],
        queries: Sequence[str],
        documents: Sequence[str],
        options: TokenizeOptions,
    ) -> Iterator[PoolingInput]:
        """Truncation cuts only the document, because the model answers after the template's end."""
        if options.truncation_side == "left":
            raise RequestError(
                "truncation_side cannot be 'left' with a score template, whose start must stay.",
                "truncation_side",
            )
        limit, name = self._limit(options)._replace(side="right"), names[1]
        frame = self._frames[False, bool(options.add_special_tokens)]
        queries = self._shortened(names[0], queries, options.max_tokens_per_query)
        for index, document in enumerate(
            self._shortened(name, documents, options.max_tokens_per_doc)
        ):
            query = queries[index % len(queries)]
            [tokens] = self._tokenize([template.render(query, document, options)], limit)
            ids, room = tokens.ids, self._room(name, index, limit, frame, tokens)
            if len(ids) > room:
                self._check_may_cut(name, index, query, limit)
                before, after = self._tokenize(template.around_document(query, options), limit)
                if len(before.ids) + len(after.ids) >= room:
                    raise RequestError(
                        f"The query and the score template leave {name}[{index}] none of the "
                        f"{limit.tokens} tokens. Shorten the query, or set max_tokens_per_query.",
                        names[0],
                    )
                ids = ids[: room - len(after.ids)] + after.ids
            yield self._checked(name, index, [*frame.before, *ids, *frame.after])

    def _check_may_cut(self, name: str, index: int, query: str, limit: _Limit) -> None:
        if is_preformatted(self._tokenizer, self.template, query):
            raise RequestError(
                f"{name}[{index}] and its query have over {limit.tokens} tokens. They hold the "
                "model's prompt, whose end truncation would cut. Shorten the document.",
                name,
            )

    def _shortened(self, name: str, texts: Sequence[str], most: int) -> list[str]:
        checked = [_check_text(name, *each) for each in enumerate(texts)]
        # A text cut at a limit beyond the context is still too long, so do not tokenize that far.
        if not 0 < most <= self._max_model_len:
            return checked
        found = tokenize_texts(self._tokenizer, checked, most, "right", to_count=False)
        return [
            text if len(tokens.ids) <= most else self._tokenizer.decode(tokens.ids[:most])
            for text, tokens in zip(checked, found, strict=True)
        ]

    def _limit(self, options: TokenizeOptions) -> _Limit:
        keep, most = options.truncate_prompt_tokens, self._max_model_len
        check_truncation("truncate_prompt_tokens", keep, most)
        side = options.truncation_side or self._tokenizer.pretrained.truncation_side
        return _Limit(most if keep in (None, -1) else keep or most, keep is not None, side)

    def _tokenize(
        self, texts: Sequence[str], limit: _Limit, own_limit: int = 0
    ) -> Iterator[Tokens]:
        to_count = not (limit.truncates or own_limit)
        for tokens in tokenize_texts(
            self._tokenizer, texts, limit.tokens, limit.side, to_count=to_count
        ):
            is_cut = 0 < own_limit < len(tokens.ids)
            yield Tokens(tokens.cut(own_limit, limit.side), True) if is_cut else tokens

    def _given_ids(self, name: str, index: int, ids: Sequence[int]) -> list[int]:
        try:
            return check_token_ids(f"{name}[{index}]", ids, self._vocab_size)
        except RequestError as error:
            raise RequestError(f"{error} {_OTHER_TOKENIZER}", name) from None

    def _room(self, name: str, index: int, limit: _Limit, frame: Frame, *parts: Tokens) -> int:
        """Returns how many tokens the texts may keep, or refuses them."""
        length, is_whole = frame.size, True
        for part in parts:
            length += len(part.ids)
            is_whole &= part.is_whole
            if not part.is_whole and len(part.ids) <= limit.tokens:
                raise RequestError(
                    f"{name}[{index}] has over a million characters, with almost no tokens among "
                    "them. Shorten it.",
                    name,
                )
        if length > limit.tokens and not limit.truncates:
            raise PromptTooLongError(
                f"{name}[{index}] has {'' if is_whole else 'at least '}{length} tokens"
                f"{' with its query' * (len(parts) > 1)}, and this model's maximum context length "
                f"is {limit.tokens}. Shorten it, or set truncate_prompt_tokens to -1.",
                name,
                length,
                limit.tokens,
            )
        if length > limit.tokens and limit.tokens < frame.size + len(parts):
            raise RequestError(
                f"truncate_prompt_tokens leaves no room for text: the tokenizer adds {frame.size} "
                "special tokens.",
                "truncate_prompt_tokens",
            )
        return limit.tokens - frame.size

    def _checked(self, name: str, index: int, ids: list[int], second: int = 0) -> PoolingInput:
        if not ids:
            raise RequestError(f"{name}[{index}] is empty: the model needs a token.", name)
        if (largest := max(ids)) >= self._vocab_size:
            raise RequestError(
                f"{name}[{index}] has the token {largest}, which the tokenizer knows and the "
                "model does not.",
                name,
            )
        return PoolingInput(ids, second if second < len(ids) else 0)


def _check_text(name: str, index: int, text: str) -> str:
    try:
        return check_text(f"{name}[{index}]", text)
    except RequestError as error:
        raise RequestError(str(error), name) from None


def _check_preformatted_options(options: TokenizeOptions) -> None:
    """Refuses the options that would be ignored, or would cut the prompt that the texts hold."""
    given = {
        "instruction": options.instruction is not None,
        "chat_template_kwargs": "instruction" in options.chat_template_kwargs,
        "max_tokens_per_query": options.max_tokens_per_query,
        "max_tokens_per_doc": options.max_tokens_per_doc,
    }
    if field := next((field for field, is_given in given.items() if is_given), None):
        raise RequestError(
            f"{field} cannot apply to a query that already holds the model's prompt. Drop it, or "
            "send the query and the documents without the prompt.",
            field,
        )


def _query_share(query: int, document: int, room: int) -> int:
    """Returns the query's part of `room`. As in transformers, the longer text is cut first.

    If both exceed half of an odd `room`, the longer gets the odd token. The lengths are those of
    what was tokenized, so for very long texts that may be the other one than in transformers.
    """
    if query <= document:
        return min(query, room // 2)
    return room - min(document, room // 2)
