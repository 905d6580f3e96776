"""Small tokenizer folders, written as the published ones of each kind are."""

import io
import json

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

CORPUS = ["The naïve cat sat on the mat, 3.14 times in 2024.", "def f(x):\n    return x  # don't"]
SPECIAL = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
ADDED = {"content": "<tool>", "special": False, "lstrip": True, "rstrip": True, "normalized": False}


def llama_2(folder):
    """The file adds the leading space in a normalizer, and transformers' class does not."""
    merges = [("▁", "▁"), ("▁", "T"), ("h", "e"), ("▁T", "he"), ("▁", "a"), ("▁▁", "▁▁")]
    singles = [*SPECIAL.values(), *(f"<0x{byte:02X}>" for byte in range(256)), *"▁Theabdfx.0123"]
    vocab = {token: id_ for id_, token in enumerate([*singles, *map("".join, merges)])}
    backend = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    backend.normalizer = normalizers.Sequence(steps)
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    backend.add_special_tokens(list(SPECIAL.values()))
    backend.save(str(folder / "tokenizer.json"))
    return len(vocab)


def byte_level(folder):
    backend = _trained_on_bytes()
    backend.save(str(folder / "tokenizer.json"))
    return backend.get_vocab_size()


def vocab_and_merges(folder):
    backend = _trained_on_bytes()
    backend.model.save(str(folder))
    return backend.get_vocab_size()


def train_sentencepiece(lines, vocab_size):
    sentencepiece, model = pytest.importorskip("sentencepiece"), io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=model,
        model_type="bpe",
        vocab_size=vocab_size,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    return model.getvalue()


def sentencepiece_only(folder):
    (folder / "tokenizer.model").write_bytes(train_sentencepiece(CORPUS, 320))
    return 320


def _trained_on_bytes():
    from tokenizers.trainers import BpeTrainer

    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet, special = pre_tokenizers.ByteLevel.alphabet(), list(SPECIAL.values())
    trainer = BpeTrainer(initial_alphabet=alphabet, special_tokens=special, show_progress=False)
    backend.train_from_iterator(CORPUS, trainer)
    return backend


def write_tokenizer(folder, write_vocabulary, tokenizer_class, model_type=None, **options):
    """`model_type` adds a config.json. One added token is in tokenizer_config.json alone."""
    size = write_vocabulary(folder)
    config = SPECIAL | {"added_tokens_decoder": {size: ADDED}} | options
    if tokenizer_class:
        config["tokenizer_class"] = tokenizer_class
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    if model_type:
        (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    return folder
