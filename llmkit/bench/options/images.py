"""Reads the image sizes of `--random-mm-bucket-config`."""

import ast
from typing import Annotated, NamedTuple

import msgspec
from msgspec import Meta

DEFAULT_BUCKETS = "{(256, 256, 1): 0.5, (720, 1280, 1): 0.5}"

# JPEG keeps so little of a smaller image that two of them could come out equal.
_MIN_SIDE, _MAX_SIDE = 8, 8192

_Positive = Annotated[int, Meta(ge=1)]
_Buckets = dict[tuple[_Positive, _Positive, _Positive], Annotated[float, Meta(ge=0, le=1e9)]]


class ImageSize(NamedTuple):
    """The size of an image, in pixels."""

    height: int
    width: int


def read_buckets(text: str) -> dict[ImageSize, float]:
    """Return the weight of each size that can be drawn. Raises ValueError with the reason."""
    try:
        # JSON has no tuples, so its keys are strings.
        pairs = ast.literal_eval(text.strip()).items()
        given = {ast.literal_eval(key) if isinstance(key, str) else key: p for key, p in pairs}
        buckets = msgspec.convert(given, _Buckets)
    except (AttributeError, MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
        raise ValueError(
            f"map each (height, width, frames) to a probability, as in {DEFAULT_BUCKETS}"
        ) from None
    weights = {}
    for bucket, weight in sorted(buckets.items()):
        height, width, frames = bucket
        if not weight:
            continue
        if frames > 1:
            raise ValueError(f"{bucket} is a video, and llmkit sends only images, of 1 frame")
        if min(height, width) < _MIN_SIDE or max(height, width) > _MAX_SIDE:
            raise ValueError(f"the sides of {bucket} must be {_MIN_SIDE} to {_MAX_SIDE} pixels")
        weights[ImageSize(height, width)] = weight
    if not weights:
        raise ValueError("no bucket has a probability above 0")
    return weights


def normalize_buckets(text: str) -> str:
    """Rewrite the buckets in one order and spelling, because reports compare them as text."""
    return str({(*size, 1): weight for size, weight in read_buckets(text).items()})
