"""The LoRA kernels compile for each GPU, with no GPU present."""

from collections import defaultdict

import pytest

from tests.gpu.compiler_process import run_compiler
from tests.gpu.test_compile import MOST_SPILLED_BYTES

pytestmark = pytest.mark.full


def compile_for(capability, *arguments, path=""):
    from tests.gpu.cross_compile import SHARED_BYTES

    variants = run_compiler("cross_compile_lora", (capability, *arguments), path)
    orders = defaultdict(set)
    for variant in variants:
        assert variant["shared_bytes"] <= SHARED_BYTES[capability], variant
        assert variant["late_compiles"] == variant["loop_spills"] == 0, variant
        assert variant["spilled_bytes"] <= MOST_SPILLED_BYTES, variant
        assert variant["awaits_inputs"] == (capability >= 90), variant
        if not variant["constants"].get("EXACT", True):
            assert variant["tensor_cores"] and not variant["waits_for_each_product"], variant
            orders[variant["name"]].add((*variant["tensor_cores"], *variant["k_widths"]))
    assert {name: len(each) for name, each in orders.items()} == {
        "_lora_shrink": 1,
        "_lora_expand": 1,
    }


@pytest.mark.parametrize(
    "arguments",
    [
        *((sm, "bfloat16", "bfloat16", 8, 16, "qkv") for sm in (80, 89, 100)),
        (90, "bfloat16", "bfloat16", 8, 16, "qkv", "head"),
        *((sm, "bfloat16", "bfloat16", 32, 64, "gate_up") for sm in (80, 90)),
        (89, "bfloat16", "float32", 32, 512, "down"),
        (100, "float16", "float16", 32, 320, "gate_up"),
        (90, "float16", "float16", 1, 1, "gate", "embedding"),
    ],
    ids=str,
)
def test_every_variant_compiles_before_serving(device, arguments):
    compile_for(*arguments)


def test_the_oldest_triton(device, oldest_triton):
    compile_for(90, "bfloat16", "bfloat16", 8, 64, "qkv", "embedding", path=oldest_triton)
