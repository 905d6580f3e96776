"""Runs one step: uploads its inputs, runs the model, and samples or pools."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from llmkit.checkpoint.cache_specs import CacheSpec, paged_specs
from llmkit.checkpoint.footprint import parameter_count
from llmkit.engine.limits import Limits
from llmkit.engine.masks import Masks, with_masks
from llmkit.engine.messages import LoadAdapter
from llmkit.engine.step import (
    NO_SUMS,
    Ints,
    Longs,
    Step,
    StepResult,
    ranges,
    table_offsets,
)
from llmkit.engine.worker.adapters import StagedAdapters, unpack_adapter
from llmkit.engine.worker.embedding_ids import StagedEmbeddingIds
from llmkit.engine.worker.images import StagedImages
from llmkit.engine.worker.launched import ForwardedStep, LaunchedStep
from llmkit.engine.worker.pooler import Pooler
from llmkit.engine.worker.recordings import Recordings
from llmkit.engine.worker.sampler import Sampler
from llmkit.engine.worker.staging import (
    Fence,
    StagedTensor,
    download,
    gather,
    scatter,
    to_device,
    upload,
)
from llmkit.kernels.interface import Kernels
from llmkit.kernels.operands import Batch
from llmkit.models import NativeModel
from llmkit.models.caches import Allocator, Cache, CacheSizes, CacheTensors, allocate_private
from llmkit.models.context import ForwardContext
from llmkit.models.interface import GeneratingModel, Model, PoolingModel
from llmkit.models.lora import LoraSlots
from llmkit.models.workspace import Workspace
from llmkit.util.progress_board import GRACE, STEP, Phase

_SLOWEST_FLOPS = 1e12  # far below the speed of any healthy GPU


class Drafter(Protocol):
    """Writes a step's draft tokens into the requests' histories, before the model runs."""

    runner: "ModelRunner"

    def propose(self, step: Step) -> None:
        """It is called for every step, even one with no draft tokens."""

    def forget(self, blocks: Sequence[int]) -> None:
        """Note that these blocks got their content from a tier, and not from a step."""

    def stage(self, step: Step, padded_rows: int) -> None:
        """Upload what `run_model` needs for the step."""

    def run_model(self, model: Model, ctx: ForwardContext, hidden: Tensor) -> None:
        """Run the model's forward pass, with anything that later drafts need of it."""


