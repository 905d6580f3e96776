"""The real scheduler, supervisor and watchdog, with a simulated clock and a fake worker.

Sizes, requests, aborts and faults are all drawn from one seed.
"""

import copy
import random
from array import array
from collections import Counter, deque

from msgspec.structs import replace

from llmkit.checkpoint.lora.spec import LoraSpec
from llmkit.config.engine import RecoveryConfig
from llmkit.engine.crops import Crop, PlacedCrop
from llmkit.engine.limits import ImageLimits, Limits
from llmkit.engine.masks import compute_masks, pack_masks, with_masks
from llmkit.engine.recovery.blocklist import Blocklist
from llmkit.engine.recovery.incident import DAMAGED_WEIGHTS, Cause
from llmkit.engine.recovery.supervisor import Supervisor
from llmkit.engine.recovery.watchdog import Watchdog
from llmkit.engine.request import Request, TokenParams
from llmkit.engine.router import Router
from llmkit.engine.scheduler.encoder_cache import crops_by_key
from llmkit.engine.scheduler.scheduler import Scheduler
from llmkit.engine.speculation.proposer import Proposer
from llmkit.util.progress_board import RankProgress
from tests.support.fake_tiers import FakeTransferWorker
from tests.support.fake_worker import (
    TOKENS,
    FakeConstraint,
    FakeWorker,
    adapters_of,
    fake_adapter,
    run_alone,
    with_pixels,
)

# The fake worker never samples these, so only a prompt can bring one.
CRASH, HANG, NAN, LEFT, RIGHT, IMAGE = range(TOKENS.stop, TOKENS.stop + 6)

KILLED = Cause(kind="crash", rank=0, text="killed", signature="SIGKILL", outside=True)
CRASHED = Cause(kind="crash", rank=0, text="segfault", signature="SIGSEGV")
STARVED = Cause(kind="crash", rank=0, text="no memory", signature="oom", out_of_memory=True)
HUNG = Cause(kind="hang", rank=0, text="hang", signature="hang")
BAD_WEIGHTS = Cause(kind="crash", rank=0, text="changed weights", signature=DAMAGED_WEIGHTS)


def draw_limits(draw):
    block_size, length = draw.choice([1, 2, 4, 16]), draw.randint(8, 60)
    chunked = draw.random() < 0.85
    max_tokens = draw.choice([1, 3, 8, 30, 200]) if chunked else 200
    room = draw.choice([1, 1.5, 3, 10])
    limits = Limits(
        num_blocks=0,
        block_size=block_size,
        max_model_len=length,
        max_seqs=draw.randint(1, 10),
        max_tokens=max_tokens,
        max_span=draw.choice([max_tokens, max_tokens, 5]) if chunked else max_tokens,
        chunked_prefill=chunked,
        prefix_caching=draw.random() < 0.85,
        snapshots=draw.choice([None, None, 1, 4]),
        stages=draw.choice([1, 1, 1, 2, 3]),
    )
    # Drawn apart, so that a seed that once found a fault still gives the same case.
    own = random.Random(repr(draw.getstate()[1][:8]))
    window = own.choice([1, 2, 5, 8, 17])
    windows = own.choice([(0,), (0,), (0,), (window,), (0, window), (0, 0, window, window)])
    limits = replace(limits, windows=windows)
    if limits.snapshots and (backups := own.choice([0, 1, limits.max_seqs])):
        limits = replace(limits, snapshots=limits.snapshots + backups, backups=backups)
    if not limits.snapshots:
        limits = replace(limits, partial_interval=own.choice([None, 1, 2, 4]))
    return replace(limits, num_blocks=int(limits.count_blocks(length, limits.max_span) * room))


