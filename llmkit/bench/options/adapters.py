"""How a benchmark shares its requests among LoRA adapters."""

import itertools
import random
from collections.abc import Iterator, Sequence
from typing import Annotated, Literal, TypeVar

from llmkit.config.options import Option

T = TypeVar("T")

Assignment = Annotated[
    Literal["random", "round-robin"], Option("How each request gets one of the adapters.")
]


def assign(adapters: Sequence[T], assignment: Assignment, generator: random.Random) -> Iterator[T]:
    """Yield the adapter of each request, without end."""
    if assignment == "round-robin":
        return itertools.cycle(adapters)
    return (generator.choice(adapters) for _ in itertools.count())
