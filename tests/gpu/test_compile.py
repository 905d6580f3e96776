"""Every kernel variant that a server would launch compiles for each GPU, with no GPU present."""

import json
import os
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest

full = pytest.mark.full
MATRIX_KERNELS = {"_linear", "_attend_tiles", "_attend_segments"}
RECORDED_LOOPS = Path(__file__).with_name("inner_loops.json")
REPORTED = ("exaone-3.5-32b", "glm-4.5", "qwen3-235b-a22b", "qwen3.5-122b-a10b")
OLDEST_TRITON = "3.6"


@pytest.fixture(scope="session")
def oldest_triton(tmp_path_factory):
    folder = tmp_path_factory.mktemp("triton")
    install = ["install", "-q", "--no-deps", "--target", folder, f"triton=={OLDEST_TRITON}.*"]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    return str(folder)


def run_compiler(module, arguments, path):
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    path = os.pathsep.join(filter(None, [path, os.environ.get("PYTHONPATH")]))
    done = subprocess.run(
        [sys.executable, "-m", f"tests.gpu.{module}", *map(str, arguments)],
        cwd=Path(__file__).parents[2],
        env=environment | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return [json.loads(line) for line in done.stdout.splitlines()]


def compile_for(model, capability, layouts, path=""):
    variants = run_compiler("cross_compile", (model, capability, *layouts), path)
    for ranks in layouts:
        names = {variant["name"] for variant in variants if variant["ranks"] == ranks}
        assert names >= {*MATRIX_KERNELS, "_plan", "_join", "_sample", "_score", "_rope_and_cache"}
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
        if "linear" in name:
            # The slow path for ranks that cut a group at an odd place does spill.
            cuts_groups = constants["METHOD"] == "widened" and constants["SPAN"] > 1
            assert cuts_groups or not variant["loop_spills"], variant
            assert not variant["waits_for_each_product"], variant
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


@full
@pytest.mark.parametrize("capability", [80, 89, 90, 100])
@pytest.mark.parametrize("oldest", [False, True], ids=["installed", "oldest"])
def test_no_inner_loop_has_grown(device, request, capability, oldest):
    """After a change that is worth its instructions, copy the new counts into the file."""
    path = request.getfixturevalue("oldest_triton") if oldest else ""
    ((target, loops),) = run_compiler("inner_loops", [capability], path)[0].items()
    if not (recorded := json.loads(RECORDED_LOOPS.read_text()).get(target)):
        pytest.skip(f"nothing is recorded for {target}")
    assert loops.keys() == recorded.keys()
    assert all(count <= recorded[name] for name, count in loops.items()), loops
