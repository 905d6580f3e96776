"""The layer of a plain vision transformer, as SigLIP and Qwen have it."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from llmkit.checkpoint.sharding import Axis
from llmkit.checkpoint.vision_spec import VisionSpec
from llmkit.models.context import ForwardContext
from llmkit.models.layers.common import LayerNorm, WeightScope
from llmkit.models.layers.linear import Linear
from llmkit.models.vision.encoder import attend


class BlockNames(NamedTuple):
    """The modules of a layer in a checkpoint."""

    attention_norm: str
    qkv: Sequence[str]  # one module, or three
    output: str
    mlp_norm: str
    up: str
    down: str


class Block:
    """`x += attention(layer_norm(x))`, then `x += mlp(layer_norm(x))`."""

    def __init__(self, scope: WeightScope, vision: VisionSpec, names: BlockNames) -> None:
        hidden, inner = Axis.whole(vision.hidden_size), Axis.whole(vision.intermediate_size)

        def linear(inputs: Axis, outputs: Axis, *modules: str) -> Linear:
            return Linear(scope.weights, [scope.rows(m, outputs) for m in modules], inputs, True)

        self.attention_norm, self.mlp_norm = (
            LayerNorm(scope / name, hidden.size, vision.norm_eps)
            for name in (names.attention_norm, names.mlp_norm)
        )
        self.qkv = linear(hidden, hidden.times(3 // len(names.qkv)), *names.qkv)
        self.output = linear(hidden, hidden, names.output)
        self.up, self.down = linear(hidden, inner, names.up), linear(inner, hidden, names.down)

    def __call__(self, ctx: ForwardContext, x: Tensor) -> None:
        kernels, normed = ctx.kernels, ctx.buffer("normed", x.shape[1])
        kernels.add(x, None, normed)
        mixed = attend(ctx, self.qkv(ctx, self.attention_norm(kernels, normed), "qkv"))
        kernels.add(x, self.output(ctx, mixed, "update"), x)
        kernels.add(x, None, normed)
        kernels.activate(
            inner := self.up(ctx, self.mlp_norm(kernels, normed), "inner"), "gelu_tanh"
        )
        kernels.add(x, self.down(ctx, inner, "update"), x)
