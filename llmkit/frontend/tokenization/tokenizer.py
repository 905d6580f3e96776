"""Loads a tokenizer without torch, and knows the bytes that each token stands for."""

import importlib.util
import json
import logging
import re
from pathlib import Path
from typing import Any

from llmkit.errors import ModelError
from llmkit.frontend.tokenization import gemma4, kimi
from llmkit.frontend.tokenization.byte_level import BYTE_OF_LETTER
from llmkit.frontend.tokenization.tokenizer_class import (
    TokenizerClassError,
    builtin_class,
    shipped_class,
)

logger = logging.getLogger(__name__)

_LONG_TEXT = 2**15  # characters
# Without tokenizer.json, transformers builds the tokenizer from one of these.
_VOCABULARY_FILES = ("vocab.*", "*.model", "*.tiktoken")
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Tokenizer:
    """Wraps a transformers tokenizer. It is thread-safe."""

    def __init__(self, pretrained: Any) -> None:
        self.pretrained = pretrained
        added = pretrained.added_tokens_decoder
        self.special_ids = frozenset(id_ for id_, token in added.items() if token.special)
        self.added_ids: dict[str, int] = {token.content: id_ for id_, token in added.items()}
        self.eos_token_id: int | None = pretrained.eos_token_id
        self.is_gemma4 = gemma4.is_gemma4(self.added_ids)
        # The tokens that end a reply, whether or not the model's configs list them.
        self.stop_ids = frozenset(self.added_ids[stop] for stop in gemma4.STOPS if self.is_gemma4)
        self.longest_token: int = max(map(len, pretrained.get_vocab()))  # in characters
        # Some decoders drop the space that begins a text. After these tokens, none does.
        self._anchor = self.encode("a", add_special_tokens=False)
        self._anchor_len = len(self.decode(self._anchor))
        marked = self.encode("a", add_special_tokens=True)
        # How many tokens, such as a BOS, `add_special_tokens` puts before a text.
        self.opening_len = next((i for i, id_ in enumerate(marked) if id_ in self._anchor), 0)
        self._bytes: dict[int, bytes] = {}

    @property
    def has_chat_template(self) -> bool:
        return bool(self.pretrained.chat_template)

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        if len(text) > _LONG_TEXT and (backend := self._bare_backend()):
            # Without offsets and token strings it takes half the time, and holds the GIL far less.
            ids = backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        else:
            ids = self.pretrained.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        if add_special_tokens and self.is_gemma4:
            return gemma4.with_one_bos(list(ids), self.added_ids[gemma4.BOS])
        return list(ids)

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        """Returns each text's ids, with no special tokens. It frees the GIL for the whole batch."""
        if backend := self._bare_backend():
            encodings = backend.encode_batch_fast(texts, add_special_tokens=False)
            return [encoding.ids for encoding in encodings]
        return [self.encode(text, add_special_tokens=False) for text in texts]

    def decode(self, ids: list[int]) -> str:
        return str(self.pretrained.decode(ids, clean_up_tokenization_spaces=False))

    def lower_all_text(self) -> None:
        """From now on, all text but special tokens is put in lower case. Call it before any use."""
        from tokenizers import normalizers

        if (backend := getattr(self.pretrained, "backend_tokenizer", None)) is None:
            raise ModelError("This model sets do_lower_case, which needs a tokenizer.json.")
        steps = [normalizers.Lowercase(), *filter(None, [backend.normalizer])]
        backend.normalizer = normalizers.Sequence(steps)

    def token_bytes(self, token_id: int) -> bytes:
        """Returns the token's bytes in the middle of a text. They may be part of a character."""
        try:
            return self._bytes[token_id]
        except KeyError:
            return self._bytes.setdefault(token_id, self._find_bytes(token_id))

    def opening_bytes(self, token_id: int) -> bytes:
        """Returns the token's bytes at the start of a text, which may lack a leading space."""
        data = self.token_bytes(token_id)
        return self.decode([token_id]).encode() if data.startswith(b" ") and _whole(data) else data

    def token_text(self, token_id: int) -> str:
        return self.token_bytes(token_id).decode(errors="replace")

    def _bare_backend(self) -> Any:
        """The Rust tokenizer, if transformers would add nothing to its work."""
        from transformers import PreTrainedTokenizerFast

        if not isinstance(self.pretrained, PreTrainedTokenizerFast):
            return None
        classes = type(self.pretrained).mro()
        subclasses = classes[: classes.index(PreTrainedTokenizerFast)]
        if any("encode" in name for subclass in subclasses for name in vars(subclass)):
            return None  # such as Code Llama's, which looks for <FILL_ME>
        backend = self.pretrained.backend_tokenizer
        return None if backend.truncation or backend.padding else backend

    def _find_bytes(self, token_id: int) -> bytes:
        try:
            token = self.pretrained.convert_ids_to_tokens(token_id)
        except LookupError:
            token = None
        if token is None:  # a model's vocabulary is often padded beyond its tokenizer's
            return b""
        text = self.decode([*self._anchor, token_id])[self._anchor_len :]
        if "\ufffd" in text:  # the decoder has hidden a part of a character
            if byte := _BYTE_TOKEN.fullmatch(token):
                return bytes.fromhex(byte[1])
            if all(letter in BYTE_OF_LETTER for letter in token):
                return bytes(BYTE_OF_LETTER[letter] for letter in token)
        return text.encode()


