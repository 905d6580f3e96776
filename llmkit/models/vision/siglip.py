"""SigLIP, which takes square crops of one size, with the projectors of Idefics3 and Gemma 3."""

import torch
from torch import Tensor

from llmkit.checkpoint.sharding import Axis
from llmkit.checkpoint.vision_spec import VisionSpec
from llmkit.models.context import ForwardContext
from llmkit.models.layers.common import LayerNorm, WeightScope
from llmkit.models.vision.block import Block, BlockNames
from llmkit.models.vision.encoder import VisionEncoder, average_patches, multiply

_NAMES = BlockNames(
    attention_norm="layer_norm1",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    output="self_attn.out_proj",
    mlp_norm="layer_norm2",
    up="mlp.fc1",
    down="mlp.fc2",
)


class _Siglip(VisionEncoder):
    def __init__(self, scope: WeightScope, vision: VisionSpec) -> None:
        super().__init__(scope, vision)
        weights, size, name = scope.weights, vision.hidden_size, f"{scope.name}.embeddings"
        shape = (size, 3, vision.patch_size, vision.patch_size)
        self.patch_embedding = weights.whole_matrix(
            f"{name}.patch_embedding.weight", *shape, bias=f"{name}.patch_embedding.bias"
        )
        self.positions = weights.floats(
            f"{name}.position_embedding.weight", Axis.whole(vision.positions**2), Axis.whole(size)
        )
        self.layers = [
            Block(scope / f"encoder.layers.{index}", vision, _NAMES)
            for index in range(vision.num_layers)
        ]
        self.norm = LayerNorm(scope / "post_layernorm", size, vision.norm_eps)

    def _position_embeddings(self, ys: Tensor, xs: Tensor, height: int, width: int) -> Tensor:
        side = self.vision.positions  # a crop has this size, except in the warm-up
        return self.positions[ys * side // height * side + xs * side // width]


class Idefics3Encoder(_Siglip):
    """Projects the patches of a token side by side."""

    def __init__(self, scope: WeightScope, vision: VisionSpec) -> None:
        super().__init__(scope, vision)
        rows = [scope.rows("modality_projection.proj", scope.hidden)]
        self.projection = scope.weights.matrix(
            rows, Axis.whole(vision.hidden_size * vision.merge**2)
        )

    def _project(self, ctx: ForwardContext, hidden: Tensor, after_layer: int | None) -> Tensor:
        by_token = self.norm(ctx.kernels, hidden).view(-1, self.projection.inputs)
        return multiply(ctx.kernels, by_token, self.projection)


class Gemma3Encoder(_Siglip):
    """Projects the normalised mean of a token's patches."""

    def __init__(self, scope: WeightScope, vision: VisionSpec) -> None:
        super().__init__(scope, vision)
        shape, name = (
            (vision.hidden_size, scope.hidden.size),
            f"{scope.name}.mm_input_projection_weight",
        )
        self.projection = scope.weights.whole_matrix(name, *shape, transposed=True)
        self.token_norm = (scope / "mm_soft_emb_norm").norm_weight(vision.hidden_size) + 1

    def _project(self, ctx: ForwardContext, hidden: Tensor, after_layer: int | None) -> Tensor:
        kernels = ctx.kernels
        means = average_patches(kernels, self.norm(kernels, hidden), self.vision.merge**2)
        kernels.rms_norm(
            means, self.token_norm, self.vision.norm_eps, normed := torch.empty_like(means)
        )
        return multiply(kernels, normed, self.projection)
