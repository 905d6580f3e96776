"""The integer dot products of CPUs other than this one."""

import re
import sys
from unittest.mock import patch

import llvmlite.binding as llvm
import pytest
from llvmlite import ir

from llmkit.kernels.cpu import dot_products, integer_linear, native
from llmkit.kernels.cpu.dot_products import BYTES, WORDS, DotProducts, Sdot, Vnni
from tests.kernels.test_targets import AVX2, AVX512, INTEGER_TESTS, run_python

pytestmark = pytest.mark.full
on_x86 = pytest.mark.skipif("x86" not in llvm.get_process_triple(), reason="it builds for x86")


class EmulatedVnni(Vnni):
    def add(self, total, weights, inputs):
        """The unsigned weights are their signed values plus 256 where those are negative."""
        b = self._builder
        top = b.lshr(weights, BYTES([7] * BYTES.count))
        carried = b.shl(DotProducts.add(self, WORDS(None), top, inputs), WORDS([8] * WORDS.count))
        return DotProducts.add(self, b.add(total, carried), weights, inputs)


@pytest.mark.parametrize("name", ["DotProducts", "EmulatedVnni"])
def test_the_tile_is_right_with_other_dot_products(name):
    features = [each for each, has in llvm.get_host_cpu_features().items() if has]
    run_python(llvm.get_host_cpu_name(), features, __file__, name)


@on_x86
@pytest.mark.parametrize(
    ("features", "instruction"),
    [
        ([*AVX2, "avxvnni"], r"vpdpbusd.*ymm"),
        ([*AVX512, "avx512vnni"], r"vpdpbusd.*zmm"),
        (AVX512, r"vpmaddubsw.*zmm"),
    ],
)
def test_a_build_uses_its_cpus_instruction(features, instruction):
    assert re.search(instruction, run_python("x86-64", features, __file__, "assembly"))


@pytest.mark.skipif(WORDS.count != 8, reason="NEON's builds have eight lanes")
def test_neon_uses_sdot():
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(WORDS, [WORDS, BYTES, BYTES]), "add")
    builder = ir.IRBuilder(function.append_basic_block())
    builder.ret(Sdot(builder, 4).add(*function.args))
    assert assembly(str(module), "aarch64-linux-gnu", "+dotprod").count("sdot") == 2


@pytest.mark.skipif(WORDS.count != 8, reason="NEON's builds have eight lanes")
def test_neon_looks_up_with_tbl():
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(BYTES, [BYTES]), "look_up")
    builder = ir.IRBuilder(function.append_basic_block())
    with patch.object(dot_products, "target_features", lambda: "+neon"):
        builder.ret(dot_products.look_up(builder, range(100, 116), *function.args))
    assert assembly(str(module), "aarch64-linux-gnu", "+neon").count("tbl") == 2


def assembly(text, triple, features):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    module = llvm.parse_assembly(text)
    module.triple = triple
    machine = llvm.Target.from_triple(triple).create_target_machine(features=features)
    return machine.emit_assembly(module)


def main(task):
    with patch.object(native, "_cache_path", lambda: None):
        if task == "assembly":
            code = integer_linear._integer_linear.compiled.inspect_llvm()
            return print(assembly(code, llvm.get_process_triple(), dot_products.target_features()))
        with patch.object(dot_products, "best_dot_products", lambda: globals()[task]):
            return pytest.main(["-x", *INTEGER_TESTS])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
