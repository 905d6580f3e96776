"""The entry point: registers the commands, and prints each expected error as one line."""

import os
import sys
from collections.abc import Sequence
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

import llmkit
from llmkit.cli import chat, complete, doctor, replay, run, run_batch, serve
from llmkit.cli.command import CommandGroup, ForwardingCommand, VllmStyleCommand
from llmkit.cli.engine_command import EngineCommand
from llmkit.cli.logs import print_error
from llmkit.errors import ConfigError, LLMKitError
from llmkit.util.interruptible_download import exit_if_download_abandoned

_USAGE_ERROR = 2
_INTERRUPTED = 130
_CONTEXT: dict[str, Any] = {"help_option_names": ["-h", "--help"], "max_content_width": 100}


class _MainGroup(CommandGroup):
    def resolve_command(self, ctx: Any, args: list[str]) -> tuple[str | None, Any, list[str]]:
        """Let shell completion see the commands of `bench`, which are otherwise loaded late."""
        name, command, rest = super().resolve_command(ctx, args)
        return name, _bench_group() if ctx.resilient_parsing and name == "bench" else command, rest


app = typer.Typer(
    cls=_MainGroup,
    rich_markup_mode=None,  # Rich's tables cut long flags short, and double the time to help
    pretty_exceptions_enable=False,  # its tracebacks can show locals, and so secrets
    context_settings=_CONTEXT,
    epilog="Example: llmkit serve HuggingFaceTB/SmolLM2-135M-Instruct",
)
app.command(cls=EngineCommand, epilog=serve.EXAMPLE)(serve.serve)
app.command(cls=EngineCommand, epilog=run.EXAMPLE)(run.run)
app.command(cls=EngineCommand, epilog=run_batch.EXAMPLE)(run_batch.run_batch)
app.command(cls=VllmStyleCommand, epilog=chat.EXAMPLE)(chat.chat)
app.command(cls=VllmStyleCommand, epilog=complete.EXAMPLE)(complete.complete)
app.command(cls=VllmStyleCommand, epilog=replay.EXAMPLE)(replay.replay)
app.command(cls=VllmStyleCommand, epilog=doctor.EXAMPLE)(doctor.doctor)


@app.command(cls=ForwardingCommand)
def bench(context: typer.Context) -> None:
    """Benchmark llmkit, or any server with the OpenAI API."""
    status = _bench_group().main(context.args, "llmkit bench", standalone_mode=False, **_CONTEXT)
    raise typer.Exit(status or 0)


def _bench_group() -> TyperGroup:
    # Imported late: building its hundreds of flags would double every other command's start time.
    from llmkit.cli.bench import app as commands

    return typer.main.get_group(commands)


def _print_version(context: typer.Context, wanted: bool) -> None:
    if wanted and not context.resilient_parsing:
        print(llmkit.__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Serve language models with vLLM's flags and API, and replay the step that crashed."""


def main(args: Sequence[str] | None = None) -> int:
    """Run the command line, and return the exit status."""
    status = _run(sys.argv[1:] if args is None else args)
    exit_if_download_abandoned(status)
    return status


def _run(args: Sequence[str]) -> int:
    # The kernels need the cores, and the tokenizer's thread pool would take all of them.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    try:
        return int(app(list(args) or ["--help"], prog_name="llmkit", standalone_mode=False) or 0)
    except typer.TyperException as error:
        return _fail(f"{_as_sentence(error.format_message())} See --help.", _USAGE_ERROR)
    except LLMKitError as error:
        return _fail(str(error), _USAGE_ERROR if isinstance(error, ConfigError) else 1)
    except (KeyboardInterrupt, typer.Abort):
        return _INTERRUPTED


def _as_sentence(text: str) -> str:
    return text if text.endswith((".", "?")) else f"{text}."


def _fail(message: str, status: int) -> int:
    print_error(message)
    return status
