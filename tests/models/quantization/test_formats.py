"""Decodes a known packed word of each format, and refuses tensors that contradict the format."""

import pytest
import torch
from safetensors.torch import save_file

from llmkit.checkpoint.shapes import SHAPES
from llmkit.checkpoint.sharding import Axis
from llmkit.checkpoint.spec import Checkpoint, QuantSpec
from llmkit.errors import ModelError
from llmkit.kernels.reference import ReferenceKernels
from llmkit.models.loader.formats import OutputRows, read_floats
from llmkit.models.loader.open_format import open_format
from llmkit.models.loader.source import SafetensorsSource

EIGHT = Axis.whole(8)
COUNTING = 0x76543210
ONES = torch.ones(1, 8).half()


def source_of(folder, tensors):
    save_file({f"w.{name}": tensor.clone() for name, tensor in tensors.items()}, folder / "file")
    spec = SHAPES["llama-3.1-8b"]
    return SafetensorsSource(
        Checkpoint(folder=str(folder), spec=spec, weights={"file": ""}, eos_token_ids=()), {}
    )


def weights_of(folder, scheme, tensors, **rules):
    """The 8 by 8 matrix that the tensors encode, a row for each output."""
    spec = QuantSpec(scheme=scheme, **{"group": 8} | rules)
    stored = open_format(
        source := source_of(folder, tensors), spec, ReferenceKernels(torch.device("cpu"))
    )
    weights = stored.decode(OutputRows("w", EIGHT), EIGHT)
    source.finish()
    return weights


def filled(shape, word):
    return torch.full(shape, word, dtype=torch.int32)


def test_an_awq_word_has_the_even_outputs_first(tmp_path):
    tensors = {"qweight": filled((8, 1), COUNTING), "qzeros": filled((1, 1), 0x10), "scales": ONES}
    assert weights_of(tmp_path, "awq", tensors)[:, 0].tolist() == [0, 4, 0, 5, 2, 6, 3, 7]


GPTQ = {"qweight": filled((1, 8), COUNTING), "qzeros": filled((1, 1), 0x77777727), "scales": ONES}


@pytest.mark.parametrize(("scheme", "zeros"), [("gptq", (8, 3)), ("gptq_v2", (7, 2))])
def test_a_gptq_word_has_eight_inputs_and_version_1_lowers_its_zeros(tmp_path, scheme, zeros):
    wanted = [[code - zero for code in range(8)] for zero in zeros]
    assert weights_of(tmp_path, scheme, GPTQ)[:2].tolist() == wanted


@pytest.mark.parametrize("scheme", ["gptq", "gptq_v2"])
def test_symmetric_gptq_has_the_zero_8_whatever_is_stored(tmp_path, scheme):
    stored = [{"qzeros": filled((1, 1), 0x11111111).mul(zero)} for zero in range(16)]
    for zeros in [*stored, {"qzeros": GPTQ["qzeros"]}, {}]:
        tensors = {"qweight": GPTQ["qweight"], "scales": ONES} | zeros
        weights = weights_of(tmp_path, scheme, tensors, symmetric=True)
        assert weights.tolist() == [list(range(-8, 0))] * 8


def test_desc_act_takes_each_input_s_group_from_g_idx(tmp_path):
    tensors = {"qweight": GPTQ["qweight"], "scales": torch.cat([ONES, 10 * ONES])}
    rules = {"group": 4, "symmetric": True, "reordered": True}
    groups = torch.tensor([1, 0, 0, 1, 1, 0, 1, 0]).int()
    weights = weights_of(tmp_path, "gptq", tensors | {"g_idx": groups}, **rules)
    assert weights[0].tolist() == [-80, -7, -6, -50, -40, -3, -20, -1]
    in_order = weights_of(tmp_path, "gptq", tensors | {"g_idx": groups * 0 - 1}, **rules)
    assert in_order[0].tolist() == [-8, -7, -6, -5, -40, -30, -20, -10]
    for wrong in (groups * 2, groups * 0, groups - 1):
        with pytest.raises(ModelError, match=r"'w\.g_idx' does not divide the inputs"):
            weights_of(tmp_path, "gptq", tensors | {"g_idx": wrong}, **rules)


