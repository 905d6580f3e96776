"""A worker's side of adapters: it unpacks the host's bytes, and groups a step's rows by slot."""

import numpy as np
import torch
from torch import Tensor

from llmkit.engine.messages import LoadAdapter
from llmkit.engine.step import NO_ADAPTER, Ints
from llmkit.engine.worker.staging import StagedTensor
from llmkit.kernels.interface import Kernels
from llmkit.kernels.operands import LoraRows
from llmkit.models.lora import LoraPass, LoraSlots
from llmkit.models.workspace import Workspace


class StagedAdapters:
    """The adapter of each row of a pass. At first, no row has one."""

    def __init__(self, slots: LoraSlots, kernels: Kernels, workspace: Workspace) -> None:
        self._slots, self._kernels, self._workspace = slots, kernels, workspace
        self._order = StagedTensor(workspace.max_rows, torch.int32, kernels.device)
        self._bounds = StagedTensor(slots.count + 1, torch.int32, kernels.device)

    def stage(self, slot_by_row: Ints) -> None:
        """Upload each row's slot. Any further rows are padding, and have no adapter."""
        rows = np.flatnonzero(slot_by_row != NO_ADAPTER)
        if len(rows):
            self._order.write(rows[slot_by_row[rows].argsort(kind="stable")].astype(np.int32))
        counts = np.bincount(slot_by_row[rows] + 1, minlength=self._slots.count + 1)
        self._bounds.write(counts.cumsum(dtype=np.int32))

    def first(self, rows: int) -> LoraPass:
        grouped = LoraRows(self._order.tensor[:rows], self._bounds.tensor)
        return LoraPass(self._kernels, self._workspace, self._slots, grouped)


def unpack_adapter(
    command: LoadAdapter, data: bytearray, dtype: torch.dtype
) -> dict[str, tuple[Tensor, Tensor]]:
    """Return A and B of each module, as views of `data`."""
    modules = command.modules
    sizes = [each.rank * width for each in modules for width in (each.inputs, each.outputs)]
    parts = torch.frombuffer(data, dtype=dtype).split_with_sizes(sizes)
    return {
        each.name: (a.view(each.rank, -1), b.view(each.rank, -1))
        for each, a, b in zip(modules, parts[::2], parts[1::2], strict=True)
    }
