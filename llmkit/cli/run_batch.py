"""`llmkit run-batch`."""

import logging

import typer

from llmkit.cli.logs import configure_logging
from llmkit.cli.options import Options, with_options
from llmkit.cli.reasoning_config import read_reasoning_config
from llmkit.config.batch import FilesConfig, RowOptions, VllmBatchConfig
from llmkit.config.engine import EngineConfig
from llmkit.config.frontend import FrontendConfig
from llmkit.config.lora import LoraModulesConfig
from llmkit.config.options import build_section
from llmkit.config.reasoning import ReasoningConfig

logger = logging.getLogger(__name__)

EXAMPLE = (
    "Example: llmkit run-batch --model HuggingFaceTB/SmolLM2-135M-Instruct "
    "-i batch.jsonl -o results.jsonl"
)


@with_options(
    FilesConfig,
    *EngineConfig.sections().values(),
    LoraModulesConfig,
    FrontendConfig,
    ReasoningConfig,
    VllmBatchConfig,
    spare_workers=False,
)
def run_batch(options: Options) -> None:
    """Run an OpenAI batch file, with the flags and output of vllm run-batch."""
    engine = EngineConfig.from_options(options)
    frontend = build_section(FrontendConfig, options)
    read_reasoning_config(options, frontend.reasoning_parser)
    files = build_section(FilesConfig, options)
    unsupported = build_section(VllmBatchConfig, options)
    configure_logging(logging.WARNING)
    for notice in unsupported.notices():
        logger.warning("%s", notice)
    served = files.served_model_name or [engine.model.model]
    adapters = build_section(LoraModulesConfig, options).adapters(engine.lora, served)

    from llmkit.offline.job import run_file

    raise typer.Exit(run_file(engine, frontend, files, RowOptions(), adapters, batch_only=True))