def draw_requests(draw, limits, planted):
    stems = [[draw.choice(TOKENS) for _ in range(60)] for _ in range(2)]
    requests, priorities = [], draw.choice([[0], [-1, 0, 0, 5]])
    for index in range(draw.randint(1, 12)):
        prompt = draw.choice(stems)[: draw.randint(1, limits.max_model_len - 1)]
        for _ in range(draw.randint(0, 2)):
            prompt[draw.randrange(len(prompt))] = draw.choice(TOKENS)
        if index < len(planted):
            prompt[draw.randrange(len(prompt))] = planted[index]
        max_tokens = draw.randint(0, min(limits.max_model_len - len(prompt), 20))
        params = TokenParams(
            max_tokens=max_tokens,
            min_tokens=draw.choice([0, max_tokens // 2]),
            stop_token_ids=frozenset(draw.choice([[], [1]])),
            seed=draw.randrange(3),
            temperature=1.0,
            prompt_logprobs=draw.choice([None, None, None, 0]),
        )
        constraint = FakeConstraint(draw.randrange(3), dead_end=draw.choice([None, None, None, 2]))
        requests.append(
            Request(
                f"r{index}",
                prompt,
                params,
                draw.choice(["", "", "salt"]),
                priority=draw.choice(priorities),
                constraint=draw.choice([None, None, constraint]),
            )
        )
    draw.shuffle(requests)
    return requests


def draw_adapters(draw, limits, requests):
    """Give some of the requests adapters, and return the limits with slots for a few of them."""
    adapters = [None, *map(fake_adapter, range(1, draw.randint(2, 5)))]
    for request in requests:
        request.adapter = draw.choice(adapters)
    return replace(limits, lora=LoraSpec(slots=draw.randint(1, 3), max_rank=1, dtype="float32"))


def draw_images(draw, limits, requests):
    """Turn runs of the prompts' tokens into crops, and return the limits for a vision encoder."""
    images = ImageLimits(
        cache_tokens=draw.choice([0, 8, 1000]),
        most_tokens=6,
        layers=draw.choice([1, 3]),
        token_cost=draw.choice([0.1, 1.0, 5.0]),
        pair_cost=0.0,
        whole_crops=not limits.snapshots and draw.random() < 0.5,  # no hybrid model has them
    )
    limits = replace(limits, images=images)
    longest = min(6, limits.most_whole_crop_tokens) if images.whole_crops else 6
    places, start = [], draw.randrange(4)
    while longest > 0 and start < limits.max_model_len:
        places.append((start, length := draw.randint(1, longest)))
        start += length + draw.choice([0, 1, 9])
    for request in requests:
        crops = []
        for start, length in places if draw.random() < 0.8 else ():
            if start + length <= request.prompt_len:
                pixels = bytes(request.tokens[start : start + length].tolist())
                crops.append(PlacedCrop(start, length, 0, Crop.of(1, length, pixels)))
                request.tokens[start : start + length] = array("i", [IMAGE] * length)
        request.crops = tuple(crops)
    return limits


class FakeProposer(Proposer):
    """Proposes the correct tokens, with some replaced at random. It may draft past a stop token."""

    def __init__(self, draw):
        super().__init__(4)
        self.draw = draw

    def is_worthwhile(self, batch_size):
        return self.draw.random() < 0.8

    def _draft(self, placement, room, batch_size):
        request = placement.request
        params = replace(request.params, max_tokens=self.draw.randint(0, room), min_tokens=0)
        params = replace(params, stop_token_ids=frozenset())
        constraint = copy.deepcopy(request.constraint)
        right, _ = run_alone(
            with_pixels(request.tokens, request.crops), params, constraint, request.adapter
        )
        return [t if self.draw.random() < 0.8 else self.draw.choice(TOKENS) for t in right]


class Simulation:
    """Implements SupervisorIO, and also stands in for the group of workers."""

    def __init__(
        self,
        limits,
        *,
        depth=2,
        seed=0,
        fails=lambda inputs: None,
        speculative=False,
        store=None,
        blocklist=None,
        wild_writes=(0,),
        cache_loss=0.0,
        **config,
    ):
        """A failure damages one of `wild_writes` entries, or loses the cache at that chance."""
        self.memory_draw, self.wild_writes = random.Random(seed), wild_writes
        self.cache_loss, self.failed_worker, self.has_bad_weights = cache_loss, None, False
        self.draw, self.limits, self.fails = random.Random(seed), limits, fails
        self.config = RecoveryConfig(**config)
        self.blocklist = blocklist or Blocklist(self.config.blocklist_ttl)
        self.failures, self.conclusions = 0, {}
        self.store, self.transfer_worker, self.on_change = store, None, lambda: None
        self.scheduler = Scheduler(
            limits,
            b"",
            compare_checksums=True,
            tiered=store is not None,
            keeps_cache=self.config.keep_memory,
            proposer=FakeProposer(self.draw) if speculative else None,
        )
        self.supervisor = Supervisor(
            self.scheduler,
            self.config,
            self,
            depth=depth,
            vocab_size=RIGHT + 1,
            blocklist=self.blocklist,
        )
        self.watchdog = Watchdog(self.config)
        self.now, self.work, self.gave_up = 0.0, 0, False
        self.masking = None
        self.outputs, self.aborted, self.incidents = {}, set(), Counter()
        self.inbox, self.results, self.steps = deque(), deque(), []
        self._start_worker()

    def send(self, step):
        self.inbox.append(step)
        in_use = [each for x in self.scheduler.inflight_steps for each in adapters_of(x).items()]
        assert len(set(in_use)) == len(dict(in_use)), "a dump would have two adapters in a slot"
        self.worker.adapters |= in_use
        if cache := self.scheduler.encoder_cache:
            spans = self.scheduler.inflight_steps[-1].spans
            self.worker.crops[step.id] = [span.placement.request.crops for span in spans]
            self.worker.keyed |= crops_by_key(spans)
            assert len(cache.keys) <= max(self.limits.images.cache_tokens, 1)

    def send_masks(self, inflight):
        assert self.masking is None
        self.masking = inflight.step.id, compute_masks(inflight.spans), []

    def emit(self, output):
        if output.request_id in self.outputs:  # a control request has no client
            assert output.request_id not in self.aborted
            assert not self.has_ended(output.request_id)
            self.outputs[output.request_id].append(output)

    def record(self, kind, inflight, requests):
        self.incidents[kind] += 1
        return f"incident-{self.incidents.total()}"

    def conclude(self, incident_id, conclusion, *, by_request):
        assert incident_id not in self.conclusions
        self.conclusions[incident_id] = conclusion

    def has_ended(self, request_id):
        last = self.outputs[request_id][-1:]
        return request_id in self.aborted or any(o.finish_reason or o.error for o in last)

    def add(self, request):
        self.outputs[request.id] = []
        self.supervisor.add(request, self.now)
        self.supervisor.pump(self.now)

    def abort(self, request_id):
        if not self.has_ended(request_id):
            self.aborted.add(request_id)
            self.supervisor.abort(request_id, self.now)
            self.supervisor.pump(self.now)

    def run(self, requests, *, arrival=1.0, kill=0.0, abort=0.0, pause=0.0, reset=0.0):
        """Run until all requests have ended. Each rate is the chance of that event in one turn."""
        pending, draw = deque(requests), self.draw
        for _ in range(200_000):
            while pending and draw.random() < arrival:
                self.add(pending.popleft())
            if self.outputs and draw.random() < abort:
                self.abort(draw.choice(list(self.outputs)))
            if draw.random() < pause:
                self.now += 1000  # the whole server pauses, which must not count as a hang
            if reset and draw.random() < reset:
                self.scheduler.reset_prefix_cache()
                self.supervisor.pump(self.now)
            if draw.random() < kill:
                self.fail(KILLED)
            self.turn()
            if self.gave_up or not (pending or self.busy):
                return self
        raise AssertionError("the simulation does not end")

    @property
    def busy(self):
        return (
            self.inbox
            or self.results
            or not self.worker
            or (self.transfer_worker and self.transfer_worker.busy)
        )

    def turn(self):
        """Advance the clock, and let one thing happen: a restart, masks, a step or a result."""
        self.now += self.watchdog.interval
        self.on_change()
        self.supervisor.tick(self.now)
        if self.transfer_worker:
            self.transfer_worker.turn()
            self.supervisor.pump(self.now)
        if self.worker is None:
            self.work += 1
            if self.now >= self.ready_at:
                self._start_worker()
        elif self.masking:
            self._compute_masks()
        elif self.results and (not self.inbox or self.hanging or self.draw.random() < 0.6):
            self.supervisor.on_result(self.results.popleft(), self.now)
        elif self.inbox and not self.hanging and not self.inbox[0].awaits_masks:
            self._run_step()
        if not self.inbox or self.masking or self.inbox[0].awaits_masks:
            self.watchdog.reset()
        elif self.watchdog.check(
            self.now, [RankProgress(work=self.work)], starting=False, any_stopped=False
        ):
            assert self.hanging, "a false alarm"
            self.fail(HUNG)

    def fail(self, cause):
        while self.results and not cause.outside:  # sent results arrive before the socket closes
            self.supervisor.on_result(self.results.popleft(), self.now)
        self.supervisor.halt(self.now)
        if self.worker:
            self.failed_worker = self.worker
            self.worker.write_wildly(self.memory_draw, self.memory_draw.choice(self.wild_writes))
        self.worker, self.ready_at = None, self.now + self.draw.uniform(0, 1)
        self.masking = self.transfer_worker = None
        self.on_change()  # another replica's event may come before the cause is known
        self.inbox.clear()
        self.results.clear()
        self.failures += 1
        incident_id = self.supervisor.expected_incident(cause) or self.record(cause.kind, None, [])
        self.gave_up |= not self.supervisor.on_failure(cause, incident_id, self.now)
        self.on_change()

    def _start_worker(self):
        self.worker, self.hanging = FakeWorker(self.limits, NAN), False
        has_cache = self.config.keep_memory and self.memory_draw.random() >= self.cache_loss
        if has_cache and self.failed_worker:
            self.worker.take_over(self.failed_worker)
        if transfers := self.scheduler.kv_cache.transfers:
            self.transfer_worker = FakeTransferWorker(self.store, transfers, self.worker, self.draw)
        self.supervisor.on_ready(self.now, has_cache=has_cache)

    def _compute_masks(self):
        """Compute a few masks in each turn, so that aborts and failures can come between them."""
        step_id, pending, done = self.masking
        for mask in pending:
            done.append(mask)
            if self.draw.random() < 0.2:
                return
        self.inbox[0], self.masking = with_masks(self.inbox[0], pack_masks(step_id, done)), None

    def _run_step(self):
        encoded = {token for crop in self.worker.encoder_inputs(self.inbox[0]) for token in crop}
        cause = self.fails(
            [*self.worker.inputs(self.inbox[0]), *([t] for t in encoded & {CRASH, HANG})]
        )
        if self.has_bad_weights and self.inbox[0].checks_weights:
            cause, self.has_bad_weights = BAD_WEIGHTS, False
        if cause is HUNG:
            self.hanging = True
        elif cause:
            self.fail(cause)
        else:
            self.work += 1
            self.steps.append(self.inbox.popleft())
            self.results.append(self.worker.run(self.steps[-1]))


class Fleet:
    """Several simulated replicas behind the real router. They share one record of outputs."""

    def __init__(self, replicas):
        self.replicas, self.router = replicas, Router([each.supervisor for each in replicas])
        self.outputs, self.aborted, self.moves = {}, set(), 0
        self.draw, self.has_ended = replicas[0].draw, replicas[0].has_ended
        for each in replicas:
            each.outputs, each.aborted, each.on_change = self.outputs, self.aborted, self._rebalance

    def run(self, requests, *, arrival=1.0, kill=0.0, abort=0.0):
        pending, draw = deque(requests), self.draw
        for _ in range(200_000):
            while pending and draw.random() < arrival:
                self.outputs[pending[0].id] = []
                self.router.add(pending.popleft(), self.replicas[0].now)
            self._pump()
            for each in self.replicas:
                if (own := each.scheduler.requests) and draw.random() < abort:
                    victim = draw.choice(own).id
                    if victim in self.outputs:
                        each.abort(victim)
                if draw.random() < kill:
                    each.fail(KILLED)
                each.turn()
            if not (pending or any(each.busy for each in self.replicas)):
                return self
        raise AssertionError("the simulation does not end")

    def _rebalance(self):
        if moved := self.router.rebalance(self.replicas[0].now):
            self.moves += moved
            self._pump()

    def _pump(self):
        for each in self.replicas:
            each.supervisor.pump(each.now)
