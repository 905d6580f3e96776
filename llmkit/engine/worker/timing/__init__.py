"""Times the kernels for `llmkit bench kernels`, on one layer of each kind with dummy weights."""

import gc
import random
import statistics
from collections import Counter, defaultdict
from typing import Literal, NamedTuple, cast

import torch

from llmkit.checkpoint import footprint
from llmkit.checkpoint.shapes import layer_kind, with_one_layer_of_each_kind
from llmkit.checkpoint.sharding import Shard, shard_of
from llmkit.checkpoint.spec import Checkpoint, ModelSpec
from llmkit.config.bench_kernels import KernelsBenchConfig
from llmkit.config.engine import CacheConfig, DeviceConfig
from llmkit.engine.kv.block_table import BlockTable
from llmkit.engine.limits import Limits
from llmkit.engine.request import Request, TokenParams
from llmkit.engine.scheduler.placement import Placement, build_step
from llmkit.engine.sizing import format_bytes
from llmkit.engine.step import Step
from llmkit.engine.timings import KernelTime, StepTime, Timings
from llmkit.engine.worker.device import describe, device_memory, open_kernels
from llmkit.engine.worker.runner import ModelRunner
from llmkit.engine.worker.timing.clocks import Clock, CpuClock, CudaClock
from llmkit.engine.worker.timing.timed import TimedKernels
from llmkit.engine.worker.timing.work import Work
from llmkit.errors import ConfigError
from llmkit.kernels.interface import Kernels
from llmkit.models import load_model
from llmkit.util.machine import usable_cores
from llmkit.util.progress_board import NO_LAYER, ProgressBoard

_Key = tuple[str, tuple[int, ...]]  # a kernel and its shape

_BLOCK_SIZE = CacheConfig().block_size
_FP8_ONE = 0x38
_SMALLER = "Lower --batch-size, --context-len or --rows, or raise --tensor-parallel-size."


class _Case(NamedTuple):
    phase: Literal["decode", "prefill"]
    requests: int
    length: int  # of each request's span, which is the end of its context
    context: int


@torch.inference_mode()
def time_kernels(spec: ModelSpec, config: KernelsBenchConfig) -> Timings:
    """Time every kernel of a decode step at each batch size, and of one prefill step."""
    if spec.pooling:
        raise ConfigError("This is a pooling model, and has no decode step to time. Name another.")
    threads, dtype = config.cpu_threads or usable_cores(), getattr(torch, spec.dtype)
    torch.set_num_threads(threads)
    choice = DeviceConfig(
        device=config.device, kernels=config.kernels, deterministic=config.deterministic
    )
    kernels = open_kernels(choice, dtype, 0, threads, ProgressBoard())
    device, on_gpu = kernels.device, kernels.device.type == "cuda"
    if not on_gpu and device.type != "cpu":
        raise ConfigError(f"--device {config.device} cannot be timed. Use cpu or cuda.")
    rows = config.rows or min(8192 if on_gpu else 512, spec.max_positions)
    cases = [_Case("decode", size, 1, config.context_len) for size in config.batch_size]
    cases.append(_Case("prefill", 1, rows, rows))
    shard = shard_of(with_one_layer_of_each_kind(spec), 0, config.tensor_parallel_size)
    _check_memory(with_one_layer_of_each_kind(spec), shard, cases, device)
    try:
        clock = CudaClock(device, dtype) if on_gpu else CpuClock(threads)
        bench = _Bench(spec, shard, kernels, clock, config.num_iters)
        steps = [bench.time(case) for case in cases]
    except torch.OutOfMemoryError:
        raise ConfigError(f"The memory of {device} ran out. {_SMALLER}") from None
    return Timings(
        model=config.model or config.shape or "",
        dtype=spec.dtype,
        precision=spec.precision,
        tensor_parallel_size=config.tensor_parallel_size,
        device=f"{device} ({describe(device).model})",
        threads=threads,
        build=kernels.build_id(),
        torch=str(torch.__version__),
        deterministic=kernels.invariant and config.deterministic,
        ceilings=bench.ceilings,
        steps=steps,
    )


def _check_memory(spec: ModelSpec, shard: Shard, cases: list[_Case], device: torch.device) -> None:
    """Estimate the memory needed, since a CPU that runs out gives no error to catch."""
    row_bytes = 4 * (16 * spec.hidden_size + 3 * len(shard.intermediate.kept))
    needed = footprint.weight_bytes(spec, shard) + 4 * len(shard.vocab.kept) * spec.hidden_size
    needed += max(
        case.requests * (3 * case.context * footprint.token_bytes(spec, shard))
        + case.requests
        * (footprint.state_bytes(spec, shard, chunked=True) + case.length * row_bytes)
        for case in cases
    )
    if needed > (free := device_memory(device)[0]):
        raise ConfigError(
            f"This needs about {format_bytes(needed)} of memory, and {device} has "
            f"{format_bytes(free)}. {_SMALLER}"
        )


