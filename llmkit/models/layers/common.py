"""The layers that most families share."""

import dataclasses

from torch import Tensor

from llmkit.checkpoint.sharding import Axis, Shard
from llmkit.checkpoint.spec import ModelSpec
from llmkit.checkpoint.sublayers import DenseMLP
from llmkit.kernels.interface import Kernels
from llmkit.models.context import ForwardContext
from llmkit.models.layers.linear import Linear
from llmkit.models.loader.catalog import WeightLoader
from llmkit.models.loader.formats import OutputRows


@dataclasses.dataclass(frozen=True)
class WeightScope:
    """A module's name prefix in the checkpoint, with the means to load this rank's part of it.

    `scope / "mlp"` gives the scope of a submodule.
    """

    weights: WeightLoader
    spec: ModelSpec
    shard: Shard
    name: str
    norm_offset: float = 0.0  # what a family adds to the stored weights of its norms

    def __truediv__(self, part: str) -> "WeightScope":
        return dataclasses.replace(self, name=f"{self.name}.{part}")

    @property
    def hidden(self) -> Axis:
        return Axis.whole(self.spec.hidden_size)

    def rows(self, layer: str, axis: Axis) -> OutputRows:
        return OutputRows(f"{self.name}.{layer}", axis)

    def fused_rows(self, layer: str, *axes: Axis) -> list[OutputRows]:
        """The parts of a layer whose outputs are those of several, one after another."""
        return [self.rows(layer, axis) for axis in Axis.joined(*axes)]

    def norm_weight(self, size: int) -> Tensor:
        return self.weights.floats(f"{self.name}.weight", Axis.whole(size)) + self.norm_offset

    def norm(self, name: str) -> "RMSNorm":
        """Load a submodule that normalises hidden states."""
        return RMSNorm((self / name).norm_weight(self.spec.hidden_size), self.spec.norm_eps)


class RMSNorm:
    """An RMS norm that is fused with the residual addition before it."""

    def __init__(self, weight: Tensor, eps: float) -> None:
        self.weight, self.eps = weight, eps

    def __call__(
        self,
        ctx: ForwardContext,
        residual: Tensor,
        update: Tensor | None,
        out: Tensor | None = None,
    ) -> Tensor:
        """Add the previous sublayer's `update` to the residual stream, and normalise the sum."""
        if out is None:
            out = ctx.buffer("normed", len(self.weight))
        if update is None:
            ctx.kernels.rms_norm(residual, self.weight, self.eps, out)
        else:
            ctx.kernels.add_rms_norm(residual, update, self.weight, self.eps, out)
        return out


class LayerNorm:
    """A layer norm that works in place, and can be fused with the residual addition before it."""

    def __init__(self, scope: WeightScope, size: int, eps: float) -> None:
        self.weight, self.bias = (
            scope.weights.floats(f"{scope.name}.{part}", Axis.whole(size))
            for part in ("weight", "bias")
        )
        self.eps = eps

    def __call__(self, kernels: Kernels, x: Tensor, update: Tensor | None = None) -> Tensor:
        kernels.layer_norm(x, update, self.weight, self.bias, self.eps)
        return x


class GatedMLP:
    """A gated MLP, over this rank's part of the intermediate dimension."""

    def __init__(self, scope: WeightScope, kind: DenseMLP, inner: Axis) -> None:
        bias, self._activation, inner = (
            scope.spec.mlp_bias,
            kind.activation,
            inner.times(kind.factor),
        )
        parts = [scope.rows("gate_proj", inner), scope.rows("up_proj", inner)]
        if kind.fused:
            parts = scope.fused_rows("gate_up_proj", inner, inner)
        self.gate_up = Linear(scope.weights, parts, scope.hidden, bias)
        self.down = Linear(scope.weights, [scope.rows("down_proj", scope.hidden)], inner, bias)

    def __call__(self, ctx: ForwardContext, x: Tensor, buffer: str = "update") -> Tensor:
        return self.down(ctx, self.gate_up.gated(ctx, x, self._activation), buffer)
