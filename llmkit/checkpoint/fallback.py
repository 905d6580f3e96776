"""Describes a model that has no family here, and that transformers is to run.

Only transformers' model code knows its shapes, and that imports torch. So a child process builds
the model without weights, and follows one pass through it.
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
    folder: str
    document: str  # config.json with its overrides. As text, since it may hold NaN.
    trust_remote_code: bool


def survey(folder: Path, document: dict[str, Any], dtype: DType, *, trusted: bool) -> ModelSpec:
    """Raises ModelError, with the reason, if the model would not run as it does in transformers."""
    if not document.get("model_type"):
        raise cannot_run(document, "its config.json has no `model_type`")
    text = json.dumps(document)
    answer = _ask(SurveyRequest(folder=str(folder), document=text, trust_remote_code=trusted))
    if isinstance(answer, str):
        raise ModelError(answer)
    return msgspec.structs.replace(answer, dtype=dtype)


def cannot_run(
    document: dict[str, Any], reason: str, remedy: str = "choose another model"
) -> ModelError:
    names, kind = document.get("architectures"), document.get("model_type")
    what = f"the architecture {names[0]!r}" if names else f"the model type {kind!r}"
    reason = " ".join(reason.split()).rstrip(".")[:300]
    return ModelError(f"llmkit cannot run {what} through transformers, since {reason}: {remedy}.")


@functools.cache
def _ask(question: SurveyRequest) -> ModelSpec | str:
    child = subprocess.run(
        # -P: a file in the user's folder must not shadow a module.
        [sys.executable, "-P", "-m", "llmkit.models.fallback"],
        input=msgspec.json.encode(question),
        capture_output=True,
        env=child_environment(),
    )
    try:
        answer: ModelSpec | str = msgspec.json.decode(child.stdout, type=ModelSpec | str)
    except msgspec.DecodeError:
        said = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        reason = f"its code ended with the status {child.returncode} ({said!r})"
        raise cannot_run(json.loads(question.document), reason, "run llmkit doctor") from None
    return answer
