"""Reads several streams at once, disturbs the server meanwhile, and times the gaps in them."""

import itertools
import os
import random
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from tests.support.servers import Server, wait_until
from tests.support.streams import read_stream

MARKER = 200  # no stream contains or samples this token, so an injected fault can be tied to it
_TOKENS_BEFORE = 8  # of the slowest stream, before the disturbance


class Load(NamedTuple):
    streams: int
    prompt_tokens: int
    new_tokens: int


class Reading(NamedTuple):
    streams: list[object]  # with their tokens and logprobs
    gaps: list[tuple[float, float]]  # the start and end of each wait between two tokens

    @property
    def usual_gap(self) -> float:
        return statistics.median(end - start for start, end in self.gaps)

    def longest_gap(self, since: float = 0.0, until: float = float("inf")) -> float:
        return max(end - start for start, end in self.gaps if end > since and start < until)

    def check_against(self, undisturbed: "Reading") -> None:
        if self.streams != undisturbed.streams:
            raise SystemExit("The tokens or logprobs differ from an undisturbed run's.")


def read_streams(server: Server, load: Load, disturb: Callable[[], None] = lambda: None) -> Reading:
    """Call `disturb` once every stream decodes. Gaps before that are due to prefills."""
    times: list[list[float]] = [[] for _ in range(load.streams)]

    def read(index: int) -> object:
        prompt = random.Random(index).choices(range(1000, 30_000), k=load.prompt_tokens)
        body = {"prompt": prompt, "max_tokens": load.new_tokens, "ignore_eos": True, "seed": index}
        body |= {"logprobs": 1, "logit_bias": {MARKER: -100}}
        return read_stream(server.url, body, lambda n: times[index].extend([time.monotonic()] * n))

    with ThreadPoolExecutor(load.streams) as pool:
        readings = [pool.submit(read, index) for index in range(load.streams)]

        def all_decode() -> bool:
            return min(map(len, times)) >= _TOKENS_BEFORE or any(r.done() for r in readings)

        wait_until(all_decode, "the streams")
        began = time.monotonic()
        disturb()
        streams = [reading.result() for reading in readings]
    gaps = [gap for own in times for gap in itertools.pairwise(own) if gap[1] > began]
    return Reading(streams, gaps)


def wait_for_standby(server: Server) -> None:
    def is_complete() -> bool:
        status = server.http.get("/status").json()
        return status["state"] == "ready" and len(status["standby"]) == len(status["workers"])

    wait_until(is_complete, "the standby")


def signal_last_rank(server: Server, number: int) -> float:
    """Send the signal to a worker that is still generating, and return the time."""
    if not server.metrics()["llmkit:open_requests"]:
        raise SystemExit("The streams ended before the signal.")
    os.kill(server.http.get("/status").json()["workers"][-1]["pid"], number)
    return time.monotonic()


def show(what: str, samples: list[float], unit: str) -> None:
    low, middle, high = min(samples), statistics.median(samples), max(samples)
    print(f"  {what:<34} {middle:7.2f} {unit:<2} ({low:.2f} to {high:.2f})", flush=True)
