"""Reads the settings of a model's vision encoder and of its image processor."""

import functools
import logging
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from llmkit.checkpoint.fields import Positive, RopeFields, Share, Size, SizeOrZero
from llmkit.checkpoint.files import bad_value, convert, read_json
from llmkit.checkpoint.spec import ModelSpec
from llmkit.checkpoint.vision_spec import PixelScale, VisionSpec
from llmkit.errors import ModelError

log = logging.getLogger(__name__)

PREPROCESSOR_FILE, PROCESSOR_FILE = "preprocessor_config.json", "processor_config.json"
PROCESSOR_FILES = (PREPROCESSOR_FILE, PROCESSOR_FILE)
_MOST_QWEN_TOKENS, _MOST_GEMMA_4_TOKENS = 16384, 1120  # the most that their processors give

Reader = Callable[[Path, Mapping[str, Any]], VisionSpec]
_Depth = Annotated[int, Meta(ge=1, le=2**10)]
_Small = Annotated[int, Meta(ge=1, le=64)]
_Gelu = Literal["gelu_pytorch_tanh"]


def read_vision(
    path: Path, document: Mapping[str, Any], reader: Reader, spec: ModelSpec
) -> VisionSpec | None:
    """Describe the encoder. If llmkit cannot run it, warn, so that the model still serves text."""
    if not document.get("vision_config"):
        return None
    try:
        vision = reader(path, document)
        if max(vision.image_token, vision.pad_token) >= spec.vocab_size:
            raise bad_value(path, "the id of its image or padding token is not in the vocabulary")
        return msgspec.structs.replace(vision, pixels=_read_pixel_scale(path.parent, vision))
    except ModelError as error:
        warn_of_text_only(str(error))
        return None


@functools.cache  # a start reads the config several times
def warn_of_text_only(reason: str) -> None:
    log.warning("Images will be refused. %s --language-model-only hides this warning.", reason)


class _Processor(msgspec.Struct):
    do_rescale: bool = True
    rescale_factor: Positive = 1 / 255
    do_normalize: bool | None = None
    image_mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    image_std: tuple[Positive, Positive, Positive] = (0.5, 0.5, 0.5)


def read_processor_settings(folder: Path) -> tuple[Path, dict[str, Any]]:
    """The settings of the image processor, and their file. transformers 5 nests them."""
    path = folder / PROCESSOR_FILE
    nested = path.exists() and read_json(path, dict[str, Any]).get("image_processor")
    if isinstance(nested, dict):
        return path, nested
    if not (path := folder / PREPROCESSOR_FILE).exists():
        raise ModelError(f"{folder} has no {PREPROCESSOR_FILE}.")
    return path, read_json(path, dict[str, Any])


def _read_pixel_scale(folder: Path, vision: VisionSpec) -> PixelScale:
    own = convert(*read_processor_settings(folder), _Processor)
    factor = own.rescale_factor if own.do_rescale else 1.0
    normalizes = vision.kind != "gemma4" if own.do_normalize is None else own.do_normalize
    if not normalizes:
        return PixelScale(factor=factor)
    return PixelScale(factor=factor, mean=own.image_mean, std=own.image_std)


def _head_dim(path: Path, hidden_size: int, heads: int, multiple: int) -> int:
    if hidden_size % (heads * multiple):
        raise bad_value(path, f"its vision_config cannot split {hidden_size} into {heads} heads")
    return hidden_size // heads


