"""Decides from the weights whether a model's LM head is really tied to its embedding.

Some checkpoints keep `tie_word_embeddings` from their base model and store a head of their own.
vLLM and transformers then use that head. Others store a second copy of the embedding, or store it
only as the head.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from llmkit.checkpoint.family import rename_tensor
from llmkit.checkpoint.files import unreadable
from llmkit.checkpoint.header import StoredTensor, read_header

_HEAD = re.compile(r"lm_head\.(weight|qweight|weight_packed)")
_EMBEDDING = "model.embed_tokens.weight"
_CHUNK_BYTES = 2**20


class _TensorLocation(NamedTuple):
    path: Path
    data_start: int
    tensor: StoredTensor


def has_own_head(paths: Iterable[Path], renames: Mapping[str, str]) -> bool:
    """Whether the weight files have an LM head that is not an exact copy of the embedding."""
    head = embedding = None
    has_embedding = False  # in any format
    for path in paths:
        start, tensors = read_header(path)
        for name, tensor in tensors.items():
            renamed = rename_tensor(name, renames)
            has_embedding |= renamed.startswith("model.embed_tokens.")
            if _HEAD.fullmatch(renamed):
                head = _TensorLocation(path, start, tensor)
            elif renamed == _EMBEDDING:
                embedding = _TensorLocation(path, start, tensor)
    if not head or not embedding:
        return head is not None and has_embedding
    if (head.tensor.dtype, head.tensor.shape) != (embedding.tensor.dtype, embedding.tensor.shape):
        return True
    return any(a != b for a, b in zip(_chunks(head), _chunks(embedding), strict=True))


def _chunks(location: _TensorLocation) -> Iterator[bytes]:
    first, end = location.tensor.data_offsets
    try:
        with location.path.open("rb") as file:
            file.seek(location.data_start + first)
            for offset in range(first, end, _CHUNK_BYTES):
                yield file.read(min(_CHUNK_BYTES, end - offset))
    except OSError as error:
        raise unreadable(location.path, error) from None
