"""Reads a `SurveyRequest` from stdin, and writes the model's spec or the reason for refusing it."""

import json
import os
import sys

import msgspec

from llmkit.checkpoint.fallback import SurveyRequest
from llmkit.checkpoint.spec import ModelSpec
from llmkit.errors import ModelError


def main() -> None:
    request = msgspec.json.decode(sys.stdin.buffer.read(), type=SurveyRequest)
    out = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # keep anything that the model's code prints out of the answer
    if not request.trust_remote_code:
        os.environ["HF_HUB_OFFLINE"] = "1"  # some configs name another model to look up

    from llmkit.models.fallback.builder import ModelBuilder
    from llmkit.models.fallback.survey import survey

    builder = ModelBuilder(request.folder, json.loads(request.document), request.trust_remote_code)
    answer: ModelSpec | str
    try:
        with builder.explaining_errors():
            answer = survey(builder)
    except ModelError as error:
        answer = str(error)
    with out:
        out.write(msgspec.json.encode(answer))


if __name__ == "__main__":
    main()
