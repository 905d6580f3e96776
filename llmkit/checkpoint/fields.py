"""The keys of config.json that llmkit reads, as transformers 4 and 5 write them."""

import sys
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta

from llmkit.errors import ModelError

MOST_POSITIONS = 2**31 - 1  # positions are int32

Size = Annotated[int, Meta(ge=1, le=2**24)]
Count = Annotated[int, Meta(ge=0, le=2**24)]
Positions = Annotated[int, Meta(ge=2, le=MOST_POSITIONS)]
Positive = Annotated[float, Meta(gt=0, le=sys.float_info.max)]  # so neither NaN nor infinite
Share = Annotated[float, Meta(gt=0, le=1)]


class RopeFields(msgspec.Struct):
    rope_type: str | None = None
    type: str | None = None  # the older name of `rope_type`
    rope_theta: Positive | None = None
    factor: Positive | None = None
    original_max_position_embeddings: Positions | None = None
    partial_rotary_factor: Share | None = None
    low_freq_factor: Positive | None = None
    high_freq_factor: Positive | None = None
    beta_slow: Positive | None = None
    beta_fast: Positive | None = None
    truncate: bool = True
    attention_factor: Positive | None = None
    mscale: Positive | None = None
    mscale_all_dim: Positive | None = None


class Fields(msgspec.Struct, kw_only=True):
    """Defaults are those of transformers' LlamaConfig. A family may bring its own."""

    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Annotated[int, Meta(ge=1, le=2**12)]
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    hidden_act: str = "silu"
    max_position_embeddings: Positions = 2048
    rms_norm_eps: Share = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    use_qk_norm: bool = False
    dtype: str | None = None
    torch_dtype: str | None = None

    rope_parameters: RopeFields | None = None
    rope_scaling: RopeFields | None = None
    rope_theta: Positive | None = None
    original_max_position_embeddings: Positions | None = None
    partial_rotary_factor: Share | None = None

    layer_types: list[str] | None = None
    sliding_window: Annotated[int, Meta(ge=1, le=MOST_POSITIONS)] | None = None
    use_sliding_window: bool = False
    max_window_layers: Count = 28

    num_experts: Count = 0
    num_experts_per_tok: Size = 8
    moe_intermediate_size: Size | None = None
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] | None = None
    shared_expert_intermediate_size: Count = 0
    n_shared_experts: Count = 1
    first_k_dense_replace: Count = 1
    routed_scaling_factor: Positive = 1.0
    n_group: Size = 1
    topk_group: Size = 1

    attn_output_gate: bool = True
    full_attention_interval: Size = 4
    linear_num_key_heads: Size = 16
    linear_num_value_heads: Size = 32
    linear_key_head_dim: Size = 128
    linear_value_head_dim: Size = 128
    linear_conv_kernel_dim: Annotated[int, Meta(ge=2, le=16)] = 4


def unsupported(path: Path, found: str, supported: str) -> ModelError:
    return ModelError(
        f"llmkit does not support {found}, which {path} asks for: choose a model with {supported}."
    )
