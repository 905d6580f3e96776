"""Implements `llmkit replay --inspect`, which explains a dump without running a model."""

import contextlib
import datetime
import functools
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from llmkit.checkpoint.location import tokenizer_folder
from llmkit.engine.recovery.dumps.format import Dump, Manifest, RankRecord, RequestRecord
from llmkit.engine.request import TokenParams
from llmkit.replay.dumps.advice import explain
from llmkit.replay.dumps.setup import recorded_option
from llmkit.replay.dumps.step_edit import RecordedSpan, failed_spans, failed_step_index
from llmkit.util.display import Display
from llmkit.util.plural import counted

_STEPS_SHOWN, _STDERR_SHOWN = 8, 10
_THREAD_ADDRESS = re.compile(r" 0x[0-9a-f]+")


def format_time(seconds: float) -> str:
    try:
        return f"{datetime.datetime.fromtimestamp(seconds, datetime.UTC):%Y-%m-%d %H:%M:%S} UTC"
    except (ValueError, OverflowError, OSError):
        return "an unknown time"


def name_device(rank: RankRecord) -> str:
    device = rank.device
    parts = [device.name, device.model, device.uuid] if device else ["unknown device"]
    return " ".join(filter(None, parts)) + (f" on {rank.report.host}" if rank.report.host else "")


def show_dump(display: Display, dump: Dump, path: Path, *, show_text: bool) -> None:
    """Print the diagnosis, then the failed step, the earlier steps and each rank's stack."""
    manifest, spans = dump.manifest, failed_spans(dump)
    incident, advice = manifest.incident, explain(dump, path)
    display.line(f"{incident.cause.text[:1].upper()}{incident.cause.text[1:]}.", "bold red")
    display.line(advice.meaning)
    display.heading("Try next")
    display.bullets(advice.steps)
    _show_setting(display, manifest)
    if spans:
        _show_batch(display, dump, spans)
    _show_history(display, manifest)
    _show_merged(display, manifest.ranks, "Stack", _stack_of)
    _show_merged(display, manifest.ranks, "Last output", _last_output)
    if show_text:
        for name, text in decode_requests(dump).items():
            display.heading(f"Text of {name}")
            display.block(text)


def decode_requests(dump: Dump) -> dict[str, str]:
    """Return each request's prompt and output as text, or as token ids without a tokenizer."""
    decode: Callable[[list[int]], str] = "(no tokenizer here) token ids {}".format
    with contextlib.suppress(Exception):  # tokenizers raises plain Exception
        from tokenizers import Tokenizer

        file = tokenizer_folder(dump.manifest.checkpoint.location) / "tokenizer.json"
        if file.is_file():
            tokenizer = Tokenizer.from_file(str(file))
            decode = functools.partial(tokenizer.decode, skip_special_tokens=False)
    pairs = zip(dump.manifest.requests, dump.arrays.tokens, strict=True)
    return {record.id: decode(tokens.tolist()) for record, tokens in pairs}


def _show_setting(display: Display, manifest: Manifest) -> None:
    incident, spec = manifest.incident, manifest.checkpoint.spec
    edits = f" ({', '.join(manifest.edits)})" if manifest.edits else ""
    display.heading(f"Incident {incident.id}, {format_time(incident.time)}{edits}")
    kernels = next((rank.ready.kernels for rank in manifest.ranks if rank.ready), "unknown")
    model = recorded_option(manifest, "model", "model")
    display.line(f"  {model}: {spec.num_layers} layers in {spec.precision}, {kernels} kernels")
    display.line("  " + ", ".join(f"{name} {value}" for name, value in manifest.versions.items()))
    if not manifest.assured:
        display.line("  The kernels were not batch-invariant, so checksums cannot be compared.")
    rows = [
        [
            r.report.rank,
            _state_of(r, incident.cause.rank),
            r.report.phase,
            name_device(r),
            r.report.pid,
        ]
        for r in manifest.ranks
    ]
    display.table(["rank", "state", "phase", "device", "pid"], rows)
    for rank in manifest.ranks:
        if rank.device_errors:
            facts = ", ".join(f"{name} {value}" for name, value in rank.device_errors.items())
            display.line(f"  Device of rank {rank.report.rank}: {facts}")


