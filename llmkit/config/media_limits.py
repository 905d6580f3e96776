"""Reads `--limit-mm-per-prompt`, in each form that a release of vLLM has taken."""

import json
import re
from collections.abc import Mapping
from typing import Any

from llmkit.errors import ConfigError

FLAG = "--limit-mm-per-prompt"
_DEFAULT_COUNT = 999  # as in vLLM


def parse_limits(text: str) -> object:
    """Reads JSON, or the older `image=4,audio=1`."""
    pairs = [re.fullmatch(r"\s*(\w+)\s*=\s*(\d+)\s*", item) for item in text.split(",")]
    if all(pairs):
        return {pair[1].lower(): int(pair[2]) for pair in pairs if pair}
    return json.loads(text)


def count_of(limits: Mapping[str, Any], kind: str) -> int:
    value = limits.get(kind, {})
    count = value.get("count", _DEFAULT_COUNT) if isinstance(value, Mapping) else value
    if type(count) is not int or count < 0:
        raise ConfigError(f"{FLAG} needs a count of 0 or more for {kind}, not {count!r}.")
    return count


def unused_limits(limits: Mapping[str, Any]) -> list[str]:
    """Returns the keys that allow other media, or that give sizes for vLLM's memory profiling."""
    others = [kind for kind in limits if kind != "image" and count_of(limits, kind)]
    sizes = image if isinstance(image := limits.get("image"), Mapping) else ()
    return others + [f"image.{key}" for key in sizes if key != "count"]
