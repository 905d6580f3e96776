"""Chooses the engine's request ids, which users must be able to recognise in logs and dumps."""

import itertools
import re
from collections import OrderedDict
from collections.abc import Iterable
from weakref import WeakValueDictionary

from llmkit.engine.request import Request

_LONGEST_NAME = 128
_REMEMBERED = 4096
_SERIAL_SEPARATOR = "#"  # escaped in names, so that an id with a serial number can equal no other
_UNSAFE = re.compile(rf"[^ -~]|{_SERIAL_SEPARATOR}")


class RequestIds:
    """Gives choice 0 of `name` the id `name`, and choice 1 `name-1`. A repeat gains `#serial`.

    An id is not reused as soon as its request ends. The supervisor may still suspect that request
    of causing a failure, and a client's retry must not inherit the suspicion.
    """

    def __init__(self) -> None:
        self._recent: OrderedDict[str, None] = OrderedDict()
        self._alive: WeakValueDictionary[str, Request] = WeakValueDictionary()  # of any age
        self._serials = itertools.count(2)

    def propose(self, name: str, count: int) -> list[str]:
        """Returns unused ids for `count` choices, without reserving them."""
        base = _UNSAFE.sub(_escape, name[:_LONGEST_NAME])[:_LONGEST_NAME]
        ids = [f"{base}-{index}" if index else base for index in range(count)]
        if any(id_ in self._recent or id_ in self._alive for id_ in ids):
            serial = next(self._serials)
            return [f"{id_}{_SERIAL_SEPARATOR}{serial}" for id_ in ids]
        return ids

    def claim(self, requests: Iterable[Request]) -> None:
        """Reserves the ids of requests that the engine has accepted."""
        for request in requests:
            self._alive[request.id] = request
            self._recent[request.id] = None
        while len(self._recent) > _REMEMBERED:
            self._recent.popitem(last=False)


def _escape(found: re.Match[str]) -> str:
    return "".join(f"%{byte:02X}" for byte in found[0].encode(errors="replace"))