class _Bench:
    def __init__(
        self, spec: ModelSpec, shard: Shard, kernels: Kernels, clock: Clock, repeats: int
    ) -> None:
        self._kernels, self._clock, self._repeats = kernels, clock, repeats
        self.ceilings = clock.ceilings()
        short = Checkpoint(
            folder="", spec=with_one_layer_of_each_kind(spec), weights={}, eos_token_ids=()
        )
        self._model = load_model(short, kernels, shard)
        kinds = Counter(layer_kind(spec, layer) for layer in range(spec.num_layers))
        self._layers_like = {
            i: kinds[layer_kind(short.spec, i)] for i in range(short.spec.num_layers)
        }
        self._layers_like[NO_LAYER] = 1

    def time(self, case: _Case) -> StepTime:
        gc.collect()  # frees the previous case's buffers
        timed = self._run(case)
        assert timed.readings
        works: dict[_Key, Work] = {}
        calls: Counter[_Key] = Counter()
        samples: dict[_Key, list[float]] = defaultdict(list)
        for index, (kernel, layer, work) in enumerate(timed.calls):
            works[key := (kernel, work.shape)] = work
            calls[key] += self._layers_like[layer]
            samples[key] += [reading() for reading in timed.readings[index :: len(timed.calls)]]
        times = [self._entry(key[0], works[key], calls[key], samples[key]) for key in works]
        seconds = sum(each.calls * each.seconds for each in times)
        recurrence = sum(each.calls * each.seconds for each in times if each.kernel == "delta_rule")
        return StepTime(
            phase=case.phase,
            rows=case.requests * case.length,
            context_len=case.context,
            seconds=seconds,
            recurrence_share=recurrence / seconds if recurrence else None,
            kernels=times,
        )

    def _run(self, case: _Case) -> TimedKernels:
        timed = TimedKernels(self._kernels, self._clock)
        limits, step = _plan(case, self._model.shard.vocab.kept)
        runner = ModelRunner(self._model, cast(Kernels, timed), limits, eager=True)
        for cache in runner.cache.layers:
            for tensor in filter(torch.is_tensor, vars(cache).values()):
                if tensor.is_floating_point():
                    tensor.uniform_(-1, 1)
                elif tensor.dtype == torch.uint8:
                    tensor.random_(_FP8_ONE)
        runner.run(step)
        timed.readings = []
        for _ in range(self._repeats):
            self._clock.evict()
            runner.run(step)
        return timed

    def _entry(self, kernel: str, work: Work, calls: int, samples: list[float]) -> KernelTime:
        seconds, ceilings = statistics.median(samples), self.ceilings
        least = max(work.bytes / ceilings.bytes_per_second, work.flops / ceilings.flops_per_second)
        return KernelTime(
            kernel=kernel,
            shape="x".join(map(str, work.shape)),
            calls=calls,
            seconds=seconds,
            bytes=work.bytes,
            flops=work.flops,
            ceiling_share=least / seconds,
            torch_seconds=self._time_torch_baseline(work),
        )

    def _time_torch_baseline(self, work: Work) -> float | None:
        if not work.torch_baseline:
            return None
        call, samples = work.torch_baseline(), []
        call()
        for _ in range(self._repeats):
            self._clock.evict()
            samples.append(self._clock.time(call)())
        return statistics.median(samples)


def _plan(case: _Case, vocabulary: range) -> tuple[Limits, Step]:
    """Build the last step of each request's context, as if the earlier tokens were cached."""
    each, spans, draw = -(-case.context // _BLOCK_SIZE), [], random.Random(0)
    for slot in range(case.requests):
        prompt = draw.choices(vocabulary, k=case.context)
        params = TokenParams(max_tokens=1, temperature=1.0, seed=slot)
        placement = Placement(Request(str(slot), prompt, params), b"")
        placement.slot, placement.scheduled = slot, case.context - case.length
        placement.tables = [BlockTable(0, _BLOCK_SIZE, range(slot * each, (slot + 1) * each))]
        spans.append(placement.take_span(case.length))
    limits = Limits(
        num_blocks=case.requests * each,
        block_size=_BLOCK_SIZE,
        max_model_len=case.context + 1,
        max_seqs=case.requests,
        max_tokens=case.requests * case.length,
        max_span=case.length,
    )
    return limits, build_step(-1, spans)
