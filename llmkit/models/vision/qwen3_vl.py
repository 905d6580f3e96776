"""The vision encoder of Qwen3-VL and Qwen3.5, which takes an image of any shape as one crop."""

import torch
from torch import Tensor

from llmkit.checkpoint.sharding import Axis
from llmkit.checkpoint.vision_spec import VisionSpec
from llmkit.kernels.interface import Kernels
from llmkit.models.context import ForwardContext
from llmkit.models.layers.common import LayerNorm, WeightScope
from llmkit.models.vision.block import Block, BlockNames
from llmkit.models.vision.encoder import VisionEncoder, multiply

_NAMES = BlockNames(
    "norm1", ("attn.qkv",), "attn.proj", "norm2", "mlp.linear_fc1", "mlp.linear_fc2"
)


class _Merger:
    """An MLP over the patches of a token, side by side."""

    def __init__(self, scope: WeightScope, vision: VisionSpec, *, norms_each_patch: bool) -> None:
        weights, merged = scope.weights, Axis.whole(vision.hidden_size * vision.merge**2)
        size = vision.hidden_size if norms_each_patch else merged.size
        self.norm = LayerNorm(scope / "norm", size, vision.norm_eps)
        self.up = weights.matrix([scope.rows("linear_fc1", merged)], merged, bias=True)
        self.down = weights.matrix([scope.rows("linear_fc2", scope.hidden)], merged, bias=True)

    def __call__(self, kernels: Kernels, hidden: Tensor) -> Tensor:
        self.norm(kernels, hidden.view(-1, len(self.norm.weight)))
        kernels.activate(
            inner := multiply(kernels, hidden.view(-1, self.up.inputs), self.up), "gelu"
        )
        return multiply(kernels, inner, self.down)


class QwenEncoder(VisionEncoder):
    """Patches have RoPE in two dimensions, and a position embedding resized to the image."""

    def __init__(self, scope: WeightScope, vision: VisionSpec) -> None:
        super().__init__(scope, vision)
        weights, size, name = scope.weights, vision.hidden_size, f"{scope.name}.patch_embed.proj"
        shape = (size, 3, vision.frames, vision.patch_size, vision.patch_size)
        self.patch_embedding = weights.whole_matrix(f"{name}.weight", *shape, bias=f"{name}.bias")
        axes = Axis.whole(vision.positions**2), Axis.whole(size)
        table = weights.floats(f"{scope.name}.pos_embed.weight", *axes)
        self.positions = table.view(vision.positions, vision.positions, size)
        self.layers = [
            Block(scope / f"blocks.{index}", vision, _NAMES) for index in range(vision.num_layers)
        ]
        self.mergers: dict[int | None, _Merger] = {
            layer: _Merger(scope / f"deepstack_merger_list.{index}", vision, norms_each_patch=False)
            for index, layer in enumerate(vision.deepstack)
        }
        self.mergers[None] = _Merger(scope / "merger", vision, norms_each_patch=True)

    def _position_embeddings(self, ys: Tensor, xs: Tensor, height: int, width: int) -> Tensor:
        rows = _stretched(self.positions, height)
        return _stretched(rows.transpose(0, 1), width)[xs, ys]

    def _angles(self, ys: Tensor, xs: Tensor) -> Tensor:
        return self._axial_angles(ys, xs)

    def _project(self, ctx: ForwardContext, hidden: Tensor, after_layer: int | None) -> Tensor:
        return self.mergers[after_layer](ctx.kernels, hidden)


def _stretched(table: Tensor, count: int) -> Tensor:
    """Interpolate the first dimension linearly to `count` entries, keeping both ends."""
    last = len(table) - 1
    places = torch.arange(count, device=table.device) * last / max(count - 1, 1)
    below, share = places.long(), places.frac()[:, None, None]
    return table[below] * (1 - share) + table[(below + 1).clamp(max=last)] * share
