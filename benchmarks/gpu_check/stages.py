"""The jobs of each stage. The stages are in order of value, and none depends on another."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from benchmarks.gpu_check.jobs import Job

_FAMILIES = (
    "tests/models/families/test_every_family.py::test_the_triton_kernels_are_right_and_invariant"
)
_FALLBACK = "tests/models/families/test_fallback.py::test_the_triton_kernels_with_their_padding"
_ENGINE = "tests/gpu/test_engine.py"
_MEMORY = f"{_ENGINE}::test_the_cache_takes_what_the_worst_step_leaves"
_COMPILE = "tests/gpu/test_compile.py::test_the_installed_triton[llama-3.1-8b-90-[8]]"
_FAKE_CUDA = "tests/gpu/test_cuda_paths.py::test_a_rank_starts_and_serves"
_SCHEMES = ("awq", "fp8", "nvfp4", "int8")
_SHAPE_RANKS = {"qwen3.5-122b-a10b": 8, "qwen3-235b-a22b": 8, "glm-4.5": 8, "exaone-3.5-32b": 4}


class Settings(NamedTuple):
    models: Path  # the folder that the setup fills
    rehearse: bool

    def script(self, name: str, *arguments: object) -> list[object]:
        return ["-m", f"benchmarks.gpu_check.{name}", *arguments, *["--rehearse"] * self.rehearse]

    def pytest(self, name: str, tests: list[str], rehearsed: str, share: float = 1.0) -> Job:
        """A pytest job. A rehearsal collects all tests, and runs those that match `rehearsed`."""
        command = ["-m", "pytest", "-v", "-rfEs", "--tb=short", "--durations=10", "--timeout=400"]
        command += ["-p", "no:cacheprovider", "-p", "pytest_timeout", "-p", "xdist.plugin"]
        if self.rehearse:
            command += ["-k", rehearsed, "--numprocesses=1"]
        else:  # most of their time goes to Triton's compiler, which uses one core
            processes = 0 if tests == [_MEMORY] else min((os.cpu_count() or 1) // 2, 8)
            command += ["--gpu", f"--numprocesses={processes}"]
        return Job(name, [*command, *tests], share, shown_lines=1)

    def bench_kernels(self, name: str, folder: Path, flags: list[object], share: float) -> Job:
        sizes = ["--num-iters", 10]
        if self.rehearse:
            sizes = ["--num-iters", 1, "--batch-size", 1, "--context-len", 16, "--rows", 16]
        command = ["-m", "llmkit", "bench", "kernels", *flags, *sizes]
        return Job(name, [*command, "--output-json", folder / f"{name}.json"], share, shown_lines=1)


def setup(settings: Settings, folder: Path) -> list[Job]:
    return [Job("machine", settings.script("machine", settings.models))]


def serve(settings: Settings, folder: Path) -> list[Job]:
    """Serve a Llama-3.1-8B, check batch invariance, kill the worker, compare, and replay."""
    model = settings.models / "llama"
    graphs = settings.script("serve", model, folder / "graphs", "--replay")
    eager = settings.script("serve", model, folder / "eager", "--enforce-eager")
    return [Job("graphs", graphs, 0.8), Job("eager", eager, only_if_failed="graphs")]


def kernels(settings: Settings, folder: Path) -> list[Job]:
    """Test each kernel against the reference, and graphs against eager steps."""
    tests = [f"tests/gpu/test_{name}.py" for name in ("kernels", "runner", "mixtures", "occupancy")]
    tests += ["tests/gpu/test_lora_kernels.py", "tests/gpu/test_lora.py", _FAMILIES, _FALLBACK]
    if settings.rehearse:  # these check the machine's PyTorch and Triton without a GPU
        tests += [_COMPILE, _FAKE_CUDA]
    return [settings.pytest("tests", tests, "board_follows or installed_triton or a_rank_starts")]


def recovery(settings: Settings, folder: Path) -> list[Job]:
    """Test faults, kept memory, audits, KV tiers, a draft model, ranks and the memory profile."""
    tests = [_ENGINE, f"--deselect={_MEMORY}"]
    jobs = [settings.pytest("tests", tests, "blocks_come_back", 0.75)]
    if not settings.rehearse:  # it watches the device's free memory, so it runs alone
        jobs.append(settings.pytest("memory", [_MEMORY], ""))
    return jobs


def quantized(settings: Settings, folder: Path) -> list[Job]:
    """Test the quantized kernels, and repeat the serve stage on four layers in each format."""
    tests = [
        "tests/models/quantization/test_kernels.py",
        "tests/models/quantization/test_models.py",
        "tests/models/quantization/test_fp8_cache.py",
    ]
    tests += [] if settings.rehearse else ["-k", "triton or cublas"]
    jobs = [settings.pytest("tests", tests, "cublas", 0.3)]
    for scheme in _SCHEMES[:1] if settings.rehearse else _SCHEMES:
        flags = ["--quantization", "int8"] if scheme == "int8" else []
        command = settings.script("serve", settings.models / scheme, folder / scheme, *flags)
        jobs.append(Job(f"serve-{scheme}", command, 0.4))
    return jobs


def moe(settings: Settings, folder: Path) -> list[Job]:
    """Repeat the serve stage on four layers of 128 experts in AWQ."""
    command = settings.script("serve", settings.models / "moe", folder / "moe", "--replay")
    return [Job("serve", command)]


def hybrid(settings: Settings, folder: Path) -> list[Job]:
    """Repeat the serve stage on four Qwen3.5 layers in FP8, of which three are delta nets."""
    command = settings.script("serve", settings.models / "hybrid", folder / "hybrid", "--replay")
    return [Job("serve", command)]


def speed(settings: Settings, folder: Path) -> list[Job]:
    """Time Llama-3.1-8B in bfloat16, FP8 and AWQ, without determinism, and in transformers."""
    shares = {"bfloat16": 0.4, "no-deterministic": 0.3, "fp8": 0.2, "awq": 0.2, "transformers": 0.2}
    return [
        settings.bench_kernels("kernels", folder, ["--model", settings.models / "llama"], 0.2),
        Job("probes", settings.script("probes", settings.models / "llama", folder), 0.1),
        *(
            Job(mode, settings.script("speed", mode, settings.models, folder), share)
            for mode, share in shares.items()
        ),
        Job("targets", settings.script("speed", "targets", settings.models, folder)),
    ]


def shapes(settings: Settings, folder: Path) -> list[Job]:
    """Time each kernel on quantized weights, and on one rank of four large models."""
    flags: dict[str, list[object]] = {
        scheme: ["--model", settings.models / scheme] for scheme in ("awq", "fp8")
    }
    flags |= {name: ["--shape", name, "-tp", ranks] for name, ranks in _SHAPE_RANKS.items()}
    names = ["fp8"] if settings.rehearse else flags
    return [settings.bench_kernels(name, folder, flags[name], 0.3) for name in names]


STAGES: dict[str, Callable[[Settings, Path], list[Job]]] = {
    stage.__name__: stage
    for stage in (serve, kernels, recovery, quantized, moe, hybrid, speed, shapes)
}
