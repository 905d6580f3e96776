"""`llmkit bench serve`."""

import logging

import typer

from llmkit.bench.options.serve import BenchConfig
from llmkit.cli.logs import configure_logging
from llmkit.cli.options import Options, with_options

EXAMPLE = """Exit status: 0 valid, 1 a request or the server failed, 2 bad input,
3 invalid for another reason, 130 interrupted.

Example: llmkit bench serve --input-len 128 --output-len 64 --max-concurrency 8 --num-prompts 64"""

_FAILED, _INVALID, _INTERRUPTED = 1, 3, 130


@with_options(*BenchConfig.sections().values())
def serve(options: Options) -> None:
    """Measure a running server's latency and throughput."""
    config = BenchConfig.from_options(options)
    configure_logging(logging.WARNING)

    from llmkit.bench.serve.display import print_result
    from llmkit.bench.serve.run import run_benchmark

    result = run_benchmark(config)
    print_result(result, config)
    assert result.details
    if result.details.outcome == "interrupted":
        raise typer.Exit(_INTERRUPTED)
    if result.flat["failed"] or result.details.outcome != "completed":
        raise typer.Exit(_FAILED)
    raise typer.Exit(0 if result.details.valid else _INVALID)
