"""Loads a model, streams its answer to one prompt, and shuts it down."""

from collections.abc import Callable

from llmkit.frontend.chat.template import ChatOptions
from llmkit.frontend.inputs.prompts import Prompt
from llmkit.frontend.service import Job, Service, Setup, open_service


async def stream_answer(
    setup: Setup,
    text: str,
    write: Callable[[str], None],
    *,
    system: str | None,
    raw: bool,
    **sampling: float | None,
) -> None:
    """Passes the answer to `write` in pieces, as it is generated.

    `text` is sent as a user's message, unless `raw` is set or the model has no chat template.
    """
    setup.defaults.fill(**sampling)  # refuses a bad value before the model loads
    async with open_service(setup) as service:
        prompt = await _encode(service, text, system, raw)
        with await service.generate(
            Job("run", [prompt], service.defaults.fill(**sampling))
        ) as generation:
            async for [delta] in generation.stream():
                write(delta.text)
        write("\n")


async def _encode(service: Service, text: str, system: str | None, raw: bool) -> Prompt:
    if system is None and (raw or not service.tokenizer.has_chat_template):
        return (await service.encoder.encode([text]))[0]
    messages = [] if system is None else [{"role": "system", "content": system}]
    messages.append({"role": "user", "content": text})
    return (await service.encoder.encode_chats([messages], ChatOptions()))[0]
