"""`llmkit bench latency`."""

import logging

from llmkit.bench.options.offline import LatencyConfig, OfflineConfig
from llmkit.cli.logs import configure_logging
from llmkit.cli.options import Options, with_options
from llmkit.config.engine import EngineConfig
from llmkit.config.frontend import FrontendConfig
from llmkit.config.options import build_section

EXAMPLE = (
    "Example: llmkit bench latency --model HuggingFaceTB/SmolLM2-135M-Instruct "
    "--batch-size 1 --num-iters-warmup 1 --num-iters 5"
)


@with_options(
    LatencyConfig,
    OfflineConfig,
    *EngineConfig.sections().values(),
    FrontendConfig,
    spare_workers=False,
    enable_prefix_caching=False,
)
def latency(options: Options) -> None:
    """Time the engine on one batch, again and again, with no server."""
    engine, frontend = EngineConfig.from_options(options), build_section(FrontendConfig, options)
    config, offline = build_section(LatencyConfig, options), build_section(OfflineConfig, options)
    configure_logging(logging.WARNING)

    from llmkit.bench.offline.latency import measure_latency

    measure_latency(engine, frontend, offline, config)
