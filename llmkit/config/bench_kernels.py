"""The options of `llmkit bench kernels`."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from llmkit.config.engine import Count, KernelsName
from llmkit.config.options import Option, Section, parse_count
from llmkit.errors import ConfigError


class KernelsBenchConfig(Section, frozen=True, kw_only=True):
    """Benchmark"""

    model: Annotated[
        str | None, Option("A Hugging Face model id, or a folder. No weights are read.")
    ] = None
    shape: Annotated[
        str | None, Option("In place of a model: a built-in shape, such as llama-3.1-8b.")
    ] = None
    dtype: Annotated[
        Literal["auto", "bfloat16", "float16", "float32"], Option("The type of the weights.")
    ] = "auto"
    quantization: Annotated[
        Literal["int8", "int4", "fp8"] | None,
        Option("Time an unquantized model or a shape with these weights.", aliases=("-q",)),
    ] = None
    kv_cache_dtype: Annotated[
        Literal["auto", "fp8"], Option("fp8 times attention with an FP8 KV cache.")
    ] = "auto"
    batch_size: Annotated[
        list[Count],
        Option("Requests in a decode step. Each value gets its own table. Default: 1 32."),
    ] = msgspec.field(default_factory=lambda: [1, 32])
    context_len: Annotated[
        Count, Option("The context length of each decoding request.", parse=parse_count)
    ] = 1024
    rows: Annotated[
        Count | None,
        Option("Tokens in the prefill step. Default: 8192 on a GPU, else 512.", parse=parse_count),
    ] = None
    num_iters: Annotated[Count, Option("Times to run each step. The median is reported.")] = 5
    output_json: Annotated[str | None, Option("A file to save the result in.")] = None

    device: Annotated[str, Option("cpu or cuda. auto is CUDA if there is a GPU.")] = "auto"
    kernels: Annotated[KernelsName, Option("The back end to time.")] = "auto"
    tensor_parallel_size: Annotated[
        Count, Option("Time the first of this many ranks, on one device.", aliases=("-tp",))
    ] = 1
    cpu_threads: Annotated[
        Annotated[int, Meta(ge=1, le=1024)] | None,
        Option("Compute threads. Default: the usable cores."),
    ] = None
    deterministic: Annotated[
        bool, Option("Use batch-invariant kernels. When this is off, a GPU multiplies with cuBLAS.")
    ] = True

    def __post_init__(self) -> None:
        if (self.model is None) == (self.shape is None):
            raise ConfigError("Give either --model or --shape, such as --shape llama-3.1-8b.")
