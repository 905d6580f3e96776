"""The language model of Qwen3.5, dense or with experts. Its vision and draft layers are not run."""

from llmkit.models.decoder import Family, Layer, Mixer
from llmkit.models.layers.common import Attention, WeightScope
from llmkit.models.layers.delta import GatedDeltaNet
from llmkit.models.layers.moe import experts_or_mlp


def layer(site: WeightScope, index: int) -> Layer:
    mixer: Mixer
    if site.spec.delta and index in site.spec.delta.layers:
        mixer = GatedDeltaNet(site / "linear_attn")
    else:
        mixer = Attention(site / "self_attn", index)
    return Layer(site, mixer, experts_or_mlp(site / "mlp", index))


QWEN3_5 = Family(
    layer,
    renames={r"^model\.(language_model\.)+": "model."},
    unused=lambda spec: [r"^(model\.)?(visual|mtp)\."],
    norm_offset=1.0,
)
