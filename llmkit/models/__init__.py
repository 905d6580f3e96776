"""Builds and runs models on the `Kernels` interface. `checkpoint.families` declares them."""

import hashlib
import inspect
from collections.abc import Callable
from pathlib import Path

from llmkit.checkpoint import encoders, families, family, sublayers
from llmkit.checkpoint.fallback import FALLBACK
from llmkit.checkpoint.location import is_gguf_file
from llmkit.checkpoint.sharding import Shard
from llmkit.checkpoint.spec import Checkpoint, ModelSpec
from llmkit.config.engine import ModelConfig
from llmkit.kernels.interface import Kernels
from llmkit.models.decoder import Decoder
from llmkit.models.draft_head import DraftHead, Eagle3Head, MtpHead
from llmkit.models.encoder import Encoder
from llmkit.models.interface import Model
from llmkit.models.loader.catalog import WeightLoader
from llmkit.models.loader.source import RandomTensorSource, SafetensorsSource, TensorSource
from llmkit.models.loader.weights import Weights

NativeModel = Decoder | Encoder


def open_model(
    checkpoint: Checkpoint,
    config: ModelConfig,
    kernels: Kernels,
    shard: Shard,
    on_read: Callable[[int], None] = lambda size: None,
) -> Model:
    """Load a rank's part of a model, as a native family or through the transformers fallback."""
    if checkpoint.spec.family != FALLBACK:
        return load_model(checkpoint, kernels, shard, config.seed, on_read)
    from llmkit.models.fallback.loading import load_fallback  # transformers is slow to import

    return load_fallback(checkpoint, config, kernels, on_read)


def load_model(
    checkpoint: Checkpoint,
    kernels: Kernels,
    shard: Shard,
    seed: int = 0,
    on_read: Callable[[int], None] = lambda size: None,
) -> NativeModel | DraftHead:
    """Load a model of a native family. A checkpoint with no files gets weights from `seed`."""
    spec = checkpoint.spec
    source: TensorSource
    if is_gguf_file(checkpoint.location):
        from llmkit.models.loader.gguf import GgufTensorSource  # gguf is slow to import

        source = GgufTensorSource(checkpoint)
    elif checkpoint.weights:
        source = SafetensorsSource(checkpoint, families.tensor_renames(spec))
    else:
        source = RandomTensorSource(checkpoint, seed, kernels.device)
    return build_model(Weights(source, spec, kernels, on_read), spec, shard)


def build_model(weights: WeightLoader, spec: ModelSpec, shard: Shard) -> NativeModel | DraftHead:
    """Build the layers of a native family from the weights that a loader gives."""
    if spec.head:
        return (MtpHead if spec.head.method == "mtp" else Eagle3Head)(
            weights, spec, shard, spec.head
        )
    return Encoder(weights, spec, shard) if spec.encoder else Decoder(weights, spec, shard)


def source_digest() -> str:
    """A hash of the models' code and the families' declarations, since both affect the logits."""
    folders = [Path(__file__).parent, *map(Path, families.__path__)]
    sources = [path for folder in folders for path in sorted(folder.rglob("*.py"))]
    sources += [Path(inspect.getfile(module)) for module in (encoders, family, sublayers)]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:8]
