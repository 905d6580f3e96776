"""Sorts the inputs of a matrix whose groups are not consecutive, as with GPTQ's `desc_act`.

The kernels need consecutive groups. So the weights' columns are sorted by group at load, and a
matmul gathers its inputs in the same order.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from llmkit.checkpoint.sharding import Axis
from llmkit.errors import ModelError
from llmkit.kernels.codes import Codes

_RUN = 32  # the smallest group for which all back ends have their fast kernels


class SortedInputs(NamedTuple):
    inputs: Tensor  # for each sorted column: its index among the rank's inputs, or -1 for padding
    groups: Tensor  # for each run of columns: its group

    def apply(self, codes: Codes) -> Codes:
        """`codes` has the rank's columns, and the tables of all groups."""
        inputs, groups = (each.to(codes.values.device) for each in self)
        zeros = None if codes.zeros is None else codes.zeros[:, groups]
        return Codes(
            codes.values.index_select(1, inputs.clamp(min=0)), codes.scales[:, groups], zeros
        )


def run_length(group: int, inputs: Axis) -> int:
    """The columns that share a scale once they are sorted.

    A rank with some of the inputs has an uneven share of each group, and pads it to whole runs.
    """
    return group if len(inputs.kept) == inputs.size or group % _RUN else _RUN


def sort_by_group(name: str, group_of: Tensor, group: int, inputs: Axis) -> SortedInputs:
    """`group_of` is the tensor `name`, which has the group of each of the layer's inputs."""
    in_order = torch.arange(inputs.size) // group
    if (group_of == -1).all():  # compressed-tensors' mark for a layer that was not reordered
        group_of = in_order
    if not torch.equal(group_of.long().sort().values, in_order):
        raise ModelError(
            f"{name!r} does not divide the inputs into groups of {group}. Download the model again."
        )
    own, order = group_of[inputs.part].long().sort(stable=True)
    run, counts = run_length(group, inputs), own.bincount()
    runs = -(-counts // run)
    padding_before = (runs * run - counts).cumsum(0) - (runs * run - counts)
    columns = torch.full((int(runs.sum()) * run,), -1)
    columns[torch.arange(len(own)) + padding_before[own]] = order
    return SortedInputs(columns, torch.repeat_interleave(runs))
