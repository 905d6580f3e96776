"""Tiny embedding models, rerankers and classifiers, laid out as published ones are."""

import json
import string
from pathlib import Path

from tests.support.checkpoints import (
    BOS_ID,
    EOS_ID,
    PAD_ID,
    TINY_LLAMA,
    _build_tokenizer,
    randomise,
)

ENCODER_FAMILIES = ("bert", "roberta", "xlm-roberta")
MAX_LENGTH = 64  # the longest input of a tiny encoder
TINY_ENCODER = {
    "hidden_size": 96,
    "intermediate_size": 176,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
}
_MODE_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "mean": "pooling_mode_mean_tokens",
    "max": "pooling_mode_max_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_MODULE = "sentence_transformers.models."


def build_embedder(
    folder,
    *,
    model_type="bert",
    mode="mean",
    normalize=True,
    dense=(),
    max_seq_length=MAX_LENGTH,
    lower_case=False,
    dtype="float32",
    seed=0,
    **overrides,
):
    """Save a model with no head, and sentence-transformers' files unless `mode` is None.

    `model_type` is an encoder's or a decoder's. `dense` lists the width of each Dense module.
    """
    from transformers import AutoModel

    folder = _save(AutoModel, folder, model_type, dtype, seed, overrides)
    if mode is None:
        return folder
    width = json.loads((folder / "config.json").read_text())["hidden_size"]
    flags = {flag: name == mode for name, flag in _MODE_FLAGS.items()}
    _write(folder / "1_Pooling/config.json", {"word_embedding_dimension": width, **flags})
    modules = [("", "Transformer"), ("1_Pooling", "Pooling")]
    for size in dense:
        modules.append((f"{len(modules)}_Dense", "Dense"))
        _save_dense(folder / modules[-1][0], width, size, seed + len(modules))
        width = size
    if normalize:
        modules.append((f"{len(modules)}_Normalize", "Normalize"))
    listed = [
        {"idx": index, "name": str(index), "path": path, "type": _MODULE + kind}
        for index, (path, kind) in enumerate(modules)
    ]
    _write(folder / "modules.json", listed)
    limits = {"max_seq_length": max_seq_length, "do_lower_case": lower_case}
    _write(folder / "sentence_bert_config.json", limits)
    return folder


def build_classifier(
    folder,
    *,
    model_type="bert",
    labels=("bad", "fair", "good"),
    dtype="float32",
    seed=0,
    **overrides,
):
    """Save an encoder or a decoder with a sequence classification head."""
    from transformers import AutoModelForSequenceClassification

    overrides = {"id2label": dict(enumerate(labels)), **overrides}
    return _save(AutoModelForSequenceClassification, folder, model_type, dtype, seed, overrides)


def build_reranker(folder, **options):
    """Save a cross-encoder: a classifier with one label."""
    return build_classifier(folder, labels=("LABEL_0",), **options)


def _save(auto_class, folder, model_type, dtype, seed, overrides):
    import torch
    from transformers import AutoConfig
    from transformers.utils import logging

    logging.disable_progress_bar()
    if model_type in ENCODER_FAMILIES:
        is_bert = model_type == "bert"
        tokenizer = _build_encoder_tokenizer(is_bert)
        fields = {
            **TINY_ENCODER,
            "vocab_size": len(tokenizer),
            "pad_token_id": tokenizer.pad_token_id,
            # RoBERTa's positions start after the padding token's id.
            "max_position_embeddings": MAX_LENGTH + (0 if is_bert else 2),
            "type_vocab_size": 2 if is_bert else 1,
        }
    else:
        tokenizer = _build_tokenizer(TINY_LLAMA["vocab_size"])
        special_ids = {"pad_token_id": PAD_ID, "bos_token_id": BOS_ID, "eos_token_id": EOS_ID}
        fields = {**TINY_LLAMA, **special_ids, "head_dim": 16}
    with torch.random.fork_rng(devices=[]):
        model = auto_class.from_config(AutoConfig.for_model(model_type, **fields | overrides))
    randomise(model, seed)
    for name, weight in model.named_parameters():
        if name.endswith("LayerNorm.weight"):
            weight.data += 1
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return Path(folder)


def _build_encoder_tokenizer(is_bert):
    """A cased WordPiece of single characters, with BERT's or RoBERTa's templates."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    if is_bert:
        specials = pad, unknown, first, separator = "[PAD]", "[UNK]", "[CLS]", "[SEP]"
        pair = "[CLS] $A [SEP] $B:1 [SEP]:1"
    else:
        specials = first, pad, separator, unknown = "<s>", "<pad>", "</s>", "<unk>"
        pair = "<s> $A </s> </s> $B </s>"
    letters = string.ascii_letters + string.digits
    tokens = [*specials, *letters, *string.punctuation, *(f"##{letter}" for letter in letters)]
    ids = {token: index for index, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.WordPiece(ids, unk_token=unknown))
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{first} $A {separator}",
        pair=pair,
        special_tokens=[(first, ids[first]), (separator, ids[separator])],
    )
    tokenizer.add_special_tokens(list(specials))
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token=pad,
        unk_token=unknown,
        cls_token=first,
        sep_token=separator,
        model_max_length=MAX_LENGTH,
        model_input_names=["input_ids", *["token_type_ids"] * is_bert, "attention_mask"],
    )


def _save_dense(folder, inputs, outputs, seed):
    import torch
    from safetensors.torch import save_file

    config = {
        "in_features": inputs,
        "out_features": outputs,
        "bias": True,
        "activation_function": "torch.nn.modules.activation.Tanh",
    }
    _write(folder / "config.json", config)
    generator = torch.Generator().manual_seed(seed)
    weights = {
        "linear.weight": torch.randn(outputs, inputs, generator=generator) / inputs**0.5,
        "linear.bias": 0.3 * torch.randn(outputs, generator=generator),
    }
    save_file(weights, folder / "model.safetensors")


def _write(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value))