def _state_of(rank: RankRecord, failing: int | None) -> str:
    report = rank.report
    if report.failure and report.failure.in_host:
        state = f"alive, but the host raised {report.failure.error} on its reply"
    elif report.failure:
        state = f"raised {report.failure.error}"
    elif report.exit and report.exit.unreachable:
        state = "out of reach"
    elif report.exit:
        state = f"ended by {report.exit.signal or f'status {report.exit.code}'}"
    else:
        state = "stopped" if report.stopped else "alive"
    secondary = " (secondary)" if report.failure or report.exit else ""
    return state + (" (the cause)" if report.rank == failing else secondary)


def _show_batch(display: Display, dump: Dump, spans: Sequence[RecordedSpan]) -> None:
    manifest, steps = dump.manifest, dump.arrays.steps
    assert manifest.limits
    size = (
        f"{counted(len(spans), 'request')}, {counted(sum(span.length for span in spans), 'token')}"
    )
    display.heading(f"Step {steps[failed_step_index(dump)].id}: {size}")
    rows = [
        [
            span.record.id + " (at fault)" * (span.record.id in manifest.incident.request_ids),
            span.record.prompt_len,
            span.start,
            span.length,
            len(span.blocks),
            _sampling_of(span.record.params) + _adapter_of(span.record) + _images_of(span),
        ]
        for span in spans
    ]
    display.table(["request", "prompt", "computed", "scheduled", "blocks", "sampling"], rows)
    held, limits = manifest.held_blocks, manifest.limits
    cache = (
        f"{held:,} of {limits.num_blocks:,} blocks of {limits.block_size} tokens held "
        f"({held / limits.num_blocks:.1%})"
    )
    display.line(
        f"  Cache: {cache if limits.windows else 'none'}. {counted(len(steps), 'step')} in flight, "
        f"{counted(manifest.waiting_requests, 'request')} waiting."
    )


def _adapter_of(record: RequestRecord) -> str:
    adapter = record.adapter
    return f", adapter {adapter.name} ({adapter.digest[:8]})" if adapter else ""


def _images_of(span: RecordedSpan) -> str:
    crops = span.record.crops
    encoding = f", encoding one up to layer {span.encoded_layers}" * bool(span.encoded_layers)
    return f", {counted(len(crops), 'image crop')}{encoding}" if crops else ""


def _sampling_of(params: TokenParams) -> str:
    if params.pooling:
        return "a vector" if params.pooling == "prompt" else "a vector for each token"
    plain = TokenParams(max_tokens=0)
    names = (
        "temperature",
        "top_k",
        "top_p",
        "min_p",
        "logprobs",
        "prompt_logprobs",
        "logprobs_mode",
    )
    penalties = ("repetition_penalty", "presence_penalty", "frequency_penalty")
    chosen = [
        f"{n} {getattr(params, n)}"
        for n in names + penalties
        if getattr(params, n) != getattr(plain, n)
    ]
    lists = [name for name in ("logit_bias", "logprob_token_ids") if getattr(params, name)]
    return ", ".join(["greedy"] * (not params.temperature) + chosen + lists)


def _show_history(display: Display, manifest: Manifest) -> None:
    if manifest.history:
        display.heading("The steps before")
        rows = [
            [step.id, step.requests, step.tokens, step.held_blocks, round(step.seconds * 1000, 1)]
            for step in manifest.history[-_STEPS_SHOWN:]
        ]
        display.table(["step", "requests", "tokens", "blocks held", "ms"], rows)


def _stack_of(rank: RankRecord) -> str:
    report = rank.report
    if report.failure:
        return report.failure.traceback
    stack = _THREAD_ADDRESS.sub("", report.stack).partition("\nExtension modules:")[0]
    # faulthandler may list the failing thread after the waiting ones, so move it to the top.
    parts = stack.strip("\n").split("\n\n")
    return "\n\n".join(sorted(parts, key=lambda part: part.startswith("Thread")))


def _last_output(rank: RankRecord) -> str:
    return "\n".join(rank.report.stderr.splitlines()[-_STDERR_SHOWN:])


def _show_merged(
    display: Display, ranks: Sequence[RankRecord], title: str, text_of: Callable[[RankRecord], str]
) -> None:
    """Print each rank's text. Ranks whose text is identical share one section."""
    owners: dict[str, list[str]] = {}
    for rank in ranks:
        if text := text_of(rank).strip("\n"):
            owners.setdefault(text, []).append(str(rank.report.rank))
    for text, numbers in owners.items():
        display.heading(f"{title} of rank{'s' * (len(numbers) > 1)} {', '.join(numbers)}")
        display.block(text)
