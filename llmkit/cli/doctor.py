"""`llmkit doctor`."""

import logging
from collections.abc import Iterable

import typer

from llmkit.cli.logs import configure_logging
from llmkit.cli.options import Options, with_options
from llmkit.config.doctor import DoctorConfig
from llmkit.config.engine import CacheConfig, EngineConfig, ModelConfig, SchedulerConfig
from llmkit.config.lora import LoraConfig
from llmkit.config.options import build_section, fields_of, flag_name
from llmkit.config.speculation import SpeculationConfig
from llmkit.errors import ConfigError

EXAMPLE = (
    "It exits with 1 if a check fails.\n\nExample: llmkit doctor --tensor-parallel-size 4\n"
    "Example: llmkit doctor --model Qwen/Qwen3-32B -tp 2 --device-memory 80G"
)
_MODEL_SECTIONS = (ModelConfig, CacheConfig, SchedulerConfig, SpeculationConfig, LoraConfig)


@with_options(DoctorConfig, *_MODEL_SECTIONS, model_argument=True, model=None)
def doctor(options: Options) -> None:
    """Check this machine for common problems, or with --model, whether that model fits."""
    config = build_section(DoctorConfig, options)
    configure_logging(logging.WARNING)

    from llmkit.doctor.command import run, run_for_model

    if options["model"] is None:
        model_options = [field.name for section in _MODEL_SECTIONS for field in fields_of(section)]
        layout_options = ["device_memory", "pipeline_parallel_size", "data_parallel_size"]
        _refuse(options, [*layout_options, *model_options], "needs --model")
        raise typer.Exit(0 if run(config) else 1)
    _refuse(options, ["kernels", "dump_dir", "max_cpu_loras"], "has no use beside --model")
    raise typer.Exit(0 if run_for_model(config, EngineConfig.from_options(options)) else 1)


def _refuse(options: Options, names: Iterable[str], why: str) -> None:
    for name in names:
        if options.get(name) is not None:
            raise ConfigError(f"{flag_name(name)} {why}.")
