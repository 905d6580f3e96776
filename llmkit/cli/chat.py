"""`llmkit chat`."""

from typing import Annotated

import typer

from llmkit.cli.options import Options, with_options
from llmkit.cli.terminal import answer_lines
from llmkit.config.client import ClientConfig
from llmkit.config.options import build_section

EXAMPLE = 'Example: llmkit chat --quick "Why is the sky blue?"'


@with_options(ClientConfig)
def chat(
    options: Options,
    system_prompt: Annotated[
        str | None, typer.Option(metavar="TEXT", help="A system message to put first.")
    ] = None,
) -> None:
    """Chat with the model of a running server."""
    config = build_section(ClientConfig, options)
    messages = [] if system_prompt is None else [{"role": "system", "content": system_prompt}]

    from llmkit.cli.client import connect

    with connect(config) as client:

        def answer(text: str) -> None:
            question = {"role": "user", "content": text}
            reply = client.print_reply("chat/completions", {"messages": [*messages, question]})
            # A turn that failed is left out, so that the conversation can go on.
            messages.extend([question, {"role": "assistant", "content": reply}])

        if config.quick is None:
            raise typer.Exit(answer_lines("Type a message. Ctrl-D ends the chat.", answer))
        answer(config.quick)