class ModelRunner:
    """Runs steps on one rank, and owns its buffers. Steps can rebuild everything in them.

    It has one slot and one block more than the scheduler knows of, for padding rows.
    """

    def __init__(
        self,
        model: Model,
        kernels: Kernels,
        limits: Limits,
        *,
        eager: bool,
        history: Tensor | None = None,
        allocate: Allocator = allocate_private,
        extra_layers: Sequence[CacheSpec] = (),
        caches: Sequence[Cache] = (),
    ) -> None:
        """The cache also gets `extra_layers`. Given `caches`, the runner allocates none."""
        spec, device = model.spec, kernels.device
        self._model, self._kernels, self._limits = model, kernels, limits
        blocks, rollback = limits.num_blocks + 1, limits.max_drafts or 0
        sizes = CacheSizes(blocks, limits.block_size, limits.states, limits.windows, rollback)
        specs = [] if caches else [*model.cache_specs, *extra_layers]
        self.cache = CacheTensors(kernels, specs, sizes, allocate)
        self._caches = caches or self.cache.layers[: len(model.cache_specs)]
        paged = paged_specs(model.cache_specs).values()
        self._widest_head = max((each.head_dim for each in paged), default=spec.head_dim)
        self.rope_tables = [table.to(device) for table in model.rope_tables(limits.max_model_len)]
        self._workspace = Workspace(kernels, limits.max_tokens)
        self.lora_slots = slots = None
        if limits.lora:
            sites = cast(NativeModel, model).lora_sites()
            self.lora_slots = slots = LoraSlots(sites, limits.lora, device)
        self._adapters = slots and StagedAdapters(slots, kernels, self._workspace)
        self.history = _new_history(limits, device) if history is None else history
        self.drafter: Drafter | None = None
        self.images: StagedImages | None = None
        self._slots, self._positions, self._finite, *self._tables = (
            StagedTensor(limits.max_tokens, torch.int32, device)
            for _ in range(3 + max(len(limits.windows), 1))  # a `Batch` always has tables
        )
        self._ids = spec.encoder and StagedEmbeddingIds(spec.encoder, limits.max_tokens, device)
        self._bounds = StagedTensor(limits.max_seqs + 1, torch.int32, device)
        self._blocks = StagedTensor(limits.max_table_entries + 1, torch.int32, device)
        self._forward = Recordings(kernels, self._call_kernels, limits.max_tokens, eager)
        hidden = self._workspace.get("hidden", limits.max_tokens, spec.hidden_size)
        self.samples = model.shard.is_last
        self._head: Sampler | Pooler
        if self.samples and spec.pooling:
            self._head = Pooler(cast(PoolingModel, model), kernels, limits, hidden, eager)
        elif self.samples:
            generating = cast(GeneratingModel, model)
            self._head = Sampler(generating, kernels, limits, hidden, self.history, slots, eager)

    @property
    def padded_sizes(self) -> tuple[int, ...]:
        return self._forward.sizes

    def load_adapter(self, command: LoadAdapter, data: bytearray) -> None:
        """Replace a slot's adapter, for the steps that are launched later."""
        assert self.lora_slots
        factors = unpack_adapter(command, data, self.lora_slots.dtype)
        self.lora_slots.load(command.slot, factors, self._kernels.board.advance)

    def note_imported(self, blocks: Sequence[int]) -> None:
        """Note that these blocks got their content from a tier, and not from a step."""
        if self.drafter:
            self.drafter.forget(blocks)

    def prepare(self, on_progress: Callable[[int, int], None]) -> None:
        """Compile kernels and record calls now, so that no step has to wait for that."""
        self._kernels.board.cells[STEP] = -1
        none = np.empty(0, np.int32)
        self._stage(none, none, [none] * len(self._tables), none, none, self._limits.max_tokens)
        if self.images:
            self.images.stage(None, none, self._limits.max_tokens)
        passes = {Phase.FORWARD: self._forward}
        if self.samples:
            passes[Phase.SAMPLING] = self._head.recordings
        for phase, recordings in passes.items():
            for done, preparation in enumerate(preparations := list(recordings.preparations())):
                on_progress(done, len(preparations))
                self._kernels.enter_phase(phase)
                preparation()
        if self.drafter:
            self.drafter.runner.prepare(on_progress)

    def run(self, step: Step) -> StepResult:
        result = self.launch(step).result()
        assert isinstance(result, StepResult), "only the last stage has one"
        return result

    def launch(
        self, step: Step, wait_for_masks: Callable[[], Masks] | None = None
    ) -> LaunchedStep | ForwardedStep:
        """Queue the step on the device, without waiting for earlier steps to finish.

        The step reads the tokens that they sample from the history on the device.
        """
        kernels = self._kernels
        ends = step.lengths.cumsum(dtype=np.int32)
        rows = np.arange(ends[-1], dtype=np.int32)
        spans = np.arange(len(ends), dtype=np.int32).repeat(step.lengths)
        positions = rows + (step.starts + step.lengths - ends)[spans]
        grace, cells = self._grace_ms(step, positions), kernels.board.cells
        cells[STEP], cells[GRACE] = step.id, max(cells[GRACE], grace)
        kernels.enter_phase(Phase.FORWARD)
        if len(step.tokens):
            self._upload_tokens(step)
        if len(step.tails):
            scatter(step.tails, self._history_indices(step, 0, step.tail_counts), self.history)
        padded = self._forward.padded(len(rows))
        if self.images:
            self.images.encode(step)
            self.images.stage(step, positions, padded)
        if self.drafter:
            self.drafter.propose(step)
            self.drafter.stage(step, padded)
            kernels.enter_phase(Phase.FORWARD)
        offsets = table_offsets(step, self._limits.windows, self._limits.block_size)
        tables = [each[spans] for each in offsets]
        self._stage(
            step.slots[spans], positions, tables, step.blocks, ends[step.lengths > 0], padded
        )
        if self._ids:
            self._ids.stage(step, spans, positions)
        if self._adapters:
            self._adapters.stage(step.adapter_slots[spans])
        # On a CPU, the forward pass evicts the Python interpreter from the caches. So the inputs of
        # the sampler and of the checksums are staged before the pass, while Python is still fast.
        stage_early = self.samples and kernels.device.type == "cpu" and not step.awaits_masks
        plan = self._head.stage(step, ends, spans, positions) if stage_early else None
        take_checksums = self._stage_checksums(step)
        for slot, snapshot in self._snapshots(step.restores):
            self._copy_state(snapshot, slot)
        if len(rows):  # or else the step only advances the vision encoder
            self._forward.run(padded)
        for slot, snapshot in self._snapshots(step.saves):
            self._copy_state(slot, snapshot)
        sums = take_checksums()
        clipped = None if self.cache.clipped is None else download(self.cache.clipped)
        if not self.samples:
            return ForwardedStep(Fence(kernels.device), grace, sums, clipped)

        if step.awaits_masks:
            assert wait_for_masks
            step = with_masks(step, wait_for_masks())
            cells[GRACE] = max(cells[GRACE], grace)  # sending an earlier result may have lowered it
        kernels.enter_phase(Phase.SAMPLING)
        drafts = self._read_drafts(step)  # before sampling overwrites them
        plan = plan or self._head.stage(step, ends, spans, positions)
        tiles, groups = self._head.run(plan)
        finite = self._finite.read(len(rows))
        return LaunchedStep(
            step, Fence(kernels.device), finite, plan, tiles, groups, grace, drafts, sums, clipped
        )

    def _snapshots(self, pairs: Ints) -> list[tuple[int, int]]:
        """Return (slot, state index) pairs. Snapshots are stored after the slots' states."""
        first = self._limits.first_snapshot
        return [(slot, first + index) for slot, index in pairs.reshape(-1, 2).tolist()]

    def _copy_state(self, source: int, target: int) -> None:
        for states in self.cache.states:
            states.words[:, target] = states.words[:, source]

    def _stage_checksums(self, step: Step) -> Callable[[], Longs]:
        """Return a function that queues the checksums that the step names. See `download`."""
        blocks, states, device = step.checked_blocks, step.checked_states, self._kernels.device
        if not (len(blocks) or len(states)):
            return lambda: NO_SUMS
        # Each kind has tensors of its own, since Triton compiles again for an unaligned view.
        sums, calls = [], []
        for kind, indices, fills in (
            (self.cache.blocks, blocks, step.checked_lengths),
            (self.cache.states, states + self._limits.first_snapshot, np.ones_like(states)),
        ):
            if len(indices):
                places, ends = to_device(indices, device), to_device(fills, device)
                sums.append(torch.zeros(len(indices), dtype=torch.int64, device=device))
                calls += [(entries, places, ends, sums[-1]) for entries in kind]

        def run() -> Longs:
            for arguments in calls:
                self._kernels.add_checksums(*arguments)
            return download(torch.cat(sums) if len(sums) > 1 else sums[0])

        return run

    def _grace_ms(self, step: Step, positions: Ints) -> int:
        """The extra milliseconds that the watchdog should allow for one layer of this step.

        A CPU needs none, as it reports progress inside kernels. Other devices report once a layer.
        """
        if self._kernels.device.type == "cpu":
            return 0
        spec, shard = self._model.spec, self._model.shard
        products = (
            2 * len(positions) * parameter_count(spec, shard, active=True) / len(shard.layers.kept)
        )
        attention = 4 * int(positions.sum()) * len(shard.heads.kept) * self._widest_head
        encoder = self.images.layer_flops(step) if self.images else 0
        return int(1000 * max(products + attention, encoder) / _SLOWEST_FLOPS)

    def _upload_tokens(self, step: Step) -> None:
        ends = step.token_counts.cumsum()
        for span in np.flatnonzero(step.token_counts):
            known = step.tokens[ends[span] - step.token_counts[span] : ends[span]]
            upload(known, self.history[int(step.slots[span])])

    def _read_drafts(self, step: Step) -> Ints:
        if not len(step.tails):
            return step.tails
        counts = step.draft_counts
        return gather(self.history, self._history_indices(step, step.lengths - counts, counts))

    def _history_indices(self, step: Step, offsets: Ints | int, counts: Ints) -> Longs:
        """The flat indices in the history of `counts` tokens of each span, from `offsets` on."""
        firsts = step.slots.astype(np.int64) * self.history.shape[1] + step.starts
        return ranges(firsts + offsets, counts)

    def _stage(
        self,
        slots: Ints,
        positions: Ints,
        tables: Sequence[NDArray[Any]],
        blocks: Ints,
        ends: Ints,
        rows: int,
    ) -> None:
        limits = self._limits
        self._slots.write_padded(slots, rows, limits.max_seqs)
        self._positions.write_padded(positions, rows, 0)
        for staged, offsets in zip(self._tables, tables, strict=False):
            staged.write_padded(offsets, rows, len(blocks))
        self._blocks.write_padded(blocks, len(blocks) + (rows > len(slots)), limits.num_blocks)
        bounds = np.concatenate(([0], ends), dtype=np.int32)
        self._bounds.write_padded(bounds, min(rows, limits.max_seqs) + 1, len(slots))

    def _call_kernels(self, rows: int) -> None:
        batches = [
            Batch(
                slots=self._slots.tensor[:rows],
                positions=self._positions.tensor[:rows],
                tables=tables.tensor[:rows],
                blocks=self._blocks.tensor,
                history=self.history,
                bounds=self._bounds.tensor[: rows + 1],
            )
            for tables in self._tables
        ]
        caches, ids = self._caches, self._ids.first(rows) if self._ids else None
        lora = self._adapters.first(rows) if self._adapters else None
        images = self.images.rows(rows) if self.images else None
        if self.images:
            batches = [self.images.extend(batch) for batch in batches]
        run = ForwardContext(
            self._kernels,
            batches,
            caches,
            self.rope_tables,
            self._workspace,
            ids,
            lora,
            images=images,
        )
        hidden = run.buffer("hidden", self._model.spec.hidden_size)
        if self.drafter:
            self.drafter.run_model(self._model, run, hidden)
        else:
            self._model(run, hidden)
        if self.samples:  # any NaN in a row, or in what it attended to, reaches `hidden`
            self._kernels.all_finite(hidden, self._finite.tensor[:rows])


def _new_history(limits: Limits, device: torch.device) -> Tensor:
    shape = (limits.max_seqs + 1, limits.max_model_len + 1)
    history = torch.empty(shape, dtype=torch.int32, device=device)
    history[:, :2] = 0  # padding rows read these
    return history
