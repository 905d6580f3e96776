"""Chooses the reader for a checkpoint's quantization."""

from llmkit.checkpoint.spec import QuantSpec
from llmkit.kernels.interface import Kernels
from llmkit.models.loader.formats import QuantizedAtLoad, WeightFormat
from llmkit.models.loader.packed_integers import Awq, Gptq, PackQuantized
from llmkit.models.loader.scaled import Fp4, Mxfp4Experts, ScaledBytes
from llmkit.models.loader.source import RandomTensorSource, TensorSource

# Activations are not rounded with fixed scales, so these have no use.
_INPUT_SCALES = r"\.input_(scale|global_scale|zero_point)$"


def open_format(source: TensorSource, spec: QuantSpec, kernels: Kernels) -> WeightFormat:
    device = kernels.device
    if spec.is_online or isinstance(source, RandomTensorSource):
        return QuantizedAtLoad(source, spec, device)
    if spec.scheme == "gguf":
        from llmkit.models.loader.gguf import open_gguf_format

        return open_gguf_format(source, spec, kernels)
    if spec.scheme in ("awq", "gptq", "gptq_v2"):
        return (Awq if spec.scheme == "awq" else Gptq)(source, spec, device)
    if spec.scheme == "mxfp4":
        return Mxfp4Experts(source, spec, device)
    source.skip(_INPUT_SCALES)
    if spec.code_type == "fp4":
        return Fp4(source, spec, device)
    is_packed = spec.code_type == "int4" or source.has_suffix(".weight_packed")
    return (PackQuantized if is_packed else ScaledBytes)(source, spec, device)
