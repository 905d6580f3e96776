"""`llmkit complete`."""

from typing import Annotated

import typer

from llmkit.cli.options import Options, with_options
from llmkit.cli.terminal import answer_lines
from llmkit.config.client import ClientConfig
from llmkit.config.options import build_section

EXAMPLE = 'Example: llmkit complete --quick "The capital of France is" --max-tokens 32'


@with_options(ClientConfig)
def complete(
    options: Options,
    max_tokens: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="The longest completion. Default: the server's."),
    ] = None,
) -> None:
    """Continue prompts with the model of a running server."""
    config = build_section(ClientConfig, options)
    limit = {} if max_tokens is None else {"max_tokens": max_tokens}

    from llmkit.cli.client import connect

    with connect(config) as client:

        def answer(text: str) -> None:
            client.print_reply("completions", {"prompt": text, **limit})

        if config.quick is None:
            raise typer.Exit(answer_lines("Type a prompt to continue. Ctrl-D exits.", answer))
        answer(config.quick)
