"""Checkpoints that the compressed-tensors library packs load as the weights that it unpacks."""

import pytest
import torch

from llmkit.kernels.reference.linear import widen
from tests.models.quantization.packers import quantize_checkpoint
from tests.models.quantization.test_models import matrices
from tests.support.checkpoints import build_checkpoint

pytestmark = pytest.mark.full
PRESETS = {
    "FP8": "float-quantized",
    "FP8_DYNAMIC": "float-quantized",
    "FP8_BLOCK": "float-quantized",
    "W8A8": "int-quantized",
    "W8A16": "pack-quantized",
    "W8A16_ASYM": "pack-quantized",
    "W4A16": "pack-quantized",
    "W4A16_ASYM": "pack-quantized",
    "NVFP4": "nvfp4-pack-quantized",
    "MXFP4A16": "mxfp4-pack-quantized",
}


def ranges(weight, rules):
    """The least and the greatest weight that each scale covers."""
    if rules.strategy == "tensor":
        return weight.min()[None], weight.max()[None]
    height, width = rules.block_structure or (1, rules.group_size or weight.shape[1])
    blocks = weight.unflatten(1, (-1, width)).unflatten(0, (-1, height))
    return blocks.amin(dim=(1, 3)), blocks.amax(dim=(1, 3))


def library_format(preset):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = preset_name_to_scheme(preset.replace("W8A16_ASYM", "W8A16"), ["Linear"])
    scheme.weights.symmetric = not preset.endswith("ASYM")
    compressor = BaseCompressor.get_value_from_registry(PRESETS[preset])

    def pack(name, weight, config):
        state = {"weight": weight.float()}
        if preset == "NVFP4":
            state["weight_global_scale"] = generate_gparam(*state["weight"].aminmax())
        state["weight_scale"], state["weight_zero_point"] = calculate_qparams(
            *ranges(state["weight"], scheme.weights),
            scheme.weights,
            state.get("weight_global_scale"),
        )
        stored = compressor.compress(state, scheme)
        named = {name.removesuffix("weight") + key: tensor for key, tensor in stored.items()}
        return named, compressor.decompress(stored, scheme)["weight"].float()

    config = QuantizationConfig(config_groups={"group_0": scheme}, format=PRESETS[preset])
    return pack, config.model_dump(mode="json")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    sizes = {"hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    return build_checkpoint(tmp_path_factory.mktemp("blocks"), **sizes, **heads)


@pytest.mark.parametrize("preset", PRESETS)
def test_a_preset(source, tmp_path, preset):
    folders = quantize_checkpoint(source, tmp_path, library_format(preset))
    got, wanted = (matrices(folder, 1, 3, dtype="float32")[0] for folder in folders)
    # The library unpacks FP4 to bfloat16, and llmkit keeps the scales of int4 in float16.
    tolerance = {"NVFP4": 2**-7, "W4A16": 2**-10, "W4A16_ASYM": 2**-10}.get(preset, 0)
    for key, matrix in got.items():
        assert bool(matrix.groups) == ("_proj" in key), key
        weights = widen(matrix, slice(None))
        torch.testing.assert_close(weights, wanted[key].data, rtol=tolerance, atol=0)
