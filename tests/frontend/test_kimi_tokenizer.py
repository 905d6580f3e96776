"""Kimi's tokenizer is built from tiktoken.model, and gives tiktoken's ids."""

import base64
import json
import random

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from llmkit.config.frontend import FrontendConfig
from llmkit.errors import ModelError
from llmkit.frontend.chat.template import ChatOptions, ChatRenderer
from llmkit.frontend.constraints.compiler import _read_vocabulary
from llmkit.frontend.tokenization import kimi
from llmkit.frontend.tokenization.byte_level import BYTE_OF_LETTER
from llmkit.frontend.tokenization.tokenizer import load_tokenizer

UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
LEAD, ENDING = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
PUBLISHED_PATTERN = (
    rf"[\p{{Han}}]+|{LEAD}{UPPER}*{LOWER}+{ENDING}|{LEAD}{UPPER}+{LOWER}*{ENDING}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
PIECES = ["90210", " ", "   ", "\n", "\r\n", "\t", "\u00a0", "It's", "DON'T", "é", "e\u0301"]
PIECES += ["世界", "。", "々", "かな", "한글", "🦙", "the", "Then", "aaa", "?!", "/"]
PIECES += ["<|im_end|>", "<think>"]
DRAW = random.Random(0)
TEXTS = ["".join(DRAW.choices(PIECES, k=8)) for _ in range(500)]
NAMED = {"[BOS]": 0, "[EOS]": 1, "<|im_end|>": 2, "<think>": 22, "[PAD]": 255}


@pytest.fixture(scope="module")
def ranks():
    """It is trained on unsplit texts, so that a wrong split changes the ids."""
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = trainers.BpeTrainer(vocab_size=700, initial_alphabet=list(BYTE_OF_LETTER))
    trained.train_from_iterator((text.replace("<", "") for text in TEXTS), trainer)
    tokens = map(trained.id_to_token, range(trained.get_vocab_size()))
    return {bytes(map(BYTE_OF_LETTER.get, token)): rank for rank, token in enumerate(tokens)}


@pytest.fixture
def folder(tmp_path, ranks):
    lines = (b"%s %d\n" % (base64.b64encode(token), rank) for token, rank in ranks.items())
    (tmp_path / "tiktoken.model").write_bytes(b"".join(lines))
    added = {len(ranks) + at: {"content": t, "special": t != "<think>"} for t, at in NAMED.items()}
    config = {"bos_token": "[BOS]", "eos_token": "[EOS]", "pad_token": "[PAD]"}
    config["auto_map"] = {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]}
    config["added_tokens_decoder"] = added
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }} {{ note }}<|im_end|>")
    return tmp_path


def rendered(tokenizer, **variables):
    messages, options = [{"role": "user", "content": "hi"}], ChatOptions(template_kwargs=variables)
    return ChatRenderer(tokenizer, FrontendConfig()).render(messages, options)


def test_the_ids_are_those_of_tiktoken(folder, ranks):
    tiktoken = pytest.importorskip("tiktoken")
    special = {token: len(ranks) + at for token, at in NAMED.items()}
    original = tiktoken.Encoding(
        "kimi", pat_str=PUBLISHED_PATTERN, mergeable_ranks=ranks, special_tokens=special
    )
    ours = load_tokenizer(folder, trust_remote_code=False)
    for text in TEXTS:
        ids = original.encode(text, allowed_special="all")
        assert ours.encode(text, add_special_tokens=True) == ids


def test_it_needs_no_shipped_code(folder, ranks, caplog):
    ours = load_tokenizer(folder, trust_remote_code=False)
    assert "pip install tiktoken" in caplog.text
    assert all(ours.decode(ours.encode(text, add_special_tokens=True)) == text for text in TEXTS)
    assert all(ours.token_bytes(rank) == token for token, rank in ranks.items())
    assert {token: ours.added_ids[token] - len(ranks) for token in NAMED} == NAMED
    assert ours.added_ids.keys() - {"<think>"} == {ours.decode([id_]) for id_ in ours.special_ids}
    assert rendered(ours) == "hi <|im_end|>"
    constrained = _read_vocabulary(ours, len(ranks) + 256, frozenset([ours.eos_token_id]))
    assert constrained.tokenize_str("the 世界") == ours.encode("the 世界", add_special_tokens=False)


@pytest.fixture
def shipped(monkeypatch):
    """Stands in for Kimi-K2.5's class, whose `apply_chat_template` takes `thinking`."""

    class Shipped:
        pat_str = PUBLISHED_PATTERN

        @classmethod
        def from_pretrained(cls, folder, trust_remote_code):
            return cls()

        def apply_chat_template(self, conversation, thinking=True, **kwargs):
            return f"{conversation[0]['content']} {thinking}"

    monkeypatch.setattr(kimi, "shipped_class", lambda folder: Shipped)
    monkeypatch.setattr(kimi, "_has_tiktoken", lambda: True)
    return Shipped


def test_trusted_code_renders_the_chats(folder, shipped):
    ours = load_tokenizer(folder, trust_remote_code=True)
    assert ours.pretrained.backend_tokenizer
    assert rendered(ours, thinking=False) == "hi False"


def test_a_class_with_another_pattern_is_not_converted(folder, shipped):
    shipped.pat_str = r"\S+"
    assert isinstance(kimi.load(folder, trust_remote_code=True), shipped)


@pytest.mark.parametrize("content", [b"", b"YQ== 0\n", b"version https://git-lfs\n"])
def test_a_damaged_file_is_refused(folder, content):
    (folder / "tiktoken.model").write_bytes(content)
    with pytest.raises(ModelError, match=r"cannot be loaded.*Download it again"):
        load_tokenizer(folder, trust_remote_code=False)
