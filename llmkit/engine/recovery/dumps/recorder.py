"""Turns each incident into one log line and one dump, from what the host alone knows."""

import asyncio
import logging
import secrets
import time
from collections import Counter, deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import get_args

import msgspec
import numpy as np

from llmkit.engine.launcher import WorkerLauncher
from llmkit.engine.masks import Masks, with_masks
from llmkit.engine.recovery.diagnosis import software_traceback
from llmkit.engine.recovery.dumps.environment import device_errors, versions
from llmkit.engine.recovery.dumps.folder import DumpFolder
from llmkit.engine.recovery.dumps.format import (
    Arrays,
    Dump,
    Manifest,
    RequestRecord,
    StepSummary,
)
from llmkit.engine.recovery.dumps.images import MOST_PIXEL_BYTES, PixelStore, lacks_pixels
from llmkit.engine.recovery.incident import Cause, Incident, Kind, RankReport
from llmkit.engine.request import Request
from llmkit.engine.scheduler.encoder_cache import crops_by_key
from llmkit.engine.scheduler.results import InflightStep
from llmkit.engine.scheduler.scheduler import Scheduler
from llmkit.engine.stats import IncidentStatus
from llmkit.engine.step import Step
from llmkit.errors import EngineError
from llmkit.util.plural import counted

log = logging.getLogger(__name__)

_STEPS_REMEMBERED = 64
_INCIDENTS_SHOWN = 100
_MAX_UNWRITTEN = 16  # a stuck disk must not fill the memory
_WARN_EVERY = 3  # warn after every this many incidents on one device
_CLOSE_WAIT = 10.0


