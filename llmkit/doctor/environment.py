"""Describes this machine for a bug report: versions, cores and environment variables."""

import os
import re
from collections.abc import Mapping

from llmkit.engine.recovery.dumps.environment import versions
from llmkit.util.machine import usable_cores
from llmkit.util.redaction import Redactor

_RELEVANT = re.compile(
    r"(CUDA|NVIDIA|NCCL|GLOO|TORCH|PYTORCH|TRITON|NUMBA|OMP|MKL|HF|VLLM|OPENAI|XDG_(CACHE|STATE))_"
    r"|LD_(PRELOAD|LIBRARY_PATH)$|(HTTPS?|NO)_PROXY$",
    re.IGNORECASE,
)


def describe_environment() -> dict[str, str]:
    cores = {"cores": f"{usable_cores()} usable of {os.cpu_count()}"}
    return versions() | cores | shown_variables(os.environ)


def shown_variables(variables: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that affect llmkit, with any secrets in them hidden."""
    redactor = Redactor("(hidden)")
    return {
        name: redactor.variable(name, value)
        for name, value in sorted(variables.items())
        if _RELEVANT.match(name)
    }
