"""Tokenizes and checks prompts, which may be texts, token ids or chat messages, with images."""

from collections.abc import Callable, Sequence
from typing import Literal

import msgspec

from llmkit.config.frontend import FrontendConfig
from llmkit.engine.crops import PlacedCrop, place_crops
from llmkit.errors import PromptTooLongError, RequestError
from llmkit.frontend.chat.template import ChatOptions, ChatRenderer
from llmkit.frontend.checks import check_text, check_token_ids, invalid_value
from llmkit.frontend.images.inputs import ImageInput
from llmkit.frontend.images.messages import ProcessedImage
from llmkit.frontend.images.reader import ImageReader
from llmkit.frontend.images.support import TEXT_ONLY
from llmkit.frontend.images.truncation import image_spans, widen_cut
from llmkit.frontend.prompt_types import ImagePrompt
from llmkit.frontend.thread_pools import pool_for, size_of
from llmkit.frontend.tokenization.detokenizer import Detokenizer
from llmkit.frontend.tokenization.tokenizer import Tokenizer

_MAX_IDS_ON_THE_LOOP = 32_768
_ALWAYS_COUNTED = 2**20  # characters that `tokenize` accepts, however short the context
_MANY_MESSAGES = 4096
_CUT_MARGIN = 16  # tokens; those next to a cut in the text may differ from the whole text's


class Prompt(msgspec.Struct, frozen=True):
    """A prompt that has been tokenized and checked."""

    token_ids: list[int]  # at least one, all within the model's vocabulary
    text: str | None = None  # None if it came as token ids, or was truncated
    opening: int = 0  # of a truncated text: the tokens, such as a BOS, that tokenizing put first
    crops: tuple[PlacedCrop, ...] = ()  # of its images, for each of which `text` has one token


class Truncation(msgspec.Struct, frozen=True):
    """How to shorten a prompt that is too long."""

    keep: int  # tokens
    side: Literal["left", "right"]  # the side from which tokens are dropped

    def cut(self, length: int, opening: int) -> range:
        """The positions to drop. A BOS that tokenizing added stays, as it does in transformers."""
        head = self.keep if self.side == "right" else min(opening, self.keep)
        return range(head, length - self.keep + head)


def resolve_truncation(
    keep: int | None, side: Literal["left", "right"], max_tokens: int | None, max_model_len: int
) -> Truncation | None:
    """Reads `truncate_prompt_tokens`. -1 keeps as many tokens as leave room for `max_tokens`."""
    if keep is None:
        return None
    if keep == 0 or keep < -1:
        raise invalid_value("truncate_prompt_tokens", "at least 1, or -1 for as many as fit", keep)
    if keep == -1 and (keep := max_model_len - (max_tokens or 1)) < 1:
        raise RequestError(
            f"truncate_prompt_tokens would keep nothing: an output of {max_tokens} tokens fills "
            f"the maximum context length of {max_model_len}.",
            "truncate_prompt_tokens",
        )
    return Truncation(keep, side)


