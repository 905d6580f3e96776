"""Tiny checkpoints, saved by transformers just as published ones are."""

import json
from pathlib import Path

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Sizes are odd on purpose: they leave remainders in a kernel's tiles.
TINY_LLAMA = {
    "vocab_size": 503,
    "hidden_size": 96,
    "intermediate_size": 176,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
}

SPECIAL_TOKENS = ("<|pad|>", "<|im_start|>", "<|im_end|>")
PAD_ID, BOS_ID, EOS_ID = range(len(SPECIAL_TOKENS))

CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def build_checkpoint(
    folder, *, dtype="bfloat16", shard=False, seed=0, model_type="llama", **overrides
):
    """Save a random model and its tokenizer in `folder`. `dtype` is a torch dtype or its name."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM
    from transformers.utils import logging

    logging.disable_progress_bar()
    folder = Path(folder)
    special_ids = {"pad_token_id": None, "bos_token_id": BOS_ID, "eos_token_id": EOS_ID}
    config = AutoConfig.for_model(model_type, **{**TINY_LLAMA, **special_ids, **overrides})
    with torch.random.fork_rng(devices=[]):
        model = AutoModelForCausalLM.from_config(config)
    randomise(model, seed)
    model.to(getattr(torch, dtype) if isinstance(dtype, str) else dtype)
    model.save_pretrained(folder, max_shard_size="150KB" if shard else "1GB")
    _build_tokenizer(config.vocab_size).save_pretrained(folder)
    return folder


def edit_json(path, **changes):
    """Set top-level keys of a JSON file."""
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def randomise(model, seed):
    """Randomise the weights so that every one of them affects the output.

    Under transformers' own initialisation norms are 1, biases are 0 and attention is nearly
    uniform, so a model that ignored positions or dropped a bias would still look right.
    """
    import torch

    generator = torch.Generator().manual_seed(seed)
    routing_biases = [item for item in model.named_buffers() if item[0].endswith("bias")]
    for name, weight in [*model.named_parameters(), *routing_biases]:
        noise = torch.randn(weight.shape, generator=generator)
        if "norm" in name:
            weight.data.copy_(1 + 0.25 * noise)
        elif weight.dim() == 1:
            weight.data.copy_(0.3 * noise)
        else:
            sharpened = any(part in name for part in ("q_proj", "k_proj", "lm_head", "embed"))
            weight.data.copy_(noise * (1.5 if sharpened else 1.0) / weight.shape[-1] ** 0.5)
    for name, scalar in model.named_buffers():
        if name.endswith("layer_scalar"):
            scalar.uniform_(0.5, 1.5, generator=generator)


def _build_tokenizer(vocab_size):
    """A byte-level BPE with `vocab_size` tokens: the specials, all bytes, then letter pairs."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    singles = [*SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    merges = _merges(vocab_size - len(singles))
    tokens = singles + [left + right for left, right in merges]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(SPECIAL_TOKENS))
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token=SPECIAL_TOKENS[PAD_ID],
        bos_token=SPECIAL_TOKENS[BOS_ID],
        eos_token=SPECIAL_TOKENS[EOS_ID],
        chat_template=CHAT_TEMPLATE,
    )


def _merges(count):
    if count < 0:
        raise ValueError("The vocabulary must hold the special tokens and all 256 bytes.")
    letters = "etaoinshrdlucmfwypvbgkqjxz"
    stems = ["\N{LATIN CAPITAL LETTER G WITH DOT ABOVE}", *letters]  # byte-level BPE's space
    merges = []
    for stem in stems:  # grows as it is read, so that longer tokens follow the pairs
        if len(merges) >= count:
            break
        merges += [(stem, letter) for letter in letters]
        stems += [stem + letter for letter in letters]
    return merges[:count]
