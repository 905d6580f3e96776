"""The options of `llmkit doctor`."""

from typing import Annotated

from msgspec import Meta

from llmkit.config.engine import KernelsName
from llmkit.config.options import Option, Section, parse_count


class DoctorConfig(Section, frozen=True, kw_only=True):
    """What to check"""

    tensor_parallel_size: Annotated[
        Annotated[int, Meta(ge=1, le=64)] | None,
        Option(
            "Ranks for the collective check (default 2; 1 skips it), or for --model (default 1).",
            aliases=("-tp",),
        ),
    ] = None
    pipeline_parallel_size: Annotated[
        Annotated[int, Meta(ge=1, le=64)] | None,
        Option("With --model, the number of pipeline stages.", aliases=("-pp",)),
    ] = None
    data_parallel_size: Annotated[
        Annotated[int, Meta(ge=1, le=1024)] | None,
        Option("With --model, the number of replicas.", aliases=("-dp",)),
    ] = None
    device: Annotated[str, Option("The PyTorch device.")] = "auto"
    device_memory: Annotated[
        Annotated[int, Meta(ge=2**20, lt=2**60)] | None,
        Option(
            "With --model, plan for GPUs with this much memory, such as 80G. With --device cpu, "
            "it is the whole machine's memory. Default: what this machine has free.",
            parse=parse_count,
        ),
    ] = None
    kernels: Annotated[KernelsName, Option("The kernels to compare with the reference.")] = "auto"
    dump_dir: Annotated[str | None, Option("The dump folder, if it is not the default.")] = None
    json: Annotated[bool, Option("Print the result as JSON.")] = False
