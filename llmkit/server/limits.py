"""Bounds on requests, so that no client can take the host's memory or its event loop."""

from collections.abc import Sequence

from llmkit.errors import RequestError
from llmkit.frontend.inputs.prompts import Prompt
from llmkit.frontend.sampling import SamplingParams

MAX_CONNECTIONS = 2**14  # or fewer, if the system allows too few open files
MAX_PIPELINED_REQUESTS = 32  # on one connection
MAX_HEAD_BYTES = 64 * 2**10
MAX_BODY_BYTES = 16 * 2**20
MAX_ARRIVING_BYTES = 512 * 2**20  # of all bodies together
SMALL_BODY_BYTES = 64 * 2**10  # such a body is taken even then
MAX_NESTING = 128  # of JSON arrays and objects
MAX_CONTAINERS = 2**17  # the number of those
MAX_VALUES = 2**21
MAX_CHOICES = 4096  # prompts times `n`
MAX_PROMPT_TOKENS = 2**24  # over all choices
MAX_PROMPT_LOGPROBS = 2**21  # over all choices, alternatives included


def check_choice_count(prompts: int, n: int) -> None:
    if prompts * n > MAX_CHOICES:
        raise RequestError(
            f"prompt holds {prompts} prompts and n is {n}, but a request may ask for "
            f"{MAX_CHOICES} choices at most. Split it.",
            "prompt",
        )


def check_volume(prompts: Sequence[Prompt], params: SamplingParams) -> None:
    """A single choice always passes: it could not be split."""
    if len(prompts) * params.n == 1:
        return
    tokens = params.n * sum(len(prompt.token_ids) for prompt in prompts)
    if tokens > MAX_PROMPT_TOKENS:
        raise RequestError(
            f"prompt has {tokens} tokens over all of its choices, but a request may have "
            f"{MAX_PROMPT_TOKENS} at most. Split it.",
            "prompt",
        )
    count = 0 if params.prompt_logprobs is None else tokens * (params.prompt_logprobs + 1)
    if count > MAX_PROMPT_LOGPROBS:
        raise RequestError(
            f"prompt would be given {count} logprobs over all of its choices, but a reply may hold "
            f"{MAX_PROMPT_LOGPROBS} at most. Split the request, or ask for fewer alternatives.",
            "prompt",
        )
