"""Reads the several spellings by which a request fixes the form of its output."""

from collections.abc import Iterator
from contextlib import contextmanager

import msgspec

from llmkit.errors import RequestError
from llmkit.frontend.constraints.params import FIELD, StructuredOutputsParams
from llmkit.protocol.requests import GenerationRequest, ResponseFormat

_GUIDED = ("json", "regex", "choice", "grammar")


class OutputConstraint(msgspec.Struct, frozen=True):
    field: str = FIELD  # the one that asked for it, which a refusal must name
    params: StructuredOutputsParams | None = None


@contextmanager
def blaming(field: str) -> Iterator[None]:
    """Report a refused form under the field that asked for it."""
    try:
        yield
    except RequestError as error:
        if error.param != FIELD:
            raise
        message = str(error) if field in str(error) else f"{field} is refused. {error}"
        raise RequestError(message, field) from None


def read_form(request: GenerationRequest) -> OutputConstraint:
    asked = {
        f"guided_{kind}": {kind: value}
        for kind in _GUIDED
        if (value := getattr(request, f"guided_{kind}")) is not None
    }
    if request.structured_outputs is not None:
        given = msgspec.structs.asdict(request.structured_outputs)
        asked[FIELD] = {k: v for k, v in given.items() if v is not None}
    if request.response_format is not None and request.response_format.type != "text":
        asked["response_format"] = _translate(request.response_format)
    if not asked:
        return OutputConstraint()
    field, *others = sorted(asked)
    if others:
        raise RequestError(f"{field} and {others[0]} both fix the output. Send one.", field)
    with blaming(field):
        return OutputConstraint(field, StructuredOutputsParams(**asked[field]))


def _translate(response_format: ResponseFormat) -> dict[str, object]:
    if response_format.type == "json_object":
        return {"json_object": True}
    if response_format.json_schema is None or response_format.json_schema.schema is None:
        raise RequestError(
            "response_format of type json_schema needs json_schema.schema.", "response_format"
        )
    return {"json": response_format.json_schema.schema}