def _whole(data: bytes) -> bool:
    return data.decode(errors="ignore").encode() == data


def load_tokenizer(
    folder: Path, *, trust_remote_code: bool, chat_template: str | None = None
) -> Tokenizer:
    """Loads a tokenizer that gives the same ids as `AutoTokenizer`, but for Gemma 4's BOS.

    It takes a second or more.
    """
    try:
        pretrained = _load_pretrained(folder, trust_remote_code)
        pretrained.chat_template = chat_template or pretrained.chat_template
        return Tokenizer(pretrained)
    except ModelError:
        raise
    except Exception as error:  # the tokenizers library raises plain Exceptions
        kind = "" if isinstance(error, TokenizerClassError) else f"{type(error).__name__}: "
        reason = " ".join(str(error).split()).rstrip(".")
        raise ModelError(
            f"The tokenizer in {folder} cannot be loaded: {kind}{reason}. "
            "Download it again, or name another with --tokenizer."
        ) from error


def _load_pretrained(folder: Path, trust_remote_code: bool) -> Any:
    if shipped := _shipped_class_name(folder):
        if kimi.is_kimi(folder, shipped):
            return kimi.load(folder, trust_remote_code)
        if not trust_remote_code:
            raise ModelError(
                f"The tokenizer in {folder} is code that ships with the model ({shipped!r}). "
                "Read that code, then pass --trust-remote-code to run it."
            )
        return shipped_class(folder).from_pretrained(folder, trust_remote_code=True)
    if trust_remote_code and not any(folder.glob("modeling*.py")):
        logger.warning("--trust-remote-code is not needed: this tokenizer ships no code.")
    if (folder / "tokenizer.json").is_file():
        return builtin_class(folder).from_pretrained(folder)
    return _build_from_vocabulary(folder)


def _build_from_vocabulary(folder: Path) -> Any:
    missing = ModelError(f"{folder} has no tokenizer.json. Name a tokenizer with --tokenizer.")
    suffixes = {path.suffix for pattern in _VOCABULARY_FILES for path in folder.glob(pattern)}
    if not suffixes:
        raise missing
    # transformers would take the file for tiktoken's, and ask for that package instead.
    if suffixes == {".model"} and not importlib.util.find_spec("sentencepiece"):
        raise ModelError(
            f"{folder} has a SentencePiece model and no tokenizer.json. "
            "Run `pip install sentencepiece protobuf`, or name a tokenizer with --tokenizer."
        )
    pretrained = builtin_class(folder).from_pretrained(folder)
    # A class that finds none of its own files makes a tokenizer of special tokens alone.
    if not pretrained.get_vocab().keys() - pretrained.get_added_vocab().keys():
        raise missing
    return pretrained


def _shipped_class_name(folder: Path) -> str | None:
    path = folder / "tokenizer_config.json"
    auto_map = json.loads(path.read_bytes()).get("auto_map") if path.is_file() else None
    names = auto_map.get("AutoTokenizer") if isinstance(auto_map, dict) else auto_map
    if isinstance(names, str):
        return names
    return next(filter(None, reversed(names or ())), None)  # of (slow, fast), prefer the fast one
