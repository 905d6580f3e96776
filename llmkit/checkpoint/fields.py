"""The keys of config.json that all families share, as transformers 4 and 5 write them."""

import sys
from pathlib import Path
from typing import Annotated, ClassVar

import msgspec
from msgspec import Meta

from llmkit.errors import ModelError

MAX_POSITIONS = 2**31 - 1  # positions are int32

Size = Annotated[int, Meta(ge=1, le=2**24)]
SizeOrZero = Annotated[int, Meta(ge=0, le=2**24)]
Positions = Annotated[int, Meta(ge=2, le=MAX_POSITIONS)]
Window = Annotated[int, Meta(ge=1, le=MAX_POSITIONS)]
Positive = Annotated[float, Meta(gt=0, le=sys.float_info.max)]  # so neither NaN nor infinite
Share = Annotated[float, Meta(gt=0, le=1)]


class RopeFields(msgspec.Struct):
    """The keys of `rope_parameters`, or of the older `rope_scaling`."""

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
    short_factor: list[Positive] | None = None
    long_factor: list[Positive] | None = None


class Fields(msgspec.Struct, kw_only=True):
    """The keys that every family has, with the defaults of transformers' LlamaConfig.

    A family subclasses this to add keys of its own, or to change a default.
    """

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

    rope_parameters: RopeFields | None = None
    rope_scaling: RopeFields | None = None
    rope_theta: Positive | None = None
    original_max_position_embeddings: Positions | None = None
    partial_rotary_factor: Share | None = None

    layer_types: list[str] | None = None

    allows_proportional_rope: ClassVar[bool] = False

    @property
    def rope(self) -> RopeFields:
        """If both keys are present, transformers uses `rope_scaling`, which users add by hand."""
        given = filter(None, (self.rope_scaling, self.rope_parameters))
        return next((rope for rope in given if rope != RopeFields()), RopeFields())


def unsupported(path: Path, found: str, supported: str) -> ModelError:
    """Build the error for a valid setting in `path` that llmkit does not implement."""
    return ModelError(
        f"llmkit does not support {found}, which {path} asks for: choose a model with {supported}."
    )
