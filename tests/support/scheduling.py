"""The real scheduler with the fake worker, one step at a time."""

from llmkit.engine.limits import Limits
from llmkit.engine.request import Request, TokenParams
from llmkit.engine.scheduler.scheduler import Scheduler
from tests.support.fake_worker import FakeWorker, adapters_of

NAN = 99


class SchedulerBench:
    def __init__(self, compare_checksums=True, keeps_cache=False, **sizes):
        usual = {"num_blocks": 400, "block_size": 4, "max_model_len": 400, "max_seqs": 8}
        self.limits = Limits(**usual | {"max_tokens": 1000, "max_span": 1000} | sizes)
        self.scheduler = Scheduler(
            self.limits, b"", compare_checksums=compare_checksums, keeps_cache=keeps_cache
        )
        self.worker = FakeWorker(self.limits, NAN)

    def add(self, name, prompt, salt="", priority=0, adapter=None, **params):
        request = Request(
            name,
            prompt,
            TokenParams(**{"max_tokens": 8} | params),
            salt,
            priority=priority,
            adapter=adapter,
        )
        self.scheduler.add(request)
        return request

    def step(self):
        """Run one step, and return its spans as {id: (start, length)}."""
        step = self.scheduler.schedule()
        spans = self.scheduler.inflight_steps[-1].spans
        self.worker.adapters |= adapters_of(self.scheduler.inflight_steps[-1])
        self.committed = self.scheduler.commit(self.worker.run(step))
        return {span.placement.request.id: (span.start, span.length) for span in spans}

    def finish(self):
        while self.scheduler.requests:
            self.step()

    def restart(self):
        self.scheduler.reset()
        earlier, self.worker = self.worker, FakeWorker(self.limits, NAN)
        if self.scheduler.kv_cache.is_kept:
            self.worker.take_over(earlier)
