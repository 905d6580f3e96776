"""Shortens a prompt that has images, without cutting one."""

from collections.abc import Sequence
from typing import Literal

from llmkit.engine.crops import PlacedCrop
from llmkit.frontend.images.messages import ProcessedImage
from llmkit.frontend.images.placeholders import Placeholders


def image_spans(
    placeholders: Placeholders, images: Sequence[ProcessedImage], crops: Sequence[PlacedCrop]
) -> list[range]:
    """Returns the positions of each image's tokens, with the markers around its crops."""
    spans, first = [], 0
    for image in images:
        before, after = placeholders.margins(image)
        last = first + len(image.crops) - 1
        spans.append(range(max(crops[first].start - before, 0), crops[last].end + after))
        first = last + 1
    return spans


def widen_cut(cut: range, spans: Sequence[range], side: Literal["left", "right"]) -> range:
    """Extends the positions that truncation drops, so that an image goes whole or stays whole."""
    if side == "right":
        return range(next((s.start for s in spans if cut.start in s), cut.start), cut.stop)
    return range(cut.start, next((s.stop for s in spans if cut.stop - 1 in s), cut.stop))
