"""`llmkit serve`."""

import logging
import os

from llmkit.cli.logs import configure_logging
from llmkit.cli.options import Options, with_options
from llmkit.config.engine import EngineConfig
from llmkit.config.frontend import FrontendConfig
from llmkit.config.options import build_section
from llmkit.config.server import AccessConfig, LogConfig, ServerConfig, ServerSetup

EXAMPLE = "Example: llmkit serve HuggingFaceTB/SmolLM2-135M-Instruct --max-model-len 4k"


@with_options(
    ServerConfig, AccessConfig, LogConfig, *EngineConfig.sections().values(), FrontendConfig
)
def serve(options: Options) -> None:
    """Serve a model over the OpenAI API."""
    logs = build_section(LogConfig, options)
    configure_logging(logging.INFO, as_json=logs.log_format == "json", never_block=True)
    if (key := os.environ.get("VLLM_API_KEY")) is not None:
        options = {"api_key": [key], **options}
    engine = EngineConfig.from_options(options)
    frontend = build_section(FrontendConfig, options)
    server = ServerSetup(
        build_section(ServerConfig, options), build_section(AccessConfig, options), logs
    )

    from llmkit.server.lifecycle import run_server

    run_server(engine, frontend, server)