class _Siglip(msgspec.Struct, kw_only=True):
    hidden_size: Size = 1152
    intermediate_size: Size = 3072
    num_hidden_layers: _Depth = 12
    num_attention_heads: Size = 16
    image_size: Size = 224
    patch_size: _Small = 32
    layer_norm_eps: Share = 1e-6
    hidden_act: _Gelu = "gelu_pytorch_tanh"
    num_channels: Literal[3] = 3

    def describe(self, path: Path, merge: int, **fields: Any) -> VisionSpec:
        side = self.image_size // self.patch_size  # the convolution drops the remaining pixels
        if not (side and merge) or side % merge:
            raise bad_value(path, f"its image_size {self.image_size} is no whole number of tokens")
        return VisionSpec(
            hidden_size=self.hidden_size,
            intermediate_size=self.intermediate_size,
            num_layers=self.num_hidden_layers,
            num_heads=self.num_attention_heads,
            num_kv_heads=self.num_attention_heads,
            head_dim=_head_dim(path, self.hidden_size, self.num_attention_heads, 2),
            norm_eps=self.layer_norm_eps,
            patch_size=self.patch_size,
            merge=merge,
            positions=side,
            most_tokens=(side // merge) ** 2,
            **fields,
        )


class _Idefics3(msgspec.Struct):
    vision_config: _Siglip
    image_token_id: SizeOrZero = 128257
    scale_factor: _Small = 2


def read_idefics3(path: Path, document: Mapping[str, Any]) -> VisionSpec:
    own = convert(path, document, _Idefics3)
    token = own.image_token_id
    return own.vision_config.describe(path, own.scale_factor, kind="idefics3", image_token=token)


class _Gemma3Siglip(_Siglip, kw_only=True):
    hidden_size: Size = 768
    num_attention_heads: Size = 12
    patch_size: _Small = 16


class _Gemma3(msgspec.Struct):
    vision_config: _Gemma3Siglip
    image_token_index: SizeOrZero = 262144
    mm_tokens_per_image: Size = 256


def read_gemma3(path: Path, document: Mapping[str, Any]) -> VisionSpec:
    own = convert(path, document, _Gemma3)
    siglip, token = own.vision_config, own.image_token_index
    merge = siglip.image_size // siglip.patch_size // math.isqrt(own.mm_tokens_per_image)
    return siglip.describe(path, merge, kind="gemma3", image_token=token, bidirectional="all")


class _QwenVision(msgspec.Struct):
    depth: _Depth = 27
    hidden_size: Size = 1152
    intermediate_size: Size = 4304
    num_heads: Size = 16
    patch_size: _Small = 16
    spatial_merge_size: _Small = 2
    temporal_patch_size: _Small = 2
    num_position_embeddings: Size = 2304
    deepstack_visual_indexes: tuple[SizeOrZero, ...] = ()
    rope_parameters: RopeFields | None = None
    hidden_act: _Gelu = "gelu_pytorch_tanh"
    in_channels: Literal[3] = 3


class _MRope(msgspec.Struct):
    mrope_section: tuple[SizeOrZero, SizeOrZero, SizeOrZero] | None = None
    mrope_interleaved: bool = True


class _QwenText(msgspec.Struct):
    rope_scaling: _MRope | None = None
    rope_parameters: _MRope | None = None


class _Qwen(msgspec.Struct):
    vision_config: _QwenVision
    text_config: _QwenText
    image_token_id: SizeOrZero
    model_type: str = ""


def read_qwen3_vl(path: Path, document: Mapping[str, Any]) -> VisionSpec:
    whole = convert(path, document, _Qwen)
    own, text = whole.vision_config, whole.text_config
    ropes = filter(None, (text.rope_scaling, text.rope_parameters))
    rope = next((each for each in ropes if each.mrope_section), None)
    if not (rope and rope.mrope_section and rope.mrope_interleaved):
        raise bad_value(path, "its RoPE settings have no interleaved mrope_section")
    is_qwen3_5 = whole.model_type.startswith("qwen3_5")  # transformers ignores the key there
    deepstack = () if is_qwen3_5 else own.deepstack_visual_indexes
    if list(deepstack) != sorted(set(deepstack) & set(range(own.depth))):
        raise bad_value(path, "deepstack_visual_indexes must list layers of the encoder, in order")
    return VisionSpec(
        kind="qwen3_vl",
        image_token=whole.image_token_id,
        hidden_size=own.hidden_size,
        intermediate_size=own.intermediate_size,
        num_layers=own.depth,
        num_heads=own.num_heads,
        num_kv_heads=own.num_heads,
        head_dim=_head_dim(path, own.hidden_size, own.num_heads, 4),
        norm_eps=1e-6,
        patch_size=own.patch_size,
        merge=own.spatial_merge_size,
        positions=math.isqrt(own.num_position_embeddings),
        most_tokens=_MOST_QWEN_TOKENS,
        rope_theta=(own.rope_parameters and own.rope_parameters.rope_theta) or 1e4,
        mrope_section=rope.mrope_section,
        frames=own.temporal_patch_size,
        deepstack=deepstack,
    )


class _Gemma4Vision(msgspec.Struct):
    model_type: Literal["gemma4_vision"] = "gemma4_vision"
    hidden_size: Size = 768
    intermediate_size: Size = 3072
    num_hidden_layers: _Depth = 16
    num_attention_heads: Size = 12
    num_key_value_heads: Size = 12
    head_dim: Annotated[int, Meta(ge=4, le=1024, multiple_of=4)] = 64
    rms_norm_eps: Share = 1e-6
    rope_parameters: RopeFields | None = None
    pooling_kernel_size: _Small = 3
    patch_size: _Small = 16
    position_embedding_size: Size = 10240
    use_clipped_linears: bool = False
    standardize: bool = False
    hidden_activation: _Gelu = "gelu_pytorch_tanh"


class _Gemma4Text(msgspec.Struct):
    use_bidirectional_attention: str | None = None
    pad_token_id: SizeOrZero | None = 0


class _Gemma4(msgspec.Struct):
    vision_config: _Gemma4Vision
    text_config: _Gemma4Text
    image_token_id: SizeOrZero = 258880


def read_gemma4(path: Path, document: Mapping[str, Any]) -> VisionSpec:
    whole = convert(path, document, _Gemma4)
    own, text = whole.vision_config, whole.text_config
    if own.num_attention_heads % own.num_key_value_heads:
        raise bad_value(path, "its vision_config has heads that are no multiple of its KV heads")
    return VisionSpec(
        kind="gemma4",
        image_token=whole.image_token_id,
        hidden_size=own.hidden_size,
        intermediate_size=own.intermediate_size,
        num_layers=own.num_hidden_layers,
        num_heads=own.num_attention_heads,
        num_kv_heads=own.num_key_value_heads,
        head_dim=own.head_dim,
        norm_eps=own.rms_norm_eps,
        patch_size=own.patch_size,
        merge=own.pooling_kernel_size,
        positions=own.position_embedding_size,
        most_tokens=_MOST_GEMMA_4_TOKENS,
        rope_theta=(own.rope_parameters and own.rope_parameters.rope_theta) or 100.0,
        bidirectional="windowed" if text.use_bidirectional_attention == "vision" else "none",
        pad_token=text.pad_token_id or 0,
        clipped=own.use_clipped_linears,
        standardized=own.standardize,
    )
