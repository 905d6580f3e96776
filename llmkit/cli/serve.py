"""`llmkit serve`."""

import os
from typing import Annotated

import typer

from llmkit.cli.logs import configure_logging
from llmkit.cli.options import Options, with_options
from llmkit.cli.reasoning_config import read_reasoning_config
from llmkit.config.engine import EngineConfig
from llmkit.config.frontend import FrontendConfig
from llmkit.config.lora import LoraModulesConfig, allows_runtime_updates
from llmkit.config.options import build_section
from llmkit.config.reasoning import ReasoningConfig
from llmkit.config.server import AccessConfig, LogConfig, ServerConfig, ServerSetup

EXAMPLE = "Example: llmkit serve HuggingFaceTB/SmolLM2-135M-Instruct --max-model-len 4k"


@with_options(
    ServerConfig,
    AccessConfig,
    LogConfig,
    *EngineConfig.sections().values(),
    LoraModulesConfig,
    FrontendConfig,
    ReasoningConfig,
)
def serve(
    options: Options,
    dry_run: Annotated[
        bool,
        typer.Option(
            "--dry-run", help="Check the flags, print the settings, and exit without the model."
        ),
    ] = False,
) -> None:
    """Serve a model over OpenAI's and Anthropic's APIs."""
    logs = build_section(LogConfig, options)
    configure_logging(logs.level, as_json=logs.log_format == "json", never_block=True)
    if (key := os.environ.get("VLLM_API_KEY")) is not None:
        options = {"api_key": [key], **options}
    engine = EngineConfig.from_options(options)
    frontend = build_section(FrontendConfig, options)
    reasoning = read_reasoning_config(options, frontend.reasoning_parser)
    server = ServerSetup(
        build_section(ServerConfig, options),
        build_section(AccessConfig, options),
        logs,
        build_section(LoraModulesConfig, options),
    )
    served = server.http.served_model_name or [engine.model.model]
    adapters = server.modules.adapters(engine.lora, served, can_load_later=allows_runtime_updates())
    if dry_run:
        from llmkit.cli.dry_run import check_without_model, print_settings

        check_without_model(engine, frontend, server)
        sections = [getattr(engine, name) for name in engine.sections()]
        print_settings([*server, *sections, frontend, reasoning])
        return

    from llmkit.server.lifecycle import run_server

    run_server(engine, frontend, server, adapters)
