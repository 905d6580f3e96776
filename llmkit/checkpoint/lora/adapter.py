"""An adapter in the host's memory, from where it is sent to each new worker."""

from dataclasses import dataclass, field

import msgspec


class AdapterRecord(msgspec.Struct, frozen=True, kw_only=True):
    """What a dump stores of an adapter."""

    digest: str  # the SHA-256 of its weights as they are run. Equal digests give equal logits.
    name: str  # what requests call it
    folder: str  # absolute


class LoraModule(msgspec.Struct, frozen=True, gc=False):
    """The update of one module: `y += x @ A.T @ B`.

    A is `[rank, inputs]`. B is `[rank, outputs]`, and includes the adapter's scaling.
    """

    name: str  # with Llama's names, as in "model.layers.0.mlp.up_proj"
    rank: int
    inputs: int
    outputs: int


@dataclass(frozen=True, eq=False)
class Adapter:
    """An adapter that fits the model. It no longer depends on its files."""

    record: AdapterRecord
    modules: tuple[LoraModule, ...] = field(repr=False)
    data: bytes = field(repr=False)  # A and then B of each module in turn, in `LoraSpec.dtype`
