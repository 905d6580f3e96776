"""Every kernel variant that a server would launch compiles for each GPU, with no GPU present."""

from collections import defaultdict

import pytest

from tests.gpu.compiler_process import OLDEST_TRITON, run_compiler

full = pytest.mark.full
MATRIX_KERNELS = {"_linear", "_attend_tiles", "_attend_segments"}
MOST_SPILLED_BYTES = 72  # outside the inner loop
REPORTED = ("exaone-3.5-32b", "glm-4.5", "qwen3-235b-a22b", "qwen3.5-122b-a10b")


def compile_for(model, capability, layouts, path=""):
    variants = run_compiler("cross_compile", (model, capability, *layouts), path)
    for ranks in layouts:
        names = {variant["name"] for variant in variants if variant["ranks"] == ranks}
        writer = "_cache_latent" if model.startswith("deepseek") else "_rope_and_cache"
        assert names >= {*MATRIX_KERNELS, "_plan", "_join", "_sample", "_score", writer}
        assert ("_add_in_order" in names) == (ranks > 1)
    assert any(variant["constants"].get("CODE") for variant in variants) == ("+" in model)
    orders = defaultdict(set)
    for variant in variants:
        name, constants = variant["name"], variant["constants"]
        assert variant["shared_bytes"] <= variant["shared_limit"], variant
        assert variant["late_compiles"] == 0
        assert variant["awaits_inputs"] == (capability >= 90), variant
        if "float32" in model or name not in {*MATRIX_KERNELS, "_expert_linear", "_scan"}:
            continue
        assert variant["tensor_cores"], variant
        # The slow path for a rank whose 4-bit weights begin at an odd place in a group does spill.
        is_slow = constants.get("METHOD") == "widened" and constants["CODE"] in ("int4", "fp4")
        assert is_slow or not variant["loop_spills"], variant
        assert is_slow or variant["spilled_bytes"] <= MOST_SPILLED_BYTES, variant
        if "linear" in name:
            assert not variant["waits_for_each_product"], variant
        if "attend" in name:  # otherwise the order of a row's sum would depend on the warps
            assert variant["warps_across"] in ([], [1]), variant
        kind = constants.get("METHOD") or name.removesuffix("_tiles").removesuffix("_segments")
        orders[kind].add((*variant["tensor_cores"], *variant["k_widths"]))
    assert all(len(each) == 1 for each in orders.values()), orders
    return variants


@pytest.mark.parametrize(
    ("model", "capability", "layouts"),
    [
        ("llama-3.1-8b", 90, [8]),
        *(pytest.param("llama-3.1-8b", sm, [1, 4, 8], marks=full) for sm in (80, 89, 90, 100)),
        pytest.param("llama-3.1-8b:float16", 89, [1], marks=full),
        pytest.param("llama-3.1-8b:float32", 89, [1], marks=full),
        *(pytest.param(model, 90, [8], marks=full) for model in REPORTED),
        pytest.param(REPORTED[-1], 89, [4], marks=full),
        pytest.param("gemma-3-27b", 90, [2], marks=full),
        pytest.param("gemma-4-31b", 89, [2], marks=full),
        pytest.param("deepseek-v3+fp8", 90, [8], marks=full),
        pytest.param("gpt-oss-120b+mxfp4", 90, [8], marks=full),
        pytest.param("glm-4.5+awq", 90, [8], marks=full),
        pytest.param("qwen3-235b-a22b:float16+awq", 80, [8], marks=full),
        pytest.param("qwen3.5-122b-a10b+fp8", 89, [4], marks=full),
        pytest.param("exaone-3.5-32b+compressed-tensors", 100, [8], marks=full),
        *(pytest.param("llama-3.1-8b+nvfp4", sm, [1], marks=full) for sm in (80, 90)),
        pytest.param("llama-3.1-8b+compressed-tensors", 89, [3], marks=full),
        pytest.param("llama-3.1-8b+int8", 89, [3], marks=full),  # three ranks split its groups
    ],
    ids=str,
)
def test_the_installed_triton(device, model, capability, layouts):
    compile_for(model, capability, layouts)


@full
@pytest.mark.parametrize(
    ("model", "capability"), [("gemma-3-27b", 90), ("gemma-4-31b", 89), ("qwen3.5-122b-a10b", 90)]
)
def test_no_image_needs_a_kernel_that_the_start_did_not_compile(device, model, capability):
    variants = run_compiler("cross_compile_vision", (model, capability), "")
    encoder = [each for each in variants if each["constants"].get("KEY_DIM") == 72]
    assert "_attend_tiles" in {each["name"] for each in encoder}
    assert not any(each["loop_spills"] for each in encoder)
    for variant in variants:
        assert variant["shared_bytes"] <= variant["shared_limit"], variant
        assert variant["late_compiles"] == 0


@full
@pytest.mark.parametrize("capability", [80, 89, 90, 100])
def test_the_oldest_triton(device, oldest_triton, capability):
    variants = compile_for("llama-3.1-8b", capability, [1, 4, 8], oldest_triton)
    assert variants[0]["triton"].startswith(OLDEST_TRITON)


@full
def test_the_oldest_triton_on_experts_and_recurrence(device, oldest_triton):
    names = {variant["name"] for variant in compile_for(REPORTED[-1], 90, [8], oldest_triton)}
    assert names >= {"_choose", "_expert_linear", "_convolve", "_factor", "_scan", "_gate"}


@full
def test_the_oldest_triton_on_quantized_weights(device, oldest_triton):
    compile_for("glm-4.5+awq", 90, [8], oldest_triton)
