"""The options that `llmkit chat` and `llmkit complete` share."""

from typing import Annotated

from llmkit.config.options import Option, Section


class ClientConfig(Section, frozen=True, kw_only=True):
    """Options"""

    url: Annotated[str, Option("The base URL of a server with the OpenAI API.")] = (
        "http://localhost:8000/v1"
    )
    model_name: Annotated[
        str | None, Option("The model to ask. Default: the first that the server lists.")
    ] = None
    api_key: Annotated[
        str | None, Option("The server's key. Default: OPENAI_API_KEY.", secret=True)
    ] = None
    quick: Annotated[
        str | None, Option("Send this one prompt, print the reply and exit.", aliases=("-q",))
    ] = None
    stats: Annotated[
        bool, Option("After each reply, print the time to its first token and its tokens a second.")
    ] = False
