"""`llmkit bench kernels`."""

import logging

from llmkit.cli.logs import configure_logging
from llmkit.cli.options import Options, with_options
from llmkit.config.bench_kernels import KernelsBenchConfig
from llmkit.config.options import build_section

EXAMPLE = "Example: llmkit bench kernels --model HuggingFaceTB/SmolLM2-135M-Instruct"


@with_options(KernelsBenchConfig, model_argument=True)
def kernels(options: Options) -> None:
    """Time each kernel at a model's shapes, beside PyTorch and the device's ceilings."""
    config = build_section(KernelsBenchConfig, options)
    configure_logging(logging.WARNING)

    from llmkit.bench.kernels.command import measure_kernels

    measure_kernels(config)
