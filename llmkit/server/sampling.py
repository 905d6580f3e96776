"""Reads the fields that both routes take."""

import re

from llmkit.errors import RequestError
from llmkit.frontend.checks import refusal
from llmkit.frontend.inputs.defaults import Defaults
from llmkit.frontend.inputs.prompts import Truncation
from llmkit.frontend.sampling import SamplingParams
from llmkit.protocol.requests import GenerationRequest
from llmkit.server.forms import OutputConstraint
from llmkit.server.writer import ReplyContext

# The fields that a body and `SamplingParams` share, by name and by meaning.
_SHARED = [
    name for name in SamplingParams.__struct_fields__ if name in GenerationRequest.__struct_fields__
]


def sampling_params(
    request: GenerationRequest, defaults: Defaults, form: OutputConstraint, **of_route: int | None
) -> SamplingParams:
    """`of_route` holds the fields whose meaning depends on the route."""
    shared = {name: getattr(request, name) for name in _SHARED}
    return defaults.fill(**shared | of_route | {"structured_outputs": form.params})


def truncation(
    request: GenerationRequest, max_tokens: int | None, max_model_len: int
) -> Truncation | None:
    """-1 keeps as much as leaves room for `max_tokens`."""
    keep = request.truncate_prompt_tokens
    if keep is None:
        return None
    if keep == 0 or keep < -1:
        raise refusal("truncate_prompt_tokens", "at least 1, or -1 for as many as fit", keep)
    if keep == -1 and (keep := max_model_len - (max_tokens or 1)) < 1:
        raise RequestError(
            f"truncate_prompt_tokens would keep nothing: an output of {max_tokens} tokens fills "
            f"the maximum context length of {max_model_len}.",
            "truncate_prompt_tokens",
        )
    return Truncation(keep, request.truncation_side)


def priority(request: GenerationRequest, context: ReplyContext) -> int:
    if (header := context.priority_header) is None:
        return request.priority
    if not re.fullmatch(r"[-+]?[0-9]{1,18}", header):
        raise RequestError("The header X-Vllm-Priority must be a whole number.", "priority")
    return int(header)
