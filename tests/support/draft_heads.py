"""Tiny MTP and EAGLE3 heads: references made of transformers' modules, and their checkpoints."""

import copy
import json
import re

import torch
from safetensors.torch import load_file, save_file
from torch import nn

from llmkit.engine.speculation.proposer import WorkerProposer
from tests.models.accuracy.reference import load_transformers
from tests.support.checkpoints import TINY_LLAMA, randomise
from tests.support.families import build_family

VOCAB, HIDDEN = TINY_LLAMA["vocab_size"], TINY_LLAMA["hidden_size"]
_QWEN_NAMES = {
    "mtp_block": "mtp.layers.0",
    "eh_proj": "mtp.fc",
    "enorm": "mtp.pre_fc_norm_embedding",
    "hnorm": "mtp.pre_fc_norm_hidden",
    "post_norm": "mtp.norm",
}


class AlwaysDrafts(WorkerProposer):
    """Asks the worker for as many draft tokens as fit, whatever they cost."""

    def is_worthwhile(self, batch_size):
        return True

    def _count_drafts(self, placement, room, batch_size):
        return room if placement.tokens_sent else 0


def _causal_mask(length):
    return torch.full((length, length), -torch.inf).triu(1)[None, None]


class MtpReference(nn.Module):
    """transformers' own MTP layer, around a layer of the target's last kind."""

    def __init__(self, target):
        from transformers.modeling_layers import MtpLayer

        super().__init__()
        self.target, decoder = [target], target.get_decoder()  # in a list, to stay out of its state
        config, last = copy.deepcopy(target.config), len(decoder.layers) - 1
        config._attn_implementation = "eager"
        self.layer = MtpLayer(config, type(decoder.layers[-1]), type(decoder.norm), last)
        randomise(self.layer, seed=5)
        self.layer.bfloat16().float()

    def features(self, tokens):
        return self.target[0].get_decoder()(tokens, use_cache=False).last_hidden_state

    def forward(self, features, tokens):
        """The logits and the next features. `tokens[i]` follows the position of `features[i]`."""
        decoder, length = self.target[0].get_decoder(), tokens.shape[1]
        embedded, positions = decoder.embed_tokens(tokens), torch.arange(length)[None]
        is_mrope = "qwen" in decoder.config.model_type
        angles = decoder.rotary_emb(embedded, positions.expand(3, 1, -1) if is_mrope else positions)
        hidden = self.layer(embedded, features, angles, _causal_mask(length), positions, None)
        return self.target[0].lm_head(hidden), hidden

    def add_to(self, folder):
        """Store it beside the target's weights, under the names that the family publishes."""
        config, path = self.target[0].config, folder / "model.safetensors"
        prefix = f"model.layers.{config.num_hidden_layers}"
        names = {"mtp_block": prefix, "post_norm": f"{prefix}.shared_head.norm"}
        is_qwen = "qwen" in config.model_type
        tensors = {n: t for n, t in load_file(path).items() if not n.startswith((prefix, "mtp."))}
        if not is_qwen:  # an unused copy
            tensors[f"{prefix}.shared_head.head.weight"] = tensors["lm_head.weight"].clone()
        for name, tensor in self.layer.state_dict().items():
            first, rest = name.split(".", 1)
            module = (_QWEN_NAMES if is_qwen else names).get(first, f"{prefix}.{first}")
            tensors[f"{module}.{rest}"] = tensor.contiguous()
        save_file(tensors, path)


def build_with_mtp(folder, family, **overrides):
    """Return a published checkpoint that has an MTP head, and the head's reference."""
    saved, published = build_family(folder, family, **overrides)
    reference = MtpReference(load_transformers(saved, "float32"))
    reference.add_to(published)
    return published, reference


