"""Rebuilds a tokenizer from a GGUF file's vocabulary, as tokenizer.json and its config."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
from gguf import TokenType
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)


class UnsupportedTokenizer(Exception):
    """The message completes "The tokenizer cannot be used, since"."""


class _PreTokenizer(NamedTuple):
    """What `tokenizer.ggml.pre` stands for: the parts of a tokenizer that GGUF does not store."""

    patterns: tuple[str, ...]
    ignores_merges: bool = False  # a word that is in the vocabulary is one token
    adds_bos: bool = False  # unless the file says otherwise
    is_nfc: bool = False  # unless the file says otherwise


def _tiktoken(letters: str, digits: str) -> tuple[str]:
    return (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?[{letters}]+|{digits}"
        rf"| ?[^\s{letters}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    )


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = _tiktoken(r"\p{L}", r"\p{N}{1,3}")
_UPPER, _LOWER = r"\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}", r"\p{Ll}\p{Lm}\p{Lo}\p{M}"
_ENDING = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"


def _by_case(ending: str, digits: str, only: str = "", trailing: str = r"\r\n/") -> tuple[str]:
    """A pattern that also starts a word at a capital letter.

    `only` restricts the letters, and `trailing` lists what may follow a run of punctuation.
    """
    upper, lower = f"[{_UPPER}{only}]", f"[{_LOWER}{only}]"
    return (
        rf"[^\r\n\p{{L}}\p{{N}}]?{upper}*{lower}+{ending}"
        rf"|[^\r\n\p{{L}}\p{{N}}]?{upper}+{lower}*{ending}"
        rf"|{digits}| ?[^\s\p{{L}}\p{{N}}]+[{trailing}]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    )


KIMI_PATTERN = r"[\p{Han}]+|" + _by_case(_ENDING, r"\p{N}{1,3}", r"&&[^\p{Han}]", r"\r\n")[0]
_DEEPSEEK_V3 = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u30ff]+",  # Chinese characters and kana
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
    r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
)


_PRE_TOKENIZERS = {
    name: rules
    for names, rules in {
        "gpt-2 phi-2 exaone4 granite-docling": _PreTokenizer((_GPT2,)),
        "smollm starcoder refact exaone": _PreTokenizer((r"\p{N}", _GPT2)),
        "llama-bpe llama3 llama-v3 falcon3": _PreTokenizer(
            _LLAMA3, ignores_merges=True, adds_bos=True
        ),
        "dbrx smaug-bpe": _PreTokenizer(_LLAMA3),
        "glm4": _PreTokenizer(_LLAMA3, ignores_merges=True),
        "qwen2 deepseek-r1-qwen": _PreTokenizer(_tiktoken(r"\p{L}", r"\p{N}"), is_nfc=True),
        "qwen35": _PreTokenizer(_tiktoken(r"\p{L}\p{M}", r"\p{N}"), is_nfc=True),
        "tekken pixtral": _PreTokenizer(_by_case("", r"\p{N}"), ignores_merges=True, adds_bos=True),
        "gpt-4o": _PreTokenizer(_by_case(_ENDING, r"\p{N}{1,3}")),
        "deepseek-v3": _PreTokenizer(_DEEPSEEK_V3),
        "kimi-k2": _PreTokenizer((KIMI_PATTERN,), ignores_merges=True),
    }.items()
    for name in names.split()
}
# Converters often fill in only one of the three keys for stop tokens. So, as in llama.cpp, an added
# token with one of these texts also ends a generation.
_STOP_TOKENS = (
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>"),
    *("</s>", "<end_of_turn>", "[|endofturn|]"),
)
# In harmony, gpt-oss's chat format, these end a reply. "<|end|>" only ends one of its messages.
_HARMONY_STOP_TOKENS = ("<|return|>", "<|call|>")
_GEMMA4_STOP_TOKENS = ("<eos>", "<turn|>", "<|tool_response>")
# The original tokenizers have these as special tokens, whatever type a file gives them.
_GEMMA_MARKERS = {
    "gemma3": ("<start_of_turn>", "<end_of_turn>"),
    "gemma4": (
        *(*_GEMMA4_STOP_TOKENS, "<bos>", "<|turn>", "<|think|>", "<|channel>", "<channel|>"),
        *("<|tool>", "<tool|>", "<|tool_call>", "<tool_call|>", "<tool_response|>", '<|"|>'),
    ),
}
_PHI3_KEEPS_SPACE_AFTER = ("<unk>", "<s>", "<|endoftext|>")
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # SentencePiece's
_PREFIX, _TEMPLATE = "tokenizer.ggml.", "tokenizer.chat_template"


def byte_level_tokenizer(model: models.BPE, patterns: Sequence[str]) -> Tokenizer:
    """Split a text by each pattern in turn, and encode the bytes of each piece."""
    tokenizer = Tokenizer(model)
    splits = [pre_tokenizers.Split(Regex(each), "isolated") for each in patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


class Vocabulary(msgspec.Struct, kw_only=True):
    """The keys under `tokenizer.ggml`, and the chat templates."""

    model: str
    pre: str = "default"
    tokens: list[str]
    token_type: list[int]
    merges: list[str] = []
    scores: list[float] = []
    bos_token_id: int | None = None
    eos_token_id: int | None = None
    eot_token_id: int | None = None
    eom_token_id: int | None = None
    unknown_token_id: int | None = None
    padding_token_id: int | None = None
    add_bos_token: bool | None = None
    add_eos_token: bool = False
    add_space_prefix: bool = True
    nfc: bool | None = msgspec.field(default=None, name="normalizer.nfc")
    lowercase: bool = msgspec.field(default=False, name="normalizer.lowercase")
    strip_accents: bool = msgspec.field(default=False, name="normalizer.strip_accents")
    templates: dict[str, str] = {}
    architecture: str = ""

    @classmethod
    def of(cls, metadata: Mapping[str, Any]) -> "Vocabulary":
        keys = {k.removeprefix(_PREFIX): v for k, v in metadata.items() if k.startswith(_PREFIX)}
        keys["architecture"] = metadata.get("general.architecture", "")
        if keys["architecture"] == "qwen2":  # its first files predate this key
            keys.setdefault("pre", "qwen2")
        keys["templates"] = {
            key[len(_TEMPLATE) + 1 :] or "default": value
            for key, value in metadata.items()
            if f"{key}.".startswith(f"{_TEMPLATE}.")
        }
        try:
            found = msgspec.convert(keys, cls)
        except msgspec.ValidationError as error:
            raise UnsupportedTokenizer(f"its vocabulary is incomplete ({error})") from None
        if len(found.token_type) != len(found.tokens):
            raise UnsupportedTokenizer("some of its tokens have no type")
        # Gemma's "</s>" is an HTML tag, and a file may give its markers the type of plain text.
        gemma_markers = _GEMMA_MARKERS.get(found.architecture)
        markers = _STOP_TOKENS + (_HARMONY_STOP_TOKENS if found._is_harmony() else ())
        for id_, token in enumerate(found.tokens):
            is_added = found.token_type[id_] == TokenType.USER_DEFINED
            if token in gemma_markers if gemma_markers else is_added and token in markers:
                found.token_type[id_] = TokenType.CONTROL
        return found

    def stop_ids(self) -> list[int]:
        named = [self.eos_token_id, self.eot_token_id, self.eom_token_id]
        controls = self._of_type(TokenType.CONTROL)
        named += [id_ for id_, token in controls if token in _STOP_TOKENS]
        if self.architecture == "gemma4":
            named += [id_ for id_, token in controls if token in _GEMMA4_STOP_TOKENS]
        if self._is_harmony():
            named += [id_ for id_, token in controls if token in _HARMONY_STOP_TOKENS]
            named = [id_ for id_ in named if self._token(id_) != "<|end|>"]
        return sorted({id_ for id_ in named if id_ is not None and self._token(id_)})

    def files(self) -> dict[str, str]:
        """The content of tokenizer.json and tokenizer_config.json."""
        if self.lowercase or self.strip_accents:
            raise UnsupportedTokenizer("llmkit does not support its normalizer")
        builders = {"gpt2": self._byte_level, "llama": self._sentencepiece, "gemma4": self._gemma4}
        if self.model not in builders:
            raise UnsupportedTokenizer(f"llmkit does not support the tokenizer {self.model!r}")
        tokenizer, adds_bos = builders[self.model]()
        for kind in (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED):
            tokenizer.add_tokens([self._added(token, kind) for _, token in self._of_type(kind)])
        adds_bos = adds_bos if self.add_bos_token is None else self.add_bos_token
        self._add_bos_and_eos(tokenizer, adds_bos)
        texts = {
            name: self._with_bos(text) if adds_bos else text
            for name, text in self.templates.items()
        }
        templates = [{"name": name, "template": text} for name, text in texts.items()]
        config = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": self._token(self.bos_token_id),
            "eos_token": self._token(self.eos_token_id),
            "unk_token": self._token(self.unknown_token_id),
            "pad_token": self._token(self.padding_token_id),
            "chat_template": templates if len(templates) > 1 else texts.get("default"),
        }
        return {"tokenizer.json": tokenizer.to_str(), "tokenizer_config.json": json.dumps(config)}

    def _is_harmony(self) -> bool:
        return all(token in self.tokens for token in _HARMONY_STOP_TOKENS)

    def _added(self, token: str, kind: TokenType) -> AddedToken:
        # Phi-3's markers take the whitespace after them, which GGUF has no key for.
        is_phi3 = (self.architecture, self.model) == ("phi3", "llama")
        rstrip = is_phi3 and token not in _PHI3_KEEPS_SPACE_AFTER
        special = kind != TokenType.USER_DEFINED
        return AddedToken(token, normalized=False, special=special, rstrip=rstrip)

    def _with_bos(self, template: str) -> str:
        """llama.cpp adds the BOS to a chat prompt itself, so some templates leave it out."""
        bos = self._token(self.bos_token_id)
        has_bos = not bos or "bos_token" in template or bos in template
        return template if has_bos else "{{ bos_token }}" + template

    def _byte_level(self) -> tuple[Tokenizer, bool]:
        if not (rules := _PRE_TOKENIZERS.get(self.pre)):
            raise UnsupportedTokenizer(f"llmkit does not know the pre-tokenizer {self.pre!r}")
        ids = self._ids()
        model = models.BPE(ids, self._stored_merges(ids), ignore_merges=rules.ignores_merges)
        tokenizer = byte_level_tokenizer(model, rules.patterns)
        if rules.is_nfc if self.nfc is None else self.nfc:
            tokenizer.normalizer = normalizers.NFC()
        return tokenizer, rules.adds_bos

    def _stored_merges(self, ids: Mapping[str, int]) -> list[tuple[str, str]]:
        merges = [merge.partition(" ")[::2] for merge in self.merges]
        if not merges or not all(a in ids and b in ids and a + b in ids for a, b in merges):
            raise UnsupportedTokenizer("its merges do not fit its vocabulary")
        return merges

    def _gemma4(self) -> tuple[Tokenizer, bool]:
        """It has SentencePiece's spaces and byte tokens, but stores merges in place of scores."""
        ids = self._ids()
        return self._with_byte_tokens(ids, self._stored_merges(ids), prefix=0), True

    def _sentencepiece(self) -> tuple[Tokenizer, bool]:
        """SentencePiece's BPE stores no merges. It joins the pair whose result scores highest."""
        if len(self.scores) != len(self.tokens):
            raise UnsupportedTokenizer("some of its tokens have no score")
        ids = self._ids()
        pieces = sorted(self._of_type(TokenType.NORMAL), key=lambda each: -self.scores[each[0]])
        splits = ((piece[:at], piece[at:]) for _, piece in pieces for at in range(1, len(piece)))
        merges = [(left, right) for left, right in splits if left in ids and right in ids]
        return self._with_byte_tokens(ids, merges, prefix=int(self.add_space_prefix)), True

    def _with_byte_tokens(
        self, ids: dict[str, int], merges: list[tuple[str, str]], prefix: int
    ) -> Tokenizer:
        """A BPE over characters, which puts `prefix` spaces before a text."""
        unknown = next((token for _, token in self._of_type(TokenType.UNKNOWN)), None)
        model = models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
        tokenizer = Tokenizer(model)
        steps = [normalizers.Prepend(_SPACE)] * prefix + [normalizers.Replace(" ", _SPACE)]
        tokenizer.normalizer = normalizers.Sequence(steps)
        undo = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence([*undo, decoders.Strip(" ", prefix, 0)])
        return tokenizer

    def _add_bos_and_eos(self, tokenizer: Tokenizer, adds_bos: bool) -> None:
        ends = {
            "bos": (adds_bos, self.bos_token_id),
            "eos": (self.add_eos_token, self.eos_token_id),
        }
        added = [
            {"id": name, "ids": [id_], "tokens": [token]}
            for name, (is_wanted, id_) in ends.items()
            if is_wanted and (token := self._token(id_))
        ]
        names = [each["id"] for each in added]
        single = [name for name in ("bos", "$A", "eos") if name == "$A" or name in names]
        tokenizer.post_processor = processors.TemplateProcessing(
            single=single, special_tokens=added
        )

    def _ids(self) -> dict[str, int]:
        """Leave out the tokens at the end that only pad the vocabulary to the embedding's size."""
        count = len(self.tokens)
        while count and self.token_type[count - 1] == TokenType.UNUSED:
            count -= 1
        return {self.tokens[id_]: id_ for id_ in reversed(range(count))}

    def _of_type(self, kind: TokenType) -> list[tuple[int, str]]:
        return [(i, self.tokens[i]) for i, own in enumerate(self.token_type) if own == kind]

    def _token(self, id_: int | None) -> str | None:
        return self.tokens[id_] if id_ is not None and 0 <= id_ < len(self.tokens) else None
