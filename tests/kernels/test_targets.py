"""Builds for other CPUs. Each runs in its own process, since Numba fixes its target at import."""

import importlib
import os
import pkgutil
import platform
import subprocess
import sys
from pathlib import Path
from unittest import mock

import llvmlite.binding as llvm
import pytest

pytestmark = pytest.mark.full

ROOT = Path(__file__).parents[2]
AVX2 = ["avx2", "fma", "f16c"]
# An x86 target with NEON's tile shapes, and without AVX2's own dot products.
HOST_OF_NEON = (
    ("x86-64", ["avx", "fma", "f16c"]) if platform.machine() == "x86_64" else ("generic", [])
)
AVX512 = [*AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl"]
QUANTIZED = "tests/models/quantization/test_kernels.py"
INTEGER_TESTS = [
    f"{QUANTIZED}::test_cpu_integer_{name}"
    for name in ("products", "sums_of_extreme_codes_do_not_saturate")
]
TARGETS = {
    "avx2": ("x86-64", AVX2, 8),
    "avx512": ("x86-64", AVX512, 16),
    "avx512vnni": ("x86-64", [*AVX512, "avx512vnni"], 16),
}


def run_python(cpu, features, *arguments, **environment):
    target = {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": ",".join(f"+{f}" for f in features)}
    done = subprocess.run(
        [sys.executable, *arguments],
        env=os.environ | target | {"PYTHONPATH": str(ROOT)} | environment,
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("name", TARGETS)
def test_a_build_for_each_vector_width_is_right_and_invariant(name):
    cpu, features, lanes = TARGETS[name]
    if not all(llvm.get_host_cpu_features().get(feature) for feature in features):
        pytest.skip(f"the host cannot run {name}")
    show_lanes = "from llmkit.kernels.cpu.vector import LANES; print(LANES)"
    assert int(run_python(cpu, features, "-c", show_lanes)) == lanes
    tests = ["tests/kernels", f"{QUANTIZED}::test_cpu_and_reference", *INTEGER_TESTS]
    run_python(cpu, features, "-m", "pytest", "-x", "-m", "not full", *tests)


def test_every_kernel_compiles_for_neon(tmp_path):
    # Numba keeps no IR in its cache.
    lines = run_python(*HOST_OF_NEON, __file__, XDG_CACHE_HOME=str(tmp_path)).splitlines()
    multiply_adds = {name: int(count) for name, count in map(str.split, lines)}
    assert {"_work", "_sample", "_rope_and_cache"} <= multiply_adds.keys()
    assert all(multiply_adds[name] > 100 for name in ("_linear", "_quantized_linear", "_attention"))


def compile_for_neon():
    """Give the IR of a build with NEON's tile shapes to LLVM's back end for aarch64."""
    import torch

    from llmkit.kernels import cpu
    from llmkit.kernels.cpu import bf16_pairs
    from llmkit.kernels.cpu.native import Kernel
    from llmkit.kernels.cpu.pool import work_entry
    from llmkit.kernels.operands import Matrix

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple("aarch64-linux-gnu").create_target_machine(opt=1)
    names = [f"{cpu.__name__}.{module.name}" for module in pkgutil.iter_modules(cpu.__path__)]
    # This module is for one x86 instruction, so no other CPU may choose it.
    names.remove(bf16_pairs.__name__)
    assert not bf16_pairs.can_pair(Matrix(torch.zeros(1, dtype=torch.bfloat16), None, 2, 2))
    members = [each for name in names for each in vars(importlib.import_module(name)).values()]
    with mock.patch("platform.machine", return_value="aarch64"):
        entries = [work_entry(), *(each.compiled for each in members if isinstance(each, Kernel))]
    for entry in entries:
        module = llvm.parse_assembly(entry.inspect_llvm())
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        assembly = machine.emit_assembly(module)
        print(
            entry.__name__, sum("fmla" in line and ".4s" in line for line in assembly.split("\n"))
        )


if __name__ == "__main__":
    compile_for_neon()
