"""A few streams that are read at once, so that something can happen in the middle of them."""

import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import psutil

from tests.support.rig import MARKERS
from tests.support.servers import PATIENCE, wait_until
from tests.support.streams import read_stream

TOKENS = 120
_COMMON = {
    "max_tokens": TOKENS,
    "ignore_eos": True,
    "logprobs": 1,
    "logit_bias": dict.fromkeys(MARKERS, -100),
}
_BODIES = [
    {"prompt": [5, 6, 7], "temperature": 0},
    {"prompt": list(range(20, 90)), "seed": 1, "top_p": 0.9, "repetition_penalty": 1.3},
    {"prompt": list(range(100, 400)), "seed": 2, "top_k": 40},
]


class Audience:
    """The same requests each time, with no cache hit from the time before."""

    def __init__(self, server):
        self._server, self._begun = server, threading.Event()
        self.times = []  # at which tokens came
        salt, pool = {"cache_salt": uuid.uuid4().hex}, ThreadPoolExecutor(len(_BODIES))
        self._streams = [
            pool.submit(read_stream, server.url, _COMMON | body | salt, self._on_tokens)
            for body in _BODIES
        ]
        pool.shutdown(wait=False)

    def _on_tokens(self, count):
        self.times += [time.monotonic()] * count
        if len(self.times) >= 10:
            self._begun.set()

    def interrupt(self, event):
        """The server is paused meanwhile, so that no stream ends first."""
        assert self._begun.wait(PATIENCE), self._server.log
        # nsenter stops with its child, and passes on the signal to continue.
        nsenter = self._server.main.parent()
        self._server.main.suspend()
        wait_until(lambda: nsenter.status() == psutil.STATUS_STOPPED, "the pause")
        try:
            event()
        finally:
            nsenter.resume()
        return self

    def results(self):
        results = [stream.result(PATIENCE)[0] for stream in self._streams]
        assert [len(result["ids"]) for result in results] == [TOKENS] * len(_BODIES)
        return results


def incidents(server):
    """All so far, once their dumps are written."""

    def written():
        found = server.http.get("/status").json()["incidents"]
        return all(incident["dump"] for incident in found) and [found]

    return wait_until(written, "the dumps")[0]
