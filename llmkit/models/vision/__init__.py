"""Vision encoders. Each crop is encoded alone, so its tokens do not depend on any batch."""

from collections.abc import Callable

from llmkit.checkpoint.sharding import shard_of
from llmkit.checkpoint.spec import ModelSpec
from llmkit.checkpoint.vision_spec import VisionSpec
from llmkit.errors import ModelError
from llmkit.models.layers.common import WeightScope
from llmkit.models.loader.catalog import WeightLoader
from llmkit.models.vision.encoder import VisionEncoder
from llmkit.models.vision.gemma4 import Gemma4Encoder
from llmkit.models.vision.qwen3_vl import QwenEncoder
from llmkit.models.vision.siglip import Gemma3Encoder, Idefics3Encoder

_ENCODERS: dict[str, Callable[[WeightScope, VisionSpec], VisionEncoder]] = {
    "idefics3": Idefics3Encoder,
    "gemma3": Gemma3Encoder,
    "qwen3_vl": QwenEncoder,
    "gemma4": Gemma4Encoder,
}


def load_vision_encoder(weights: WeightLoader, spec: ModelSpec) -> VisionEncoder:
    """Load all of it. It is small beside the language model, so no rank splits it."""
    assert spec.vision
    scope = WeightScope(weights, spec, shard_of(spec, 0, 1), "vision")
    try:
        return _ENCODERS[spec.vision.kind](scope, spec.vision)
    except ModelError as error:
        advice = "That weight is the vision encoder's, which --language-model-only skips."
        raise ModelError(f"{error} {advice}") from None
