"""Gemma 4's vision encoder: layers like its language model's, with RoPE in two dimensions."""

from collections.abc import Sequence

import torch
from torch import Tensor

from llmkit.checkpoint.sharding import Axis
from llmkit.checkpoint.vision_spec import VisionSpec
from llmkit.kernels.operands import HeadNorms
from llmkit.models.context import ForwardContext
from llmkit.models.layers.attention import reordered_heads
from llmkit.models.layers.common import RMSNorm, WeightScope
from llmkit.models.layers.linear import Linear
from llmkit.models.vision.encoder import VisionEncoder, attend, average_patches, multiply

_BOUNDS = ("input_min", "input_max", "output_min", "output_max")


class _ClippedLinear:
    """A linear layer that may clamp its inputs and outputs to the ranges it was trained with."""

    def __init__(
        self,
        scope: WeightScope,
        vision: VisionSpec,
        inputs: int,
        groups: int,
        order: Sequence[range],
    ) -> None:
        """The outputs are `groups` heads, each with its dimensions in this `order`."""
        rows = reordered_heads(scope, "linear", Axis.whole(groups), list(order))
        self.linear, weights = Linear(scope.weights, rows, Axis.whole(inputs)), scope.weights
        names = [f"{scope.name}.{name}" for name in _BOUNDS] if vision.clipped else []
        self._bounds = [weights.floats(name).item() for name in names if weights.has(name)]
        self._buffer = scope.name.rpartition(".")[2]

    def __call__(self, ctx: ForwardContext, x: Tensor) -> Tensor:
        if not self._bounds:
            return self.linear(ctx, x, self._buffer)
        least, most, least_output, most_output = self._bounds
        return self.linear(ctx, x.clamp(least, most), self._buffer).clamp_(
            least_output, most_output
        )


class _Layer:
    def __init__(self, scope: WeightScope, vision: VisionSpec) -> None:
        hidden, inner, size = vision.hidden_size, vision.intermediate_size, vision.head_dim

        def linear(name: str, inputs: int, groups: int, *order: range) -> _ClippedLinear:
            return _ClippedLinear(scope / name, vision, inputs, groups, order)

        def norm(name: str) -> RMSNorm:
            return RMSNorm((scope / name).norm_weight(hidden), vision.norm_eps)

        # The model rotates within each half of a head, and the kernel pairs the two halves.
        order = [range(part * size // 4, (part + 1) * size // 4) for part in (0, 2, 1, 3)]
        self.qkv = [
            linear("self_attn.q_proj", hidden, vision.num_heads, *order),
            linear("self_attn.k_proj", hidden, vision.num_kv_heads, *order),
            linear("self_attn.v_proj", hidden, vision.num_kv_heads, range(size)),
        ]
        dims = [dim for part in order for dim in part]
        q, k = ((scope / f"self_attn.{part}_norm").norm_weight(size)[dims] for part in "qk")
        self.head_norms = HeadNorms(torch.stack([q, k, torch.ones_like(q)]), vision.norm_eps)
        self.output = linear("self_attn.o_proj", vision.num_heads * size, 1, range(hidden))
        self.gate = linear("mlp.gate_proj", hidden, 1, range(inner))
        self.up = linear("mlp.up_proj", hidden, 1, range(inner))
        self.down = linear("mlp.down_proj", inner, 1, range(hidden))
        self.attention_norms = norm("input_layernorm"), norm("post_attention_layernorm")
        self.mlp_norms = norm("pre_feedforward_layernorm"), norm("post_feedforward_layernorm")

    def __call__(self, ctx: ForwardContext, x: Tensor) -> None:
        kernels, (before, after) = ctx.kernels, self.attention_norms
        normed = before(ctx, x, None)
        qkv = torch.cat([projection(ctx, normed) for projection in self.qkv], dim=1)
        update = self.output(ctx, attend(ctx, qkv, self.head_norms, scale=1.0))
        kernels.add(x, after(ctx, update, None), x)
        before, after = self.mlp_norms
        gate = self.gate(ctx, normed := before(ctx, x, None))
        kernels.gelu_mul(gate, self.up(ctx, normed), gate)
        kernels.add(x, after(ctx, self.down(ctx, gate), None), x)


class Gemma4Encoder(VisionEncoder):
    """Takes an image of any shape as one crop, and projects the mean of each token's patches."""

    def __init__(self, scope: WeightScope, vision: VisionSpec) -> None:
        super().__init__(scope, vision)
        weights, hidden = scope.weights, Axis.whole(vision.hidden_size)
        patch, embedder = Axis.whole(3 * vision.patch_size**2), scope / "patch_embedder"
        self.patch_embedding = weights.matrix([embedder.rows("input_proj", hidden)], patch)
        axes = Axis.whole(2), Axis.whole(vision.positions), hidden
        self.positions = weights.floats(f"{embedder.name}.position_embedding_table", *axes)
        self.layers = [
            _Layer(scope / f"encoder.layers.{index}", vision) for index in range(vision.num_layers)
        ]
        names = ("std_bias", "std_scale") if vision.standardized else ()
        self.statistics = [weights.floats(f"{scope.name}.{name}", hidden) for name in names]
        self.projection = weights.matrix([scope.rows("embedding_projection", scope.hidden)], hidden)

    def _flattened(self, patches: Tensor) -> Tensor:
        return 2 * (patches.flatten(1) - 0.5)

    def _position_embeddings(self, ys: Tensor, xs: Tensor, height: int, width: int) -> Tensor:
        return self.positions[0, xs] + self.positions[1, ys]

    def _angles(self, ys: Tensor, xs: Tensor) -> Tensor:
        return self._axial_angles(xs, ys)

    def _project(self, ctx: ForwardContext, hidden: Tensor, after_layer: int | None) -> Tensor:
        kernels, vision = ctx.kernels, self.vision
        means = average_patches(kernels, hidden, vision.merge**2)
        wide = means.float() * vision.hidden_size**0.5
        if self.statistics:
            wide = (wide - self.statistics[0]) * self.statistics[1]
        kernels.rms_norm(wide.to(means.dtype), torch.ones_like(wide[0]), vision.norm_eps, means)
        return multiply(kernels, means, self.projection)
