"""Translates the output constraint of a completion or a chat completion."""

import msgspec

from llmkit.errors import RequestError
from llmkit.frontend.chat.conversation import OutputConstraint
from llmkit.frontend.constraints.params import FIELD, StructuredOutputsParams
from llmkit.protocol.openai.requests import GenerationRequest, ResponseFormat

_GUIDED_KINDS = ("json", "regex", "choice", "grammar")


def read_constraint(request: GenerationRequest) -> OutputConstraint:
    """Reads `response_format`, `structured_outputs` or a `guided_*` field. Only one may be set."""
    asked = {
        f"guided_{kind}": {kind: value}
        for kind in _GUIDED_KINDS
        if (value := getattr(request, f"guided_{kind}")) is not None
    }
    if request.structured_outputs is not None:
        given = msgspec.structs.asdict(request.structured_outputs)
        asked[FIELD] = {k: v for k, v in given.items() if v is not None}
    if request.response_format is not None and request.response_format.type != "text":
        asked["response_format"] = _read_response_format(request.response_format)
    if not asked:
        return OutputConstraint()
    field, *others = sorted(asked)
    if others:
        raise RequestError(f"{field} and {others[0]} both fix the output. Send one.", field)
    with OutputConstraint(field).naming_field():
        return OutputConstraint(field, StructuredOutputsParams(**asked[field]))


def _read_response_format(response_format: ResponseFormat) -> dict[str, object]:
    if response_format.type == "json_object":
        return {"json_object": True}
    if response_format.json_schema is None or response_format.json_schema.schema is None:
        raise RequestError(
            "response_format of type json_schema needs json_schema.schema.", "response_format"
        )
    return {"json": response_format.json_schema.schema}
