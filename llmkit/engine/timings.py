"""The result of `llmkit bench kernels`, as it is stored."""

from typing import Literal

import msgspec


class Ceilings(msgspec.Struct, frozen=True, kw_only=True):
    """The device's measured peak memory bandwidth and arithmetic throughput."""

    bytes_per_second: float  # read from memory
    flops_per_second: float


class KernelTime(msgspec.Struct, frozen=True, kw_only=True):
    """The timing of one kernel call. `bytes` and `flops` are the least that could do the work."""

    kernel: str
    shape: str
    calls: int  # how often a step of the whole model makes this call
    seconds: float
    bytes: int
    flops: int
    ceiling_share: float  # the fraction that it reaches of whichever ceiling is closer
    torch_seconds: float | None  # the same work in torch.mm or scaled_dot_product_attention


class StepTime(msgspec.Struct, frozen=True, kw_only=True):
    """The timings of all kernel calls in one step."""

    phase: Literal["decode", "prefill"]
    rows: int
    context_len: int
    seconds: float  # the total for the whole model, without collectives
    recurrence_share: float | None  # the fraction of `seconds` spent in the recurrence
    kernels: list[KernelTime]


class Timings(msgspec.Struct, frozen=True, kw_only=True):
    """One run of the benchmark."""

    version: Literal[1] = 1
    model: str
    dtype: str
    precision: str | msgspec.UnsetType = msgspec.UNSET  # of the weights and the cache
    tensor_parallel_size: int
    device: str
    threads: int
    build: str
    torch: str
    deterministic: bool
    ceilings: Ceilings
    steps: list[StepTime]