class Eagle3Reference(nn.Module):
    """An EAGLE3 head, written from the paper with transformers' Llama modules."""

    def __init__(self, target, layers, options):
        from transformers import LlamaConfig
        from transformers.models.llama import modeling_llama as llama

        super().__init__()
        self.target, self.layers, self.options = [target], layers, options
        self.sizes = TINY_LLAMA | {"num_hidden_layers": 1, "num_key_value_heads": 2, "head_dim": 20}
        config = LlamaConfig(**self.sizes, rope_theta=300.0, attn_implementation="eager")

        def norm(size=HIDDEN):
            return llama.LlamaRMSNorm(size, config.rms_norm_eps)

        self.rotary, self.midlayer = (
            llama.LlamaRotaryEmbedding(config),
            llama.LlamaDecoderLayer(config, 0),
        )
        self.midlayer.hidden_norm, self.norm, attention = norm(), norm(), self.midlayer.self_attn
        for name in ("q_proj", "k_proj", "v_proj"):
            setattr(
                attention, name, nn.Linear(2 * HIDDEN, getattr(attention, name).out_features, False)
            )
        self.fc = nn.Linear(len(layers) * HIDDEN, HIDDEN, False)
        if options.get("norm_before_fc"):
            self.input_norm = norm(len(layers) * HIDDEN)
        if options.get("fc_norm"):
            self.fc_norm = nn.ModuleList(norm() for _ in layers)
        if options.get("own_embedding"):
            self.embed_tokens = nn.Embedding(VOCAB, HIDDEN)
        ids = torch.arange(VOCAB)[:: options.get("every", 1)]
        self.lm_head = nn.Linear(HIDDEN, len(ids), False)
        self.register_buffer("d2t", ids - torch.arange(len(ids)))
        self.register_buffer("t2d", torch.isin(torch.arange(VOCAB), ids))
        randomise(self, seed=6)

    def features(self, tokens):
        states = self.target[0](tokens, output_hidden_states=True, use_cache=False).hidden_states
        inputs = torch.cat([states[index] for index in self.layers], dim=-1)
        if hasattr(self, "input_norm"):
            inputs = self.input_norm(inputs)
        if hasattr(self, "fc_norm"):
            pairs = zip(self.fc_norm, inputs.split(HIDDEN, dim=-1), strict=True)
            inputs = torch.cat([norm(each) for norm, each in pairs], dim=-1)
        return self.fc(inputs)

    def forward(self, features, tokens):
        layer, length = self.midlayer, tokens.shape[1]
        table = getattr(self, "embed_tokens", self.target[0].get_input_embeddings())
        normed = layer.hidden_norm(features)
        both = torch.cat([layer.input_layernorm(table.weight[tokens]), normed], dim=-1)
        angles = self.rotary(features, torch.arange(length)[None])
        residual = normed if self.options.get("norm_before_residual") else features
        residual = residual + layer.self_attn(both, angles, _causal_mask(length))[0]
        residual = residual + layer.mlp(layer.post_attention_layernorm(residual))
        logits = torch.full((1, length, VOCAB), -torch.inf)
        logits[..., self.t2d] = self.lm_head(self.norm(residual))
        return logits, self.norm(residual) if self.options.get("norm_output") else residual

    def save(self, folder, style):
        """`style` is the tool that would have saved it: "paper", "speculators" or "modelopt"."""
        tensors, layer = (
            self.state_dict(),
            self.sizes | {"model_type": "llama", "rope_theta": 300.0},
        )
        own = {"draft_vocab_size": self.lm_head.out_features}
        own |= {key: value for key, value in self.options.items() if "norm" in key}
        config = layer | own | {"architectures": ["LlamaForCausalLM"]}
        if style == "modelopt":
            ids = {"eagle_aux_hidden_state_layer_ids": [index - 1 for index in self.layers]}
            config |= {"architectures": ["LlamaForCausalLMEagle3"], "eagle_config": ids}
        if style == "speculators":
            tensors = {re.sub("^midlayer", "layers.0", name): t for name, t in tensors.items()}
            own.pop("norm_before_residual")  # true is this format's default
            config = own | {
                "architectures": ["Eagle3Speculator"],
                "speculators_model_type": "eagle3",
                "eagle_aux_hidden_state_layer_ids": self.layers,
                "transformer_layer_config": layer,
            }
        folder.mkdir()
        save_file(tensors, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(config))
        return folder


def build_with_eagle3(folder, family, style, layers, **options):
    """Return a target's folder, the folder of an EAGLE3 head for it, and the head's reference."""
    depth = {"num_hidden_layers": 6} if style == "paper" else {}
    saved, published = build_family(folder, family, **depth)
    reference = Eagle3Reference(load_transformers(saved, "float32"), layers, options)
    return published, reference.save(folder / "head", style), reference


def reference_drafts(reference, tokens, count):
    """The logits of `count` greedy draft tokens after `tokens`."""
    tokens, rows = torch.tensor([tokens]), []
    with torch.inference_mode():
        features, tokens = reference.features(tokens[:, :-1]), tokens[:, 1:]
        for _ in range(count):
            logits, outputs = reference(features, tokens)
            rows.append(logits[0, -1])
            features = torch.cat([features, outputs[:, -1:]], dim=1)
            tokens = torch.cat([tokens, logits[:, -1:].argmax(dim=-1)], dim=1)
    return rows
