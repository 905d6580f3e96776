"""A rank's part of the LoRA adapters, and how a pass applies them.

An adapter is sharded as its module is. Where a rank has some of the inputs, its update is a partial
sum, which the module's own all-reduce completes. So adapters need no communication.
"""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from llmkit.checkpoint.lora.spec import LoraSpec
from llmkit.checkpoint.sharding import Axis
from llmkit.kernels.interface import Kernels
from llmkit.kernels.operands import Batch, LoraRows, LoraWeights
from llmkit.models.loader.formats import OutputRows
from llmkit.models.workspace import Workspace


@dataclass(frozen=True, eq=False)
class LoraSite:
    """A layer that adapters may change: its outputs, side by side, and its inputs."""

    parts: Sequence[OutputRows]
    inputs: Axis

    @property
    def modules(self) -> dict[str, list[Axis]]:
        """Each of the checkpoint's modules in this layer, and the outputs that it gives."""
        runs = itertools.groupby(self.parts, key=lambda part: part.layer)
        return {name: [part.axis for part in parts] for name, parts in runs}


class LoraSlots:
    """The adapters' weights, at fixed addresses, so that a recorded step serves any adapters."""

    def __init__(self, sites: Iterable[LoraSite], lora: LoraSpec, device: torch.device) -> None:
        self.count = lora.slots
        self.dtype: torch.dtype = getattr(torch, lora.dtype)
        self.weights = {
            site: _allocate(site, lora, self.dtype, device)
            for site in sites
            if any(map(lora.allows, site.modules))
        }

    def load(
        self, slot: int, factors: Mapping[str, Sequence[Tensor]], on_progress: Callable[[], None]
    ) -> None:
        """Put an adapter in a slot. `factors` has the whole A and B of each `LoraModule`."""
        for site, weights in self.weights.items():
            ranks = []
            for index, (name, axes) in enumerate(site.modules.items()):
                ranks.append(rank := len(factors[name][0]) if name in factors else 0)
                if rank:
                    (a, b), columns = factors[name], slice(*weights.bounds[index : index + 2])
                    weights.a[slot, index, :rank] = a[:, site.inputs.part]
                    weights.b[slot, :rank, columns] = torch.cat([b[:, x.part] for x in axes], 1)
            weights.ranks[slot] = torch.tensor(ranks, dtype=torch.int32, device="cpu")
            on_progress()


@dataclass(frozen=True)
class LoraPass:
    """Adds each row's adapter to the outputs of the layers, in one pass."""

    kernels: Kernels
    workspace: Workspace
    slots: LoraSlots
    rows: LoraRows

    def adapts(self, site: LoraSite) -> bool:
        return site in self.slots.weights

    def add(self, site: LoraSite, x: Tensor, out: Tensor) -> None:
        if weights := self.slots.weights.get(site):
            self.kernels.lora_shrink(x, weights, self.rows, shrunk := self._buffer(weights))
            self.kernels.lora_expand(shrunk, weights, self.rows, out)

    def add_to_embedding(self, site: LoraSite, batch: Batch, out: Tensor) -> None:
        if weights := self.slots.weights.get(site):
            first_token, shrunk = site.inputs.kept.start, self._buffer(weights)
            self.kernels.lora_embed(weights, first_token, batch, self.rows, shrunk)
            self.kernels.lora_expand(shrunk, weights, self.rows, out)

    def _buffer(self, weights: LoraWeights) -> Tensor:
        width = weights.modules * weights.max_rank
        return self.workspace.get("shrunk", len(self.rows.order), width, torch.float32)


def _allocate(
    site: LoraSite, lora: LoraSpec, dtype: torch.dtype, device: torch.device
) -> LoraWeights:
    widths = [sum(len(axis.kept) for axis in axes) for axes in site.modules.values()]
    shape = (lora.slots, len(widths), lora.max_rank, len(site.inputs.kept))
    return LoraWeights(
        a=torch.empty(shape, dtype=dtype, device=device),
        b=torch.empty((lora.slots, lora.max_rank, sum(widths)), dtype=dtype, device=device),
        ranks=torch.zeros(shape[:2], dtype=torch.int32, device=device),
        bounds=tuple(itertools.accumulate(widths, initial=0)),
        name=f"the adapter of {', '.join(site.modules)}",
    )
