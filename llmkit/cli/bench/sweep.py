"""`llmkit bench sweep`."""

import logging
from typing import Annotated

import typer

from llmkit.bench.options.serve import BenchConfig
from llmkit.bench.options.sweep import CELL_SECTIONS, SWEEP_SECTIONS
from llmkit.cli.command import VllmStyleCommand
from llmkit.cli.logs import configure_logging
from llmkit.cli.options import Options, with_options
from llmkit.errors import ConfigError

EXAMPLE = """A number or a choice may be a list with commas, which makes an axis of the grid.
Without --num-prompts or --duration, a cell runs for 30 s at a rate, and sends four requests for
each of --max-concurrency, but at least 16.

Exit status: 0 every cell is good, 1 a cell is marked, 2 bad input, 3 a run is invalid,
130 interrupted.

Examples:
  M=HuggingFaceTB/SmolLM2-135M-Instruct
  llmkit bench sweep --model $M --input-len 32,128 --output-len 16 --max-concurrency 1,8 -o results
  llmkit bench sweep burst --base-url http://127.0.0.1:8000
  llmkit bench sweep --model $M --input-len 128 --output-len 64 --slo ttft:p99:500 --target-rps 100
  llmkit bench sweep serve --serve-cmd "vllm serve $M" --bench-cmd "vllm bench serve --model $M" \\
    --serve-params serve.json --bench-params bench.json"""


@with_options(*SWEEP_SECTIONS, *CELL_SECTIONS)
def sweep(
    options: Options,
    target: Annotated[
        str | None,
        typer.Argument(
            metavar="FILE",
            help="A YAML file of options; a ready one: batching, burst, capacity, engines or "
            "lengths; or `serve` for vLLM's defaults.",
        ),
    ] = None,
) -> None:
    """Benchmark a grid of loads and server flags, or search for the highest rate."""
    configure_logging(logging.WARNING)

    from llmkit.bench.sweep.command import run_sweep
    from llmkit.bench.sweep.settings import merge_settings

    raise typer.Exit(run_sweep(merge_settings(target, options, parse_bench_flags)))


def parse_bench_flags(words: list[str]) -> Options:
    """The options that `llmkit bench serve` would get from these words."""
    found: dict[str, object] = {}
    parser = typer.Typer(add_completion=False, context_settings={"help_option_names": []})

    @parser.command(cls=VllmStyleCommand)
    @with_options(*BenchConfig.sections().values())
    def collect(options: Options) -> None:
        found.update(options)

    try:
        parser(words, standalone_mode=False)
    except typer.TyperException:  # its message would quote the word, which may be a secret
        raise ConfigError("--bench-cmd has a word that belongs to no flag.") from None
    except ConfigError as error:
        raise ConfigError(f"--bench-cmd: {error}") from None
    return found
