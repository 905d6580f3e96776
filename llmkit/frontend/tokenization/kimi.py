"""Builds Kimi's tokenizer from tiktoken.model, since its checkpoints have no tokenizer.json.

The class that ships with them has no Rust tokenizer, which structured output needs.
"""

import base64
import functools
import importlib.util
import json
import logging
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, models

from llmkit.checkpoint.gguf.tokenizer import KIMI_PATTERN, byte_level_tokenizer
from llmkit.frontend.tokenization.byte_level import BYTE_OF_LETTER
from llmkit.frontend.tokenization.tokenizer_class import import_transformers, shipped_class

logger = logging.getLogger(__name__)

_CLASS, _RANKS_FILE = "tokenization_kimi.TikTokenTokenizer", "tiktoken.model"
_RESERVED_IDS = 256  # they follow the ranks, and the config names some of them
_NAMED_TOKENS = ("bos_token", "eos_token", "unk_token", "pad_token")


def is_kimi(folder: Path, shipped_class_name: str) -> bool:
    return shipped_class_name == _CLASS and (folder / _RANKS_FILE).is_file()


def load(folder: Path, trust_remote_code: bool) -> Any:
    """Returns a transformers tokenizer. If the shipped class may run, it renders the chats."""
    if not (trust_remote_code and _has_tiktoken()):
        logger.warning(
            "Kimi's own code rewrites the tools of a chat before its template sees them. To get "
            "the same prompts, run `pip install tiktoken` and pass --trust-remote-code."
        )
        return _convert(folder)
    shipped = shipped_class(folder).from_pretrained(folder, trust_remote_code=True)
    if getattr(shipped, "pat_str", None) != KIMI_PATTERN:  # a conversion would give other ids
        return shipped
    converted = _convert(folder)

    # The usual signature is kept, so that a request may set the shipped method's `thinking`.
    @functools.wraps(converted.apply_chat_template)
    def apply_chat_template(*args: Any, **kwargs: Any) -> Any:
        shipped.chat_template = converted.chat_template  # --chat-template may have replaced it
        return shipped.apply_chat_template(*args, **kwargs)

    converted.apply_chat_template = apply_chat_template
    return converted


def _has_tiktoken() -> bool:
    return importlib.util.find_spec("tiktoken") is not None


def _convert(folder: Path) -> Any:
    config = json.loads((folder / "tokenizer_config.json").read_bytes())
    ranks = _read_ranks(folder / _RANKS_FILE)
    # tiktoken stores no merges. It joins the pair whose result has the lowest rank.
    splits = ((token[:at], token[at:]) for token in ranks for at in range(1, len(token)))
    merges = [(left, right) for left, right in splits if left in ranks and right in ranks]
    backend = byte_level_tokenizer(models.BPE(ranks, merges, ignore_merges=True), [KIMI_PATTERN])
    named = config.get("added_tokens_decoder", {})
    for id_ in range(len(ranks), len(ranks) + _RESERVED_IDS):
        token = named.get(str(id_), {"content": f"<|reserved_token_{id_}|>"})
        special = token.get("special", True)
        backend.add_tokens([AddedToken(token["content"], normalized=False, special=special)])
    if backend.get_vocab_size() != len(ranks) + _RESERVED_IDS:  # the later ids would be shifted
        raise ValueError("added_tokens_decoder repeats a token")
    path = folder / "chat_template.jinja"
    return import_transformers().PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=path.read_text("utf-8") if path.is_file() else config.get("chat_template"),
        **{name: config[name] for name in _NAMED_TOKENS if config.get(name)},
    )


def _read_ranks(path: Path) -> dict[str, int]:
    """Each line has a token's bytes in base64, and its rank. The result is in order of rank."""
    letters = {byte: letter for letter, byte in BYTE_OF_LETTER.items()}
    lines = (line.split() for line in path.read_bytes().splitlines() if line)
    ranks = {
        base64.b64decode(token, validate=True).decode("latin-1").translate(letters): int(rank)
        for token, rank in lines
    }
    if list(ranks.values()) != list(range(len(ranks))) or not ranks.keys() >= BYTE_OF_LETTER.keys():
        raise ValueError(f"{path.name} must have every byte, and ranks that count up from 0")
    return ranks