def test_symmetric_compressed_tensors_may_store_zeros(tmp_path):
    tensors = {"weight_packed": filled((8, 1), COUNTING), "weight_scale": ONES.T}
    tensors["weight_zero_point"] = torch.zeros(8, 1, dtype=torch.int8)
    weights = weights_of(tmp_path, "compressed-tensors", tensors, symmetric=True)
    assert weights.tolist() == [list(range(-8, 0))] * 8


def test_a_pack_quantized_word_has_signed_codes_plus_eight(tmp_path):
    tensors = {"weight_packed": filled((8, 1), 0x0F98_7654), "weight_scale": ONES.T}
    weights = weights_of(tmp_path, "compressed-tensors", tensors, symmetric=True)
    assert weights[0].tolist() == [-4, -3, -2, -1, 0, 1, 7, -8]


FP4 = {
    "weight": torch.tensor([[0x10, 0x32, 0x74, 0xF9]] * 8, dtype=torch.uint8),
    "weight_scale": torch.full((8, 1), 2.0).to(torch.float8_e4m3fn),
}


def fp8_tensors(*octets):
    codes = torch.tensor([octets] * 8, dtype=torch.uint8).view(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale_inv": torch.tensor([[2.0], [4.0]])}


def test_fp8_codes_are_multiplied_with_their_block_s_scale(tmp_path):
    tensors = fp8_tensors(0x38, 0xB8, 0x7E, 0x01, 0x08, 0x3C, 0x40, 0)
    numbers = torch.tensor([1, -1, 448, 2**-9, 2**-6, 1.5, 2, 0])
    weights = weights_of(tmp_path, "fp8", tensors, block_rows=5)
    assert torch.equal(weights[4:6], torch.stack([2 * numbers, 4 * numbers]))


@pytest.mark.parametrize(
    ("scheme", "tensors", "cause"),
    [
        ("gptq", GPTQ | {"g_idx": torch.arange(8).int() % 2}, "'w.g_idx'.*desc_act"),
        ("gptq", GPTQ | {"scales": ONES.bfloat16() * 1e5}, "'w.scales' has one that is too large"),
        ("gptq", GPTQ | {"input_scale": ONES}, "no use for, such as 'w.input_scale'"),
        ("awq", GPTQ, "'w.qweight' has the shape"),
        ("gptq", {"qweight": GPTQ["qweight"], "scales": ONES}, "lacks the weight 'w.qzeros'"),
        ("gptq", GPTQ | {"qweight": ONES.byte()}, "'w.qweight' must be int32"),
        ("fp8", fp8_tensors(*[0xFF] * 8), "'w.weight' holds a NaN"),
        ("fp8", fp8_tensors(*[0] * 8) | {"weight": torch.eye(8)}, "is torch.float32"),
    ],
)
def test_wrong_tensors_are_named(tmp_path, scheme, tensors, cause):
    with pytest.raises(ModelError, match=cause):
        weights_of(tmp_path, scheme, tensors, block_rows=5)


@pytest.mark.parametrize(
    ("rules", "tensors", "cause"),
    [
        ({"codes": "fp8", "group": 0}, fp8_tensors(*[0] * 8), "one for the tensor or for each"),
        ({"codes": "fp4", "group": 16}, FP4 | {"weight_scale_2": torch.zeros(1)}, "and is 0.0"),
        (
            {"codes": "fp8"},
            fp8_tensors(*[0] * 8) | {"weight_scale_inv": ONES.T.byte()},
            "uint8 scales",
        ),
        ({"codes": "fp4", "group": 16}, FP4, "lacks the weight 'w.weight_scale_2'"),
        ({"codes": "fp4", "group": 16}, FP4 | {"weight_scale": ONES.T}, "is torch.float16"),
    ],
)
def test_wrong_scales_are_named(tmp_path, rules, tensors, cause):
    with pytest.raises(ModelError, match=cause):
        weights_of(tmp_path, "modelopt", tensors, **rules)


def test_an_fp4_byte_has_its_first_input_in_the_low_half(tmp_path):
    tensors = FP4 | {"weight_scale_2": torch.tensor(3.0)}
    weights = weights_of(tmp_path, "modelopt", tensors, codes="fp4", group=16)
    assert (weights[0] / 6).tolist() == [0, 0.5, 1, 1.5, 2, 6, -0.5, -6]


def test_fp8_codes_are_never_taken_for_weights(tmp_path):
    with pytest.raises(ModelError, match="is FP8, and lacks"):
        read_floats(source_of(tmp_path, fp8_tensors(*[0] * 8)), OutputRows("w", EIGHT), EIGHT)
