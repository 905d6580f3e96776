"""The GPU self-test: before serving, checks each kernel on one model layer of each kind.

A long prompt runs twice: first whole, batched after another request, and then alone, in chunks
whose sizes reach every tile. Each kernel call must agree with the reference kernels, and must give
each position the same bits both times. A model that needs whole prompts gets no chunks. With LoRA,
the prompt has a random adapter, which is in another slot the second time.
"""

import logging
import random
from collections import Counter
from collections.abc import Callable
from typing import cast

import msgspec
import numpy as np
import torch
from torch import Tensor

from llmkit.checkpoint.cache_specs import NO_GROUPS, ONE_FULL_GROUP
from llmkit.checkpoint.lora.spec import LoraSpec
from llmkit.engine.limits import Limits, StepSize
from llmkit.engine.request import Request, TokenParams
from llmkit.engine.scheduler.scheduler import Scheduler
from llmkit.engine.step import NO_ADAPTER, Ints
from llmkit.engine.worker.runner import ModelRunner
from llmkit.engine.worker.tracing import TraceStop, TracingKernels
from llmkit.errors import EngineError
from llmkit.kernels.interface import Kernels
from llmkit.kernels.operands import Batch, Matrix
from llmkit.kernels.triton import TritonKernels
from llmkit.models import NativeModel
from llmkit.models.lora import LoraSlots
from llmkit.util.progress_board import KERNEL_NAMES

log = logging.getLogger(__name__)

PIECES = (520, 260, 130, 70, 40, 20, 13, 1)
_OTHER_PROMPT = 5
_NEAR_TIES = 2  # the most rows of one call that may choose other experts than the reference
_VARIES = "depends on the batch"
_MATMULS = ("linear", "lora_shrink", "lora_expand")  # how the names of kernels with tiles end
_NOISE = 65521  # a prime, so that the rows of a matrix that repeats this many values all differ
_PARAMS = TokenParams(
    max_tokens=1,
    temperature=0.8,
    top_k=40,
    top_p=0.9,
    repetition_penalty=1.1,
    logit_bias={0: 1.0},
    logprobs=2,
    prompt_logprobs=2,
)


def replace_failing_kernels(
    model: NativeModel,
    kernels: TritonKernels,
    block_size: int,
    pieces: tuple[int, ...] = PIECES,
    lora: LoraSpec | None = None,
) -> None:
    """Run the self-test, and replace each kernel that fails on any rank, on every rank."""
    shallow = model.one_layer_of_each_kind()
    replaced: set[str] = set()
    while faults := _faults_of_all_ranks(
        kernels, _first_fault(shallow, kernels, block_size, pieces, lora)
    ):
        for kernel, what in faults.items():
            if kernel.endswith(_MATMULS) and not kernels.matmuls.one_tile and kernels.invariant:
                log.warning("The kernel %s %s. Trying one tile for all batches.", kernel, what)
                kernels.matmuls.one_tile = True
                continue
            if kernel in replaced:
                raise EngineError(f"The kernel {kernel} {what}, and so does the reference's.")
            log.warning(
                "SELF-TEST FAILED: the kernel %s %s. The slow reference replaces it, and OUTPUTS "
                "ARE NOT BATCH-INVARIANT. Please report this, with the output of llmkit doctor.",
                kernel,
                what,
            )
            kernels.fall_back("add_in_order" if kernel == "all_reduce" else kernel)
            replaced.add(kernel)


def _faults_of_all_ranks(kernels: Kernels, own: dict[str, str]) -> dict[str, str]:
    if not kernels.peers:
        return own
    votes = torch.tensor([float(name in own) for name in KERNEL_NAMES], device=kernels.device)
    kernels.peers.sum(votes, lambda terms, out: Kernels.add_in_order(kernels, terms, out))
    failed = [name for name, count in zip(KERNEL_NAMES, votes.tolist(), strict=True) if count]
    return {name: own.get(name, "fails on another rank") for name in failed}


def _first_fault(
    model: NativeModel,
    kernels: Kernels,
    block_size: int,
    pieces: tuple[int, ...],
    lora: LoraSpec | None,
) -> dict[str, str]:
    spec = model.spec
    if spec.needs_whole_prompts:
        pieces = (min(sum(pieces), spec.max_positions),)
    length = sum(pieces) + _OTHER_PROMPT
    limits = Limits(
        num_blocks=length // block_size + 3,
        block_size=block_size,
        max_model_len=length,
        max_seqs=2,
        max_tokens=length,
        max_span=length,
        prefix_caching=False,
        windows=NO_GROUPS if spec.encoder else ONE_FULL_GROUP,
        lora=lora,
    )
    prompt = random.Random(0).choices(range(spec.vocab_size), k=sum(pieces))
    checker = _Checker(kernels)
    runner = ModelRunner(model, cast(Kernels, checker), limits, eager=True)
    for prompts, sizes in (([prompt[-_OTHER_PROMPT:], prompt], [length]), ([prompt], pieces)):
        scheduler = Scheduler(limits, b"", compare_checksums=False)
        for index, tokens in enumerate(prompts):
            scheduler.add(Request(str(index), tokens, _PARAMS))
        checker.watched = len(prompts) - 1
        adapters = _load_adapters(runner.lora_slots, len(prompts))
        for size in sizes:
            scheduler.step_size = StepSize(size, limits.max_seqs)
            step = scheduler.schedule()
            assert step, "the prompt is as long as its pieces"
            step = msgspec.structs.replace(step, id=-1, adapter_slots=adapters[step.slots])
            runner.launch(step).result()  # no fault fires in a step with that id
    return checker.fault


