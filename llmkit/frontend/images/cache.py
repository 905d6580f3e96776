"""Keeps processed images, so that a conversation's later turns do not decode them again."""

import hashlib
from collections import OrderedDict
from typing import Any

import msgspec

from llmkit.frontend.images.messages import ImageData, ProcessedImage

_CROP_OVERHEAD = 512  # bytes of Python objects, which matter for tiny images


def cache_key(image: ImageData, settings: dict[str, Any]) -> bytes:
    described = (msgspec.structs.replace(image, data=b""), settings)
    digest = hashlib.sha256(msgspec.msgpack.encode(described, order="deterministic"))
    digest.update(image.data)
    return digest.digest()


class ImageCache:
    """Holds up to `capacity` bytes, and drops the least recently used images first."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._images: OrderedDict[bytes, ProcessedImage] = OrderedDict()
        self._size = 0

    def get(self, key: bytes) -> ProcessedImage | None:
        if key in self._images:
            self._images.move_to_end(key)
        return self._images.get(key)

    def put(self, key: bytes, image: ProcessedImage) -> None:
        if key in self._images or _size_of(image) > self._capacity:
            return
        self._images[key] = image
        self._size += _size_of(image)
        while self._size > self._capacity:
            self._size -= _size_of(self._images.popitem(last=False)[1])

    def clear(self) -> None:
        self._images.clear()
        self._size = 0


def _size_of(image: ProcessedImage) -> int:
    return sum(len(crop.pixels) + _CROP_OVERHEAD for crop in image.crops)
