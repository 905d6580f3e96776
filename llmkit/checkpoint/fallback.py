"""Describes a model that has no native family, so that transformers' code can run it.

Only that code knows the model's shapes, and it imports torch, which the host must not. So a child
process surveys the model: it builds it without weights, and traces one forward pass.
"""

import functools
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import msgspec

from llmkit.checkpoint.spec import DType, ModelSpec
from llmkit.errors import ModelError
from llmkit.util.children import child_environment

FALLBACK = "transformers"  # the `family` of such a model


class SurveyRequest(msgspec.Struct, frozen=True, kw_only=True):
    """What the child process needs to build the model."""

    folder: str
    document: str  # config.json with its overrides. It is text because it may hold NaN.
    trust_remote_code: bool


def survey(folder: Path, document: dict[str, Any], dtype: DType, *, trusted: bool) -> ModelSpec:
    """Get the model's spec from a child process.

    Raises ModelError, with the reason, if llmkit would not give the same results as transformers.
    """
    if not document.get("model_type"):
        raise cannot_run(document, "its config.json has no `model_type`")
    text = json.dumps(document)
    answer = _survey_in_child(
        SurveyRequest(folder=str(folder), document=text, trust_remote_code=trusted)
    )
    if isinstance(answer, str):
        raise ModelError(answer)
    return msgspec.structs.replace(answer, dtype=dtype)


def cannot_run(
    document: dict[str, Any], reason: str, remedy: str = "choose another model"
) -> ModelError:
    """Build the error for a model that the transformers fallback cannot run."""
    names, kind = document.get("architectures"), document.get("model_type")
    what = f"the architecture {names[0]!r}" if names else f"the model type {kind!r}"
    reason = " ".join(reason.split()).rstrip(".")[:300]
    return ModelError(f"llmkit cannot run {what} through transformers, since {reason}: {remedy}.")


@functools.cache
def _survey_in_child(request: SurveyRequest) -> ModelSpec | str:
    child = subprocess.run(
        # -P: a file in the user's folder must not shadow a module.
        [sys.executable, "-P", "-m", "llmkit.models.fallback"],
        input=msgspec.json.encode(request),
        capture_output=True,
        env=child_environment(),
    )
    try:
        answer: ModelSpec | str = msgspec.json.decode(child.stdout, type=ModelSpec | str)
    except msgspec.DecodeError:
        last_line = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        reason = f"its code ended with the status {child.returncode} ({last_line!r})"
        raise cannot_run(json.loads(request.document), reason, "run llmkit doctor") from None
    return answer