class PromptEncoder:
    """Tokenizes in threads, so that a long prompt stalls neither streams nor other prompts."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        config: FrontendConfig,
        vocab_size: int,
        max_model_len: int,
        images: ImageReader | str = TEXT_ONLY,
    ) -> None:
        """`images` reads images, or says why they are refused."""
        self._tokenizer, self._images = tokenizer, images
        syntax = None if isinstance(images, str) else images.placeholders.syntax
        self._renderer = ChatRenderer(tokenizer, config, syntax)
        self._vocab_size = vocab_size
        self._max_model_len = max_model_len

    async def encode(
        self,
        prompts: Sequence[str | Sequence[int]],
        *,
        add_special_tokens: bool = True,
        truncation: Truncation | None = None,
        check: Callable[[Prompt], None] | None = None,
    ) -> list[Prompt]:
        """`check` gets each prompt before the next is tokenized, and may refuse the request."""
        return await self._encode_each("prompt", prompts, add_special_tokens, truncation, check)

    async def encode_one(self, prompt: str | list[int] | ImagePrompt) -> Prompt:
        if isinstance(prompt, ImagePrompt):
            return await self._encode_with_images("prompt", prompt, True, None)
        return (await self.encode([prompt]))[0]

    async def encode_chat(
        self, messages: object, options: ChatOptions, truncation: Truncation | None = None
    ) -> Prompt:
        if truncation is None and isinstance(messages, list) and len(messages) > _MANY_MESSAGES:
            await self._refuse_too_many(messages, options)
        text, images = await self._render(messages, options)
        if images:
            given = ImagePrompt(text, images, options.mm_processor_kwargs)
            special = options.add_special_tokens
            return await self._encode_with_images("messages", given, special, truncation)
        [prompt] = await self._encode_each(
            "messages", [text], options.add_special_tokens, truncation
        )
        return prompt

    async def render(self, messages: object, options: ChatOptions) -> str:
        """Renders messages that may hold only text."""
        pool = pool_for(size_of(messages, options))
        return await pool.run(lambda: self._renderer.render(messages, options))

    async def tokenize_chat(self, messages: object, options: ChatOptions) -> list[int]:
        """Returns the tokens of a chat and of its images, even if they exceed the context."""
        text, images = await self._render(messages, options)
        if images:
            reader = self._reader_for(images)
            processed = await reader.read(images, options.mm_processor_kwargs, must_fit=False)
            text = reader.placeholders.expand_text(text, processed)
        return await self.tokenize("messages", text, add_special_tokens=options.add_special_tokens)

    async def tokenize(self, name: str, text: str, *, add_special_tokens: bool) -> list[int]:
        """Tokenizes any text, even one that is empty or exceeds the context. Errors use `name`."""
        if len(text) > _ALWAYS_COUNTED:
            self._refuse_too_long(text, name)
        encode = self._tokenizer.encode
        return await pool_for(len(text)).run(
            lambda: encode(check_text(name, text), add_special_tokens=add_special_tokens)
        )

    async def detokenize(self, name: str, token_ids: Sequence[int]) -> str:
        def work() -> str:
            known = max(self._vocab_size, len(self._tokenizer.pretrained))
            detokenizer = Detokenizer(self._tokenizer, skip_special_tokens=False)
            pieces = [detokenizer.add(id_) for id_ in check_token_ids(name, token_ids, known)]
            return "".join(pieces) + detokenizer.finish()

        return await pool_for(len(token_ids)).run(work)

    async def token_strings(self, token_ids: list[int]) -> list[str]:
        """Returns each token's string in the vocabulary."""
        convert = self._tokenizer.pretrained.convert_ids_to_tokens
        return await pool_for(len(token_ids)).run(lambda: list(convert(token_ids)))

    async def _render(self, messages: object, options: ChatOptions) -> tuple[str, list[ImageInput]]:
        pool = pool_for(size_of(messages, options))
        return await pool.run(lambda: self._renderer.render_with_images(messages, options))

    def _reader_for(self, images: Sequence[ImageInput]) -> ImageReader:
        if isinstance(self._images, str):
            raise images[0].refusal(f"is an image, but {self._images}.")
        return self._images

    async def _encode_with_images(
        self, name: str, given: ImagePrompt, add_special_tokens: bool, truncation: Truncation | None
    ) -> Prompt:
        reader, prompt = self._reader_for(given.images), given.prompt
        placeholders, text = reader.placeholders, prompt if isinstance(prompt, str) else None
        if text is not None:
            placeholders.check_count(text, len(given.images))
        images = await reader.read(given.images, given.overrides, must_fit=truncation is None)
        if isinstance(prompt, str):
            expanded = placeholders.expand_text(prompt, images)
            ids = await self.tokenize(name, expanded, add_special_tokens=add_special_tokens)
        else:
            ids = await pool_for(len(prompt)).run(lambda: placeholders.expand_ids(prompt, images))

        def work() -> Prompt:
            whole = _image_prompt(
                reader, check_token_ids(name, ids, self._vocab_size), images, text
            )
            if truncation is None or len(ids) <= truncation.keep:
                return whole
            opening = self._tokenizer.opening_len if add_special_tokens else 0
            spans = image_spans(placeholders, images, whole.crops)
            cut = widen_cut(truncation.cut(len(ids), opening), spans, truncation.side)
            if not (kept := ids[: cut.start] + ids[cut.stop :]):
                raise RequestError(
                    "truncate_prompt_tokens would keep only a part of an image. Raise it.",
                    "truncate_prompt_tokens",
                )
            pairs = zip(images, spans, strict=True)
            left = [image for image, span in pairs if span[len(span) // 2] not in cut]
            return _image_prompt(reader, kept, left, None)

        return await pool_for(len(ids)).run(work)

    async def _refuse_too_many(self, messages: list[object], options: ChatOptions) -> None:
        """Refuses a conversation of which a small part already overflows the context.

        The count of messages does not decide it, because a template may leave messages out. A part
        is the first two messages and the last ones, in which roles alternate as in the whole.
        """
        for divisor in (256, 64, 16, 4):
            omitted = (len(messages) - len(messages) // divisor) // 2 * 2
            part = messages[:2] + messages[2 + omitted :]
            try:
                text, _ = await self._render(part, options)
            except RequestError:  # the whole may be valid, and if not, its error names the place
                return
            if (
                self._cannot_fit(text)
                or len(await self.tokenize("messages", text, add_special_tokens=False))
                > self._max_model_len
            ):
                raise PromptTooLongError(
                    f"messages has {len(messages)} messages, and {len(part)} of them already "
                    f"exceed this model's maximum context length of {self._max_model_len} tokens. "
                    "Shorten it.",
                    "messages",
                    self._max_model_len,
                    self._max_model_len - 1,
                )

    async def _encode_each(
        self,
        name: str,
        prompts: Sequence[str | Sequence[int]],
        add_special_tokens: bool,
        truncation: Truncation | None,
        check: Callable[[Prompt], None] | None = None,
    ) -> list[Prompt]:
        def work() -> list[Prompt]:
            encoded = []
            for each in prompts:
                encoded.append(prompt := self._encode(name, each, add_special_tokens, truncation))
                if check:
                    check(prompt)
            return encoded

        size = sum(map(len, prompts))
        if size <= _MAX_IDS_ON_THE_LOOP and not any(isinstance(each, str) for each in prompts):
            return work()
        return await pool_for(size).run(work)

    def _encode(
        self,
        name: str,
        prompt: str | Sequence[int],
        add_special_tokens: bool,
        truncation: Truncation | None,
    ) -> Prompt:
        text, opening = None, 0
        if isinstance(prompt, str):
            text = self._shorten(check_text(name, prompt), name, truncation)
            prompt = self._tokenizer.encode(text, add_special_tokens=add_special_tokens)
            opening = self._tokenizer.opening_len if add_special_tokens else 0
        # A tokenizer's ids are checked too: it may know tokens that the model does not.
        token_ids = check_token_ids(name, prompt, self._vocab_size)
        if not token_ids:
            raise RequestError(f"{name} is empty: the model needs at least one token.", name)
        if truncation is None or len(token_ids) <= truncation.keep:
            return Prompt(token_ids, text)
        cut = truncation.cut(len(token_ids), opening)
        kept = token_ids[: cut.start] + token_ids[cut.stop :]
        return Prompt(kept, opening=min(opening, len(kept)))

    def _shorten(self, text: str, name: str, truncation: Truncation | None) -> str:
        """Before tokenizing, drops the part of the text that truncation is certain to drop."""
        if truncation is None or truncation.keep > self._max_model_len:
            self._refuse_too_long(text, name)
            return text
        most = (truncation.keep + _CUT_MARGIN) * self._tokenizer.longest_token
        return text[:most] if truncation.side == "right" else text[-most:]

    def _cannot_fit(self, text: str) -> bool:
        return len(text) > self._max_model_len * self._tokenizer.longest_token

    def _refuse_too_long(self, text: str, name: str) -> None:
        """Refuses a text that cannot fit the context, without tokenizing it.

        Tokenizing takes a second and over 100 MB of memory for each megabyte of text.
        """
        if self._cannot_fit(text):
            raise PromptTooLongError(
                f"{name} has {len(text)} characters, which cannot fit this model's maximum "
                f"context length of {self._max_model_len} tokens. Shorten it.",
                name,
                len(text) // self._tokenizer.longest_token,
                self._max_model_len - 1,
            )


def _image_prompt(
    reader: ImageReader, ids: list[int], images: Sequence[ProcessedImage], text: str | None
) -> Prompt:
    crops = [crop for image in images for crop in image.crops]
    return Prompt(ids, text, crops=place_crops(reader.vision, ids, crops))


def text_and_offsets(tokenizer: Tokenizer, prompt: Prompt) -> tuple[str, list[int]]:
    """Returns the prompt's text, and the offset in it at which each token starts."""
    detokenizer = Detokenizer(tokenizer, skip_special_tokens=False)
    pieces = [detokenizer.add(token_id) for token_id in prompt.token_ids]
    pieces[: prompt.opening] = [""] * prompt.opening
    text = "".join(pieces) if prompt.text is None else prompt.text
    offsets, position = [], 0
    for token_id, piece in zip(prompt.token_ids, pieces, strict=True):
        offsets.append(position)
        if not text.startswith(piece, position):
            # Tokenizing can add a BOS, or a space before the first word, that is not in the text.
            piece = "" if token_id in tokenizer.special_ids else piece.removeprefix(" ")
        position = min(position + len(piece), len(text))
    return text, offsets