class IncidentRecorder:
    """Logs the incidents of one replica, and writes their dumps on a background thread."""

    def __init__(self, launcher: WorkerLauncher, replica: int | None = None) -> None:
        """`replica` is the replica's index, or None if the engine has only one."""
        self.incidents: deque[IncidentStatus] = deque(maxlen=_INCIDENTS_SHOWN)
        self.history: deque[StepSummary] = deque(maxlen=_STEPS_REMEMBERED)
        self.by_kind: dict[str, int] = dict.fromkeys(get_args(Kind), 0)
        self.masks: Masks | None = None  # the masks that were sent most recently
        self._launcher, self._replica = launcher, replica
        dumps = launcher.config.dumps
        self._folder = DumpFolder(dumps) if dumps.max_dumps else None
        self._writer = ThreadPoolExecutor(1, "dumps")
        self._unwritten: set[asyncio.Future[None]] = set()
        self._by_rank: Counter[int] = Counter()
        self._logged_signatures: set[str] = set()
        self._repeats = ""  # the device and the counts for a warning that is due

    def announce(self) -> None:
        """Log where dumps will go, or warn now if they cannot be written there."""
        if not self._folder:
            return
        try:
            self._folder.check()
            log.info("Dumps of incidents go to %s", self._folder.path)
        except OSError as error:
            log.warning("Dumps cannot be written: %s. Choose another --dump-dir.", error)

    def record(
        self,
        cause: Cause,
        reports: Sequence[RankReport],
        scheduler: Scheduler | None,
        inflight_steps: Sequence[InflightStep],
        request_ids: Sequence[str] = (),
    ) -> str:
        """Copy what the dump needs now, write it on a thread, and return the incident's id."""
        name = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(3)}"
        if self._replica is not None:
            cause = msgspec.structs.replace(cause, text=f"in replica {self._replica}, {cause.text}")
        incident = Incident(id=name, time=time.time(), cause=cause, request_ids=tuple(request_ids))
        status = IncidentStatus(
            id=name,
            kind=cause.kind,
            rank=cause.rank,
            cause=cause.text,
            replica=self._replica or 0,
            time=incident.time,
        )
        self.incidents.append(status)
        self.by_kind[cause.kind] += 1
        if not self._folder:
            _log(status, "No dump: --max-dumps is 0")
        elif len(self._unwritten) >= _MAX_UNWRITTEN:
            _log(status, "No dump: earlier ones are still being written")
        else:
            dump = self._snapshot(incident, reports, scheduler, inflight_steps)
            loop = asyncio.get_running_loop()
            writing = loop.run_in_executor(self._writer, _write, self._folder, dump, status)
            self._unwritten.add(writing)
            writing.add_done_callback(self._unwritten.discard)
        if traceback := software_traceback(cause, reports):
            self._log_traceback(name, cause, traceback)
        else:
            self._count_for_device(cause, reports)
        return name

    def final_error(
        self, cause: Cause, reports: Sequence[RankReport], incident: str
    ) -> EngineError:
        """The error of a replica that gives up, which says where to look for the fault."""
        where = [report for report in reports if cause.rank in (None, report.rank)]
        places = [f"{self._launcher.name_device(r.rank, r.host)}, pid {r.pid}" for r in where]
        see = "its traceback" if software_traceback(cause, reports) else "; ".join(places)
        restarts = counted(self._launcher.config.recovery.max_restarts, "restart")
        return EngineError(
            f"Giving up after {restarts} without progress (--max-restarts): {cause.text}. "
            f"See {see}, and incident {incident}.",
            incident,
        )

    def conclude(self, incident_id: str, conclusion: str, *, by_request: bool) -> None:
        """Log the result of an isolation search, and add it to the incident that started it."""
        for status in self.incidents:
            if status.id == incident_id:
                status.conclusion = conclusion
        if by_request:
            self._by_rank.clear()  # the recent incidents say nothing about the devices
            self._repeats = ""
        self.warn_of_repeats()
        log.error("Incident %s: %s", incident_id, conclusion)

    def warn_of_repeats(self) -> None:
        """Warn if a device has had many incidents. During a search, that awaits the conclusion."""
        if repeats := self._repeats:
            self._repeats = ""
            log.warning(
                "Repeated incidents on one device: %s. Unless a request is blamed for them, check "
                "that device.",
                repeats,
            )

    async def close(self) -> None:
        if self._unwritten:
            await asyncio.wait(self._unwritten, timeout=_CLOSE_WAIT)
        self._writer.shutdown(wait=False)

    def _snapshot(
        self,
        incident: Incident,
        reports: Sequence[RankReport],
        scheduler: Scheduler | None,
        inflight_steps: Sequence[InflightStep],
    ) -> Dump:
        launcher = self._launcher
        spans = [[span.placement.request for span in inflight.spans] for inflight in inflight_steps]
        requests = list({request.id: request for step in spans for request in step}.values())
        index = {request.id: number for number, request in enumerate(requests)}
        store = self._store_pixels(inflight_steps, requests)
        manifest = Manifest(
            incident=incident,
            config=launcher.recorded_config,
            versions={},
            checkpoint=launcher.checkpoint,
            limits=launcher.limits,
            assured=launcher.batch_invariant,
            ranks=launcher.records(reports),
            held_blocks=scheduler.pool.held if scheduler else 0,
            waiting_requests=scheduler.stats().waiting if scheduler else 0,
            history=list(self.history),
            requests=[
                RequestRecord(
                    id=r.id,
                    prompt_len=r.prompt_len,
                    first_scored=r.first_scored,
                    params=r.params,
                    adapter=r.adapter.record if r.adapter else None,
                    crops=store.records(r.crops),
                )
                for r in requests
            ],
            span_requests=[[index[request.id] for request in step] for step in spans],
        )
        arrays = Arrays(
            steps=[self._recorded_step(inflight.step) for inflight in inflight_steps],
            tokens=[np.array(request.tokens, np.int32) for request in requests],
            checksums=[
                np.array([] if lacks_pixels(record, store.pixels) else r.checksums, np.int64)
                for r, record in zip(requests, manifest.requests, strict=True)
            ],
            pixels=store.pixels,
        )
        return Dump(manifest, arrays)

    def _store_pixels(self, steps: Sequence[InflightStep], requests: list[Request]) -> PixelStore:
        """The crops that the steps themselves work on come first, since they may be the cause."""
        in_steps = [crop for each in steps for crop in crops_by_key(each.spans).values()]
        others = [placed.crop for request in requests for placed in request.crops]
        room = min(MOST_PIXEL_BYTES, self._launcher.config.dumps.max_dump_bytes // 4)
        return PixelStore(in_steps + others, room)

    def _recorded_step(self, step: Step) -> Step:
        """Attach the step's masks. If they were never sent, it sampled nothing and needs none."""
        # A key is a hash of the pixels and of the request's `cache_salt`.
        step = msgspec.structs.replace(step, crop_keys=np.zeros_like(step.crop_keys))
        return with_masks(
            step, self.masks if self.masks and self.masks.step_id == step.id else None
        )

    def _log_traceback(self, name: str, cause: Cause, traceback: str) -> None:
        """Log it once for each type of exception, since isolation repeats the failure."""
        if cause.signature not in self._logged_signatures:
            self._logged_signatures.add(cause.signature)
            log.error("Incident %s is an error in Python code:\n%s", name, traceback)

    def _count_for_device(self, cause: Cause, reports: Sequence[RankReport]) -> None:
        if cause.rank is None or cause.outside:
            return
        self._by_rank[cause.rank] += 1
        count = self._by_rank[cause.rank]
        if count % _WARN_EVERY == 0:
            device = self._launcher.name_device(cause.rank, reports[cause.rank].host)
            self._repeats = f"{count} of {self._by_rank.total()} were on {device}"


def _write(folder: DumpFolder, dump: Dump, status: IncidentStatus) -> None:
    replace = msgspec.structs.replace
    ranks = [replace(r, device_errors=device_errors(r.device)) for r in dump.manifest.ranks]
    try:
        path = folder.save(
            Dump(replace(dump.manifest, ranks=ranks, versions=versions()), dump.arrays)
        )
    except OSError as error:
        _log(status, f"No dump: {error}")
        return
    if path.exists():
        _log(status, f"Dump: {path}")
        status.dump = str(path)
    else:
        _log(status, "No dump: the folder is full of the first dumps of each cause")


def _log(status: IncidentStatus, dump: str) -> None:
    log.error("Incident %s (%s): %s. %s", status.id, status.kind, status.cause, dump)
