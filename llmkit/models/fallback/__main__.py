"""Reads a `SurveyRequest` from stdin, and writes the model's spec or the reason for refusing it."""

import json
import os
import sys

import msgspec

from llmkit.checkpoint.fallback import SurveyRequest
from llmkit.checkpoint.spec import ModelSpec
from llmkit.errors import ModelError


def main() -> None:
    question = msgspec.json.decode(sys.stdin.buffer.read(), type=SurveyRequest)
    out = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a model's code prints is no part of the answer
    if not question.trust_remote_code:
        os.environ["HF_HUB_OFFLINE"] = "1"  # some configs name another model to look up

    from llmkit.models.fallback.builder import Recipe
    from llmkit.models.fallback.survey import survey

    recipe = Recipe(question.folder, json.loads(question.document), question.trust_remote_code)
    answer: ModelSpec | str
    try:
        with recipe.refusing():
            answer = survey(recipe)
    except ModelError as error:
        answer = str(error)
    with out:
        out.write(msgspec.json.encode(answer))


if __name__ == "__main__":
    main()
