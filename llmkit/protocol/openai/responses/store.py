"""Keeps finished responses in memory, for `previous_response_id` and for retrieval."""

import threading
from collections import OrderedDict
from typing import NamedTuple

import msgspec

from llmkit.frontend.checks import short_repr
from llmkit.protocol.common.errors import NotFoundError
from llmkit.protocol.openai.responses.wire import ResponseObject

_OVERHEAD_BYTES = 512  # of the Python objects for a response, or for one of its items


class _Entry(NamedTuple):
    """Held as JSON, whose size is known. No entry needs another, so any can be evicted."""

    body: bytes
    inputs: bytes  # the list of all items before the output, those of earlier turns included
    outputs: dict[str, bytes]  # by id

    @property
    def conversation(self) -> list[bytes]:
        return [self.inputs, *self.outputs.values()]

    @property
    def size(self) -> int:
        return sum(_OVERHEAD_BYTES + len(part) for part in (self.body, *self.conversation))


class ResponseStore:
    """Above its limit, it drops the responses that were used longest ago. It is thread-safe."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.held = 0  # bytes
        self._entries: OrderedDict[str, _Entry] = OrderedDict()
        self._by_item: dict[str, str] = {}
        self._lock = threading.RLock()

    def put(self, response: ResponseObject, inputs: bytes) -> bool:
        """Stores a response, unless it is larger than the store."""
        outputs = {str(item.id): msgspec.json.encode(item) for item in response.output}
        entry = _Entry(msgspec.json.encode(response), inputs, outputs)
        if entry.size > self.limit:
            return False
        with self._lock:
            self._entries[response.id] = entry
            self._by_item |= dict.fromkeys(outputs, response.id)
            self.held += entry.size
            while self.held > self.limit:
                self.delete(next(iter(self._entries)))
        return True

    def body(self, response_id: str) -> bytes:
        return self._use(response_id, "response_id").body

    def conversation(self, response_id: str) -> list[bytes]:
        """Returns the JSON of the list of a response's inputs, and then of each output item."""
        return self._use(response_id, "previous_response_id").conversation

    def item(self, item_id: str, path: str) -> bytes:
        """Returns the JSON of an output item."""
        with self._lock:
            if item_id not in self._by_item:
                raise self._missing(path, item_id, "the output of a stored response")
            return self._use(self._by_item[item_id], path).outputs[item_id]

    def delete(self, response_id: str) -> None:
        with self._lock:
            entry = self._use(response_id, "response_id")
            del self._entries[response_id]
            for item_id in entry.outputs:
                del self._by_item[item_id]
            self.held -= entry.size

    def _use(self, response_id: str, field: str) -> _Entry:
        with self._lock:
            if response_id not in self._entries:
                raise self._missing(field, response_id, "stored")
            self._entries.move_to_end(response_id)
            return self._entries[response_id]

    def _missing(self, path: str, given: str, what: str) -> NotFoundError:
        return NotFoundError(
            f"{path} names {short_repr(given)}, which is not {what}. This server keeps the latest "
            f"{self.limit} bytes of responses (--max-stored-response-bytes) until it stops. Send "
            "the whole conversation instead.",
            path.partition("[")[0],
        )
