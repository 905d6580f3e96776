"""A real engine with real worker processes, whose host runs only while a test waits for it.

Between two waits no new step is sent, so a signal arrives where the test intends, however fast
the model and however busy the machine.
"""

import asyncio
import itertools
import json
import os
import random
import time
import zipfile

from llmkit.checkpoint import open_models
from llmkit.config.engine import EngineConfig
from llmkit.engine.engine import Engine
from llmkit.engine.recovery.dumps.format import MANIFEST_NAME
from llmkit.engine.request import Request, TokenParams
from tests.support.servers import PATIENCE

# No job contains or samples these tokens, so an injected fault can be tied to one of them.
MARKERS = range(490, 503)
HANG_AFTER = 2.0  # a --step-timeout that a busy machine does not reach by accident


def job(prompt, **params):
    """Return a prompt and parameters that never sample a marker token."""
    return prompt, TokenParams(logit_bias=dict.fromkeys(MARKERS, -1e4), **params)


def marked(marker):
    """Return a job whose prompt contains `marker`, to trigger an injected fault."""
    return job([5, 6, marker, 7], max_tokens=200)


def _prompt(length):
    return random.Random(length).choices(range(MARKERS.start), k=length)


PENALTIES = {"repetition_penalty": 1.3, "presence_penalty": 0.5, "frequency_penalty": 0.4}
JOBS = [
    job(_prompt(9), max_tokens=100, logprobs=2),
    job(_prompt(70), max_tokens=100, temperature=1.0, seed=1, top_p=0.9, **PENALTIES),
    job(_prompt(70), max_tokens=100, temperature=1.0, seed=2, top_k=40, logprobs=0),
    job(_prompt(300), max_tokens=80, temperature=0.7, seed=3, logprobs=1, prompt_logprobs=2),
]


class Stream:
    """Collects the outputs of one request."""

    def __init__(self, request_id):
        self.id, self.outputs = request_id, []

    @property
    def error(self):
        return self.outputs[-1].error if self.outputs else None

    @property
    def ended(self):
        return bool(self.error or (self.outputs and self.outputs[-1].finish_reason))

    @property
    def content(self):
        """The parts of the outputs that must equal those of an undisturbed run."""
        return [
            (o.token_id, o.logprobs, o.prompt_logprobs, o.finish_reason, o.error)
            for o in self.outputs
        ]


class Rig:
    """A context manager that starts an engine, and drives it from synchronous test code."""

    def __init__(self, model, **options):
        defaults = {"model": str(model), "max_model_len": 512, "num_gpu_blocks_override": 256}
        self._config = EngineConfig.from_options(defaults | options)
        self._runner = asyncio.Runner()
        self._ids = map(str, itertools.count())
        self._reported = 0

    def __enter__(self):
        async def start():
            self.engine = Engine(self._config, open_models(self._config))
            await self.engine.start()

        try:
            self._runner.run(start())
        except BaseException:
            self._runner.close()
            raise
        return self

    def __exit__(self, *_):
        with self._runner:
            self._runner.run(self.engine.close())

    @property
    def pids(self):
        return [worker.pid for worker in self.engine.status().workers]

    @property
    def counters(self):
        return self.engine.stats().counters

    def signal(self, rank, number):
        os.kill(self.pids[rank], number)

    def until(self, condition):
        self._runner.run(until(condition))

    def submit(self, jobs, salt=None):
        """Submit jobs that share a prefix cache with each other, and by default with no others.

        A job is a prompt, which may have `crops`, its parameters and perhaps an adapter.
        """
        streams, salt = [], salt or next(self._ids)
        for prompt, params, *adapter in jobs:
            streams.append(stream := Stream(next(self._ids)))
            request = Request(stream.id, prompt, params, salt, adapter=next(iter(adapter), None))
            request.crops = getattr(prompt, "crops", ())
            self.engine.submit([request], stream.outputs.append)
        return streams

    def finish(self, streams):
        self.until(lambda: all(stream.ended for stream in streams))
        return [stream.content for stream in streams]

    def run(self, jobs, salt=None):
        return self.finish(self.submit(jobs, salt))

    def decode_a_little(self, streams, tokens=5):
        self.until(lambda: all(len(each.outputs) >= tokens or each.ended for each in streams))
        assert [stream.error for stream in streams] == [None] * len(streams)

    def flush(self):
        """Wait until the computed blocks are stored in the tiers."""
        self._runner.run(self.engine.replicas[0].flush())

    def forget(self, *, tiers_too=False):
        """Empty the prefix cache."""
        assert self._runner.run(self.engine.reset_prefix_cache(reset_external=tiers_too))

    def has_new_incident(self):
        return len(self.engine.status().incidents) > self._reported

    def new_incidents(self):
        """Return the incidents since the last call."""
        incidents = self.engine.status().incidents[self._reported :]
        self._reported += len(incidents)
        return incidents

    def manifest(self, incident):
        self.until(lambda: incident.dump)
        return read_manifest(incident.dump)


async def until(condition):
    deadline = time.perf_counter() + PATIENCE  # a test may have replaced `monotonic`
    while not condition():
        assert time.perf_counter() < deadline, "Gave up waiting for the engine."
        await asyncio.sleep(0.001)


def read_manifest(path):
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read(MANIFEST_NAME))
