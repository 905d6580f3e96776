"""The content of a dump, and its encoding: a ZIP of one JSON document and one file of arrays.

Released dumps must always open. Add a field only with a default that means the old behaviour.
"""

import zipfile
from typing import IO, Annotated, Any

import msgspec
from msgspec import Meta

from llmkit.checkpoint.cache_specs import ONE_FULL_GROUP
from llmkit.checkpoint.lora.adapter import AdapterRecord
from llmkit.checkpoint.spec import Checkpoint
from llmkit.engine import wire
from llmkit.engine.limits import Limits
from llmkit.engine.messages import Device, Ready
from llmkit.engine.recovery.incident import Incident, RankReport
from llmkit.engine.request import TokenParams
from llmkit.engine.step import Flags, Ints, Longs, Step

FORMAT, VERSION = "llmkit dump", 6
SUFFIX = ".llmdump"
MANIFEST_NAME, ARRAYS_NAME = "manifest.json", "arrays.msgpack"
MOST_STEPS, MOST_REQUESTS, MOST_CROPS = 64, 2**16, 2**18
_MOST_GROUPS_OF_VERSION_5 = 8


class RankRecord(msgspec.Struct, frozen=True, kw_only=True):
    """One rank's state, device and build."""

    report: RankReport
    device: Device | None = None  # these two are None if the first start failed
    ready: Ready | None = None
    device_errors: dict[str, str] = {}  # what the driver reports, where it can be asked


class CropRecord(msgspec.Struct, frozen=True, gc=False):
    """One crop of a request's images."""

    start: int  # the position of its first token
    height: int
    width: int
    pixels: int  # an index into `Arrays.pixels`

    @property
    def size(self) -> int:
        return 3 * self.height * self.width


class RequestRecord(msgspec.Struct, frozen=True, kw_only=True):
    """One request of the in-flight steps. Its tokens and checksums are in `Arrays`."""

    id: str
    prompt_len: int
    first_scored: int  # the position of its first checksum
    params: TokenParams
    adapter: AdapterRecord | None = None
    crops: tuple[CropRecord, ...] = ()


class StepSummary(msgspec.Struct, frozen=True, gc=False):
    """The size and duration of one step that finished before the incident."""

    id: int
    requests: int
    tokens: int
    held_blocks: int
    seconds: float  # until its result, from its sending or the previous result, whichever is later


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    """The JSON document of a dump."""

    format: str = FORMAT
    version: int = VERSION
    incident: Incident
    config: dict[str, dict[str, Any]]  # by section, without secrets
    versions: dict[str, str]
    checkpoint: Checkpoint
    limits: Limits | None = None  # None if the first start failed
    assured: bool = False  # whether the ranks were batch-invariant, so checksums are comparable
    ranks: list[RankRecord]
    held_blocks: int = 0
    waiting_requests: int = 0
    history: list[StepSummary] = []  # the steps before, oldest first
    requests: list[RequestRecord] = []
    span_requests: list[list[int]] = []  # for each span of each step, an index into `requests`
    edits: tuple[str, ...] = ()  # what replay did to it: minimized, scrubbed or synthetic


class Arrays(msgspec.Struct, frozen=True, kw_only=True, eq=False):
    """The binary part of a dump."""

    # Bounded, since an empty array is two bytes in the file and over a hundred in memory.
    steps: Annotated[list[Step], Meta(max_length=MOST_STEPS)] = []  # in flight, oldest first
    tokens: Annotated[list[Ints], Meta(max_length=MOST_REQUESTS)] = []  # one for each request
    checksums: Annotated[list[Longs], Meta(max_length=MOST_REQUESTS)] = []
    # Of each distinct crop. One that was left out is empty.
    pixels: Annotated[list[Flags], Meta(max_length=MOST_CROPS)] = []


class Dump(msgspec.Struct, frozen=True, eq=False):
    """The whole content of a dump file."""

    manifest: Manifest
    arrays: Arrays


def write_dump(dump: Dump, file: IO[bytes]) -> None:
    """Write the dump, marked with the oldest format version that can hold it."""
    manifest = msgspec.structs.replace(dump.manifest, version=_oldest_version(dump))
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr(MANIFEST_NAME, msgspec.json.format(msgspec.json.encode(manifest)))
        archive.writestr(ARRAYS_NAME, wire.encode(dump.arrays))


def _oldest_version(dump: Dump) -> int:
    limits, spec = dump.manifest.limits, dump.manifest.checkpoint.spec
    masks_drafts = any(len(step.masks) and step.draft_counts.any() for step in dump.arrays.steps)
    if (
        masks_drafts
        or dump.manifest.checkpoint.draft_head
        or (spec.delta and limits and limits.max_drafts)
    ):
        return 6  # an older reader would run the draft tokens in another way
    if spec.vision:
        return 6  # an older reader would run the steps without their images
    if spec.global_heads or (limits and len(limits.windows) > _MOST_GROUPS_OF_VERSION_5):
        return 6  # an older reader would call the dump damaged
    if limits and limits.lora:
        return 5  # an older reader would run the steps without their adapters
    if spec.rope.divisors or (spec.quantization and spec.quantization.scheme == "mxfp4"):
        return 5  # an older reader would call the dump damaged, and not ask for an upgrade
    if spec.pooling:
        return 4  # an older reader would take the model for one that generates
    if limits and limits.windows != ONE_FULL_GROUP:
        return 3  # an older reader would take a span's block tables for one table
    if (limits and limits.stages > 1) or any(len(step.tails) for step in dump.arrays.steps):
        return 2  # an older reader would miss the tails, and run every rank in one stage
    return 1
