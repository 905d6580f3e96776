"""The scheduler and a runner in this process, for tests that look at checksums."""

from collections import deque

import torch

from llmkit.checkpoint import open_models
from llmkit.checkpoint.cache_specs import choose_groups
from llmkit.checkpoint.sharding import shard_of
from llmkit.config.engine import CacheConfig, EngineConfig
from llmkit.engine.limits import Limits
from llmkit.engine.messages import LoadAdapter, LoadCrops
from llmkit.engine.scheduler.encoder_cache import crops_by_key
from llmkit.engine.scheduler.scheduler import Scheduler
from llmkit.engine.sizing import image_limits
from llmkit.engine.step import Step, StepResult
from llmkit.engine.wire import MessageDecoder, encode
from llmkit.engine.worker.assembly import build_runner
from llmkit.models import open_model


class InlineModel:
    """Runs requests through the real scheduler and model runner, with no worker process."""

    def __init__(self, model, kernels, **options):
        config = EngineConfig.from_options({"model": str(model), **options})
        checkpoint = open_models(config)
        self.kernels = kernels
        self.model, self.draft = (
            each and open_model(each, config.model, kernels, shard_of(each.spec, 0, 1))
            for each in (checkpoint, checkpoint.draft)
        )

    def run(self, *waves, depth=2, eager=False, proposer=None, on_start=None, **sizes):
        """Finish each wave of requests in turn, and return the scheduler."""
        defaults = {"num_blocks": 200, "block_size": 16, "max_model_len": 512, "max_seqs": 16}
        defaults["snapshots"] = 8 if self.model.spec.delta else None
        specs = self.model.cache_specs + (self.draft.cache_specs if self.draft else [])
        defaults["windows"] = choose_groups([specs], 512, 1)
        defaults["max_drafts"] = proposer and proposer.max_drafts
        defaults["images"] = image_limits(CacheConfig(), self.model.spec)
        sizes = defaults | {"max_tokens": 512, "max_span": 512} | sizes
        groups = len(sizes["windows"]) or 1
        limits = Limits(**sizes | {"num_blocks": sizes["num_blocks"] * groups})
        scheduler = Scheduler(limits, b"", compare_checksums=False, proposer=proposer)
        runner = build_runner(self.model, self.draft, self.kernels, limits, eager=eager)
        runner.prepare(lambda done, total: None)
        for cache in runner.cache.layers:
            for tensor in filter(torch.is_tensor, vars(cache).values()):
                tensor.fill_({torch.uint8: 0x7F, torch.int32: 0}.get(tensor.dtype, torch.nan))
        for weights in runner.lora_slots.weights.values() if runner.lora_slots else ():
            weights.a.fill_(torch.nan)
            weights.b.fill_(torch.nan)
        if on_start:
            on_start(runner)
        loaded, crops = {}, set()
        read_step, read_result, sent = MessageDecoder(Step), MessageDecoder(StepResult), deque()
        self.outputs, self.steps = [], []
        for wave in waves:
            for request in wave:
                scheduler.add(request)
            while scheduler.requests or sent:
                while len(sent) < depth and (step := scheduler.schedule()):
                    sent.append(encode(step))
                _load_adapters(runner, scheduler.inflight_steps[0], loaded)
                load_crops(runner, scheduler.inflight_steps[0], crops)
                self.steps.append(scheduler.inflight_steps[0].step)
                result = read_result(encode(runner.run(read_step(sent.popleft()))))
                committed = scheduler.commit(result)
                assert not committed.non_finite
                self.outputs += committed.outputs
        assert scheduler.pool.held == 0
        return scheduler


def load_crops(runner, inflight, held):
    for key, crop in crops_by_key(inflight.spans).items():
        if key not in held:
            command = LoadCrops(crops=[(key, crop.height, crop.width)], freed=[])
            runner.images.load(command, bytearray(crop.pixels))
            held.add(key)


def _load_adapters(runner, inflight, loaded):
    for slot, span in zip(inflight.step.adapter_slots.tolist(), inflight.spans, strict=True):
        if (adapter := span.placement.request.adapter) and loaded.get(slot) is not adapter:
            command = LoadAdapter(slot=slot, modules=adapter.modules, size=len(adapter.data))
            runner.load_adapter(command, bytearray(adapter.data))
            loaded[slot] = adapter
