"""`llmkit bench throughput`."""

import logging

from llmkit.bench.options.offline import OfflineConfig, ThroughputConfig
from llmkit.bench.options.workload import WorkloadConfig
from llmkit.cli.logs import configure_logging
from llmkit.cli.options import Options, with_options
from llmkit.config.engine import EngineConfig
from llmkit.config.frontend import FrontendConfig
from llmkit.config.options import build_section

EXAMPLE = (
    "Example: llmkit bench throughput --model HuggingFaceTB/SmolLM2-135M-Instruct "
    "--input-len 128 --output-len 64 --num-prompts 32"
)


@with_options(
    ThroughputConfig,
    OfflineConfig,
    WorkloadConfig,
    *EngineConfig.sections().values(),
    FrontendConfig,
    spare_workers=False,
)
def throughput(options: Options) -> None:
    """Time the engine on many prompts at once, with no server."""
    if "dataset_path" in options:  # vLLM's default for a file
        options = {"dataset_name": "sharegpt", **options}
    engine, frontend = EngineConfig.from_options(options), build_section(FrontendConfig, options)
    config, offline = (
        build_section(ThroughputConfig, options),
        build_section(OfflineConfig, options),
    )
    workload = build_section(WorkloadConfig, options)
    configure_logging(logging.WARNING)

    from llmkit.bench.offline.throughput import measure_throughput

    measure_throughput(engine, frontend, offline, config, workload)
