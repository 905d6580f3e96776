"""GLM-4.5. Its checkpoints end with a layer for drafting, which is not run."""

from llmkit.models.decoder import Family, Layer
from llmkit.models.layers.common import Attention, WeightScope
from llmkit.models.layers.moe import experts_or_mlp


def layer(site: WeightScope, index: int) -> Layer:
    mlp = experts_or_mlp(site / "mlp", index, shared_name="shared_experts")
    return Layer(site, Attention(site / "self_attn", index), mlp)


GLM4_MOE = Family(layer, unused=lambda spec: [rf"^model\.layers\.{spec.num_layers}\."])