def _load_adapters(slots: LoraSlots | None, prompts: int) -> Ints:
    """Load an adapter for each prompt, as far as the slots go, and return each prompt's slot.

    The long prompt is the last, and always gets the same adapter.
    """
    chosen = np.full(prompts, NO_ADAPTER, np.int32)
    if slots:
        for seed, slot in enumerate(reversed(range(min(prompts, slots.count)))):
            _write_random_adapter(slots, slot, seed)
            chosen[-1 - seed] = slot
    return chosen


def _write_random_adapter(slots: LoraSlots, slot: int, seed: int) -> None:
    """The modules differ in rank, and hold NaN past their ranks."""
    noise = torch.from_numpy(np.random.default_rng(seed).standard_normal(_NOISE, np.float32))

    def fill(target: Tensor, rank: int, scale: float) -> None:
        values, size = (noise * scale).to(target.device, target.dtype), target[:rank].numel()
        target[:rank] = values.repeat(-(-size // _NOISE))[:size].view(target[:rank].shape)
        target[rank:] = torch.nan

    for weights in slots.weights.values():
        for module in range(weights.modules):
            rank = max(weights.max_rank // (1 + seed) - module, 1)
            weights.ranks[slot, module] = rank
            # A is small, so that the rounding of a sum that cancels is within the absolute
            # tolerance. B makes up for that, so that a wrong update exceeds the relative one.
            a, columns = weights.a[slot, module], slice(*weights.bounds[module : module + 2])
            fill(a, rank, a.shape[1] ** -0.5 / 32)
            fill(weights.b[slot, :, columns], rank, 16 * rank**-0.5)


def _allowing_near_ties(got: Tensor, wanted: Tensor) -> Tensor:
    """Excuse a few rows. Correct sigmoids can differ in the last bit, and so swap two experts."""
    odd = (got.float() - wanted.float()).abs().amax(dim=1, keepdim=True) > 1e-5
    return torch.where(odd, got, wanted) if odd.sum() <= _NEAR_TIES else wanted


class _Checker(TracingKernels):
    """Records the first fault but keeps running, since other ranks wait in the next collective."""

    def __init__(self, inner: Kernels) -> None:
        super().__init__(inner)
        self.fault: dict[str, str] = {}
        self.watched = 0  # the long prompt's slot
        self._calls: Counter[str] = Counter()  # since this pass or tile of the head began
        self._fingerprints: dict[tuple[str, str, int, int], int] = {}
        self._stage = ""

    def embed(self, table: Matrix, first_token: int, batch: Batch, out: Tensor) -> None:
        if batch is not self._batch:  # a pass may look its tokens up in a second table
            self._stage, self._calls = "forward", Counter()
        super().embed(table, first_token, batch, out)

    def _take_rows(self, batch: Batch, rows: tuple[Tensor, ...]) -> None:
        """Stages are checked separately, so derive a later stage's inputs from the positions."""
        self._stage, self._calls = "forward", Counter()
        for each in rows:
            columns = torch.arange(each.shape[1], device=each.device)
            each.copy_(((batch.positions[:, None] + 1) * (columns + 1) % 61 - 30) / 32)

    def send(self, *rows: Tensor) -> None:
        pass

    def _begin_head(self, rows: Tensor) -> None:
        self._stage, self._calls = "head", Counter()
        super()._begin_head(rows)

    def _run(self, kernel: str, call: Callable[[], None]) -> None:
        try:
            super()._run(kernel, call)
        except Exception as error:  # Triton's compiler errors have no common class
            if kernel == "all_reduce" or isinstance(error, torch.OutOfMemoryError):
                raise
            self._note(kernel, f"raises {type(error).__name__}: {str(error).strip()[-200:]!r}")

    def _check(self, kernel: str, got: Tensor, wanted: Tensor, weight: str = "") -> None:
        if not wanted.isfinite().all():
            return  # the cause is the weights or an earlier kernel
        if kernel == "route":
            wanted = _allowing_near_ties(got, wanted)
        try:
            self._stop_if_wrong(kernel, got, wanted, weight)
        except TraceStop as stop:
            self._note(kernel, stop.finding.what)
        if self._inner.invariant:
            self._compare_with_earlier(kernel, got)

    def _compare_with_earlier(self, kernel: str, got: Tensor) -> None:
        self._calls[kernel] += 1
        octets = got.reshape(len(self._slots), -1).contiguous().view(torch.uint8)
        factors = torch.arange(1, octets.shape[1] + 1, device=got.device)
        fingerprints = torch.cat([(part * factors).sum(dim=1) for part in octets.split(16)])
        rows = zip(
            self._slots.tolist(), self._positions.tolist(), fingerprints.tolist(), strict=True
        )
        for slot, position, fingerprint in rows:
            key = (self._stage, kernel, self._calls[kernel], position)
            if (
                slot == self.watched
                and self._fingerprints.setdefault(key, fingerprint) != fingerprint
            ):
                self._note(kernel, _VARIES)

    def _note(self, kernel: str, what: str) -> None:
        self.fault = self.fault or {kernel: what}
