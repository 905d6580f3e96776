"""Token masks, which follow their step as a second message.

A mask depends on the token before it, which may still be in flight when the step is sent. So the
workers run the model, and wait for the masks only before they sample.
"""

from collections.abc import Iterator, Sequence

import msgspec
import numpy as np

from llmkit.engine.scheduler.placement import Span
from llmkit.engine.step import NO_MASK, Ints, Step


class Masks(msgspec.Struct, frozen=True, kw_only=True, tag=True, eq=False):
    """The token masks of one step."""

    step_id: int
    starts: Ints  # one entry per span: where its mask begins in `words`, or NO_MASK
    words: Ints


def mask_words(vocab_size: int) -> int:
    """Return the number of 32-bit words in one mask."""
    return -(-vocab_size // 32)


def compute_masks(spans: Sequence[Span]) -> Iterator[bytes | None]:
    """Yield each span's mask, or None. All earlier steps must be committed first."""
    for span in spans:
        constraint = span.placement.request.constraint
        yield (
            constraint.mask()
            if constraint and span.samples and not span.placement.evicted
            else None
        )


def pack_masks(step_id: int, masks: Sequence[bytes | None]) -> Masks:
    """Pack masks into a message. Equal masks, which are common in JSON strings, are sent once."""
    known: dict[bytes, int] = {}
    starts = [known.setdefault(m, len(known) * len(m) // 4) if m else NO_MASK for m in masks]
    words = np.frombuffer(b"".join(known), np.int32)
    return Masks(step_id=step_id, starts=np.array(starts, np.int32), words=words)


def unpack_masks(step: Step, vocab_size: int) -> list[bytes | None]:
    """Return the mask of each span of a step that holds its masks, or None for no mask."""
    size, starts = mask_words(vocab_size), step.mask_starts.tolist()
    masks = {at: step.masks[at : at + size].tobytes() for at in set(starts) - {NO_MASK}}
    return [masks.get(start) for start in starts]


def with_masks(step: Step, masks: Masks | None) -> Step:
    """Return the step with its masks included. With None, it simply no longer awaits any."""
    if masks is None:
        return msgspec.structs.replace(step, awaits_masks=False)
    assert masks.step_id == step.id, "masks come in the order of their steps"
    return msgspec.structs.replace(
        step, awaits_masks=False, mask_starts=masks.starts, masks=masks.words
    )
