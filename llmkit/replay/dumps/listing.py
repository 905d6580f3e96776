"""Lists a folder's dumps, grouped by cause and device."""

from pathlib import Path

import msgspec

from llmkit.engine.recovery.dumps.format import SUFFIX
from llmkit.engine.recovery.dumps.reader import read_manifest
from llmkit.errors import DumpError
from llmkit.replay.dumps.advice import ReplayTarget
from llmkit.replay.dumps.inspect import format_time, name_device
from llmkit.util.display import Display
from llmkit.util.plural import counted

_SHOWN_PER_GROUP = 5


class DumpEntry(msgspec.Struct, frozen=True):
    """One dump in a listing."""

    time: float
    id: str
    cause: str
    path: str


class DumpGroup(msgspec.Struct):
    """The dumps that have the same kind of failure, on the same rank and device."""

    kind: str
    signature: str
    rank: int | None
    device: str
    dumps: list[DumpEntry] = []  # newest first


class Listing(msgspec.Struct):
    """The dumps of one folder. `--json` prints it, so its field names must not change."""

    folder: str
    groups: list[DumpGroup] = []  # the group with the newest dump comes first
    unreadable: list[str] = []


def list_dumps(folder: Path) -> Listing:
    listing, groups = Listing(str(folder)), dict[tuple[str, str, int | None, str], DumpGroup]()
    for path in sorted(path for path in folder.glob(f"*{SUFFIX}") if path.is_file()):
        try:
            manifest = read_manifest(path)
        except DumpError as error:
            listing.unreadable.append(str(error))
            continue
        incident, cause = manifest.incident, manifest.incident.cause
        devices = (name_device(rank) for rank in manifest.ranks if rank.report.rank == cause.rank)
        key = (cause.kind, cause.signature, cause.rank, next(devices, "no one device"))
        entry = DumpEntry(incident.time, incident.id, cause.text, str(path))
        groups.setdefault(key, DumpGroup(*key)).dumps.append(entry)
    for group in groups.values():
        group.dumps.sort(key=lambda entry: -entry.time)
    listing.groups = sorted(groups.values(), key=lambda group: -group.dumps[0].time)
    return listing


def show_listing(display: Display, listing: Listing) -> None:
    total = sum(len(group.dumps) for group in listing.groups)
    display.line(f"{counted(total, 'dump')} in {listing.folder}")
    for group in listing.groups:
        what = group.kind if group.signature == group.kind else f"{group.kind}, {group.signature}"
        where = group.device if group.rank is None else f"rank {group.rank}, {group.device}"
        display.heading(f"{len(group.dumps)} x {what}: {where}")
        display.line(f"  {group.dumps[0].cause}")
        for entry in group.dumps[:_SHOWN_PER_GROUP]:
            display.line(f"  {format_time(entry.time)}  {Path(entry.path).name}", "dim")
        if len(group.dumps) > _SHOWN_PER_GROUP:
            display.line(f"  and {len(group.dumps) - _SHOWN_PER_GROUP} older", "dim")
    if listing.unreadable:
        display.heading("Unreadable")
        display.bullets(listing.unreadable)
    if listing.groups:
        display.heading("Try next")
        display.bullets([ReplayTarget(Path(listing.groups[0].dumps[0].path)).command(inspect=True)])
