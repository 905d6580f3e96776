"""`llmkit bench kernels`: finds the model's shape, times its kernels and reports the times."""

from pathlib import Path

import msgspec

from llmkit.bench.kernels.display import show
from llmkit.bench.offline.output import check_writable, write_result
from llmkit.checkpoint.config_json import read_spec
from llmkit.checkpoint.download import fetch_config
from llmkit.checkpoint.draft_heads import refuse_draft_head
from llmkit.checkpoint.footprint import most_ranks
from llmkit.checkpoint.quantization import with_quantization
from llmkit.checkpoint.shapes import SHAPES
from llmkit.checkpoint.spec import ModelSpec
from llmkit.config.bench_kernels import KernelsBenchConfig
from llmkit.config.engine import ModelConfig
from llmkit.errors import ConfigError


def measure_kernels(config: KernelsBenchConfig) -> None:
    check_writable(config.output_json)
    spec = _find_spec(config)
    for flag, value, most in (
        ("--tensor-parallel-size", config.tensor_parallel_size, most_ranks(spec)),
        ("--context-len", config.context_len, spec.max_positions),
        ("--rows", config.rows or 0, spec.max_positions),
    ):
        if value > most:
            raise ConfigError(f"{flag} cannot be {value}: this model allows at most {most}.")

    from llmkit.engine.worker.timing import time_kernels  # torch is slow to import

    timings = time_kernels(spec, config)
    show(timings)
    write_result(config.output_json, msgspec.to_builtins(timings))


def _find_spec(config: KernelsBenchConfig) -> ModelSpec:
    options = ModelConfig(
        model=config.model or "",
        dtype=config.dtype,
        quantization=config.quantization,
        kv_cache_dtype=config.kv_cache_dtype,
        model_impl="llmkit",
    )
    if config.model is not None:
        spec = read_spec(fetch_config(options), options)
        refuse_draft_head(spec, config.model)
        if spec.quantization and spec.quantization.scheme == "gguf":
            raise ConfigError(
                "Dummy weights cannot have GGUF's types. Name the model that the file was made "
                "from, with -q int4 or -q int8."
            )
        return spec
    if config.shape not in SHAPES:
        raise ConfigError(f"--shape cannot be {config.shape!r}: choose from {', '.join(SHAPES)}.")
    spec = SHAPES[config.shape]
    spec = spec if config.dtype == "auto" else msgspec.structs.replace(spec, dtype=config.dtype)
    return with_quantization(spec, Path(), None, options)
