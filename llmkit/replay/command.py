"""Implements `llmkit replay`: identifies the input, checks the options and runs the chosen mode."""

import asyncio
import glob
import json
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from llmkit.checkpoint import open_models
from llmkit.config.engine import EngineConfig
from llmkit.config.options import flag_name
from llmkit.config.replay import Overrides, ReplayConfig
from llmkit.engine.recovery.dumps.format import SUFFIX, Dump
from llmkit.engine.recovery.dumps.reader import read_dump
from llmkit.engine.request import TokenParams
from llmkit.errors import ConfigError, DumpError
from llmkit.replay.dumps.advice import ReplayTarget, explain
from llmkit.replay.dumps.inspect import decode_requests, show_dump
from llmkit.replay.dumps.listing import list_dumps, show_listing
from llmkit.replay.dumps.local import Replay, describe, write
from llmkit.replay.dumps.scrub import scrub
from llmkit.replay.dumps.setup import (
    ReplaySetup,
    check_memory_fits,
    override_options,
    prepare_replay,
)
from llmkit.replay.dumps.step_edit import RecordedSpan, failed_spans
from llmkit.replay.dumps.synthetic import make_dump, make_spans
from llmkit.replay.report import ReplayReport, ReplayVerdict, RequestShape, show_report
from llmkit.util.display import Display
from llmkit.util.paths import dump_folder
from llmkit.util.progress import ProgressBar

_SAFE_VOCAB_SIZE = 256  # token ids below this are valid for any server's model
_PICKLE = (
    "{} is a pickle, and opening one runs whatever code it holds, so llmkit never does. "
    "Give the server's log instead."
)


def run(target: str | None, config: ReplayConfig, overrides: Overrides) -> ReplayVerdict | None:
    """Run the command and print its result. Returns None if it only listed or inspected."""
    path = _resolve(target, config)
    if path.is_dir() or target is None:
        allowed = {"json", "dump_dir"} if target is None else {"json"}
        _allow_only("a list of dumps", allowed, config, overrides)
        listing = list_dumps(path)
        _print_json(listing) if config.json else show_listing(Display(), listing)
        return None
    _check_options(path, config, overrides)
    return (_on_dump if _is_dump(path) else _on_log)(path, config, overrides)


def _resolve(target: str | None, config: ReplayConfig) -> Path:
    """Find the file or folder that `target` names. It may be the start of an incident id."""
    folder = dump_folder(config.dump_dir)
    if target is None:
        if config.dump_dir and not folder.is_dir():
            raise DumpError(f"There is no folder {folder}.")
        return folder
    if target == "-":
        return Path("/dev/stdin")
    if Path(target).exists():
        return Path(target)
    if "/" not in target and (found := list(folder.glob(f"{glob.escape(target)}*"))):
        if len(found) > 1:
            raise DumpError(
                f"{len(found)} dumps in {folder} begin with {target}. Give more of the id."
            )
        return found[0]
    raise DumpError(
        f"{target} is no file, and no incident in {folder}. `llmkit replay` lists them."
    )


def _is_dump(path: Path) -> bool:
    if {".pkl", ".pickle"} & set(path.suffixes):
        raise DumpError(_PICKLE.format(path))
    if not path.is_file():
        return False  # a pipe, whose first bytes could not be read again
    with path.open("rb") as file:
        magic = file.read(4)
    if magic[:1] == b"\x80" and magic[1:2] in (b"\x02", b"\x03", b"\x04", b"\x05"):
        raise DumpError(_PICKLE.format(path))
    return magic == b"PK\x03\x04" or path.suffix == SUFFIX


def _check_options(path: Path, config: ReplayConfig, overrides: Overrides) -> None:
    always = {"json", "dump_dir", "crash"}
    if config.inspect:
        _allow_only("--inspect", always | {"inspect", "show_text"}, config, overrides)
    elif config.show_text:
        raise ConfigError("--show-text goes with --inspect.")
    elif config.against:
        allowed = {"against", "repeat", "bisect", "model", "step_timeout"}
        _allow_only("--against", always | allowed, config, overrides)
    elif config.trace and config.minimize:
        raise ConfigError("Run --minimize first, and then --trace on the dump that it writes.")
    if not config.minimize and config.minimize_timeout != ReplayConfig().minimize_timeout:
        raise ConfigError("--minimize-timeout goes with --minimize.")
    outputs = [Path(name).resolve() for name in (config.minimize, config.scrub) if name]
    if len({path.resolve(), *outputs}) <= len(outputs):
        raise ConfigError("--minimize and --scrub each need a file of their own, not the input.")
    for output in outputs:
        if not output.parent.is_dir() or (output.exists() and not output.is_file()):
            raise ConfigError(f"{output} cannot be written: name a file in a folder that exists.")


def _allow_only(mode: str, allowed: set[str], *sections: msgspec.Struct) -> None:
    """Raise ConfigError if an option outside `allowed` was changed from its default."""
    for section in sections:
        for field in msgspec.structs.fields(section):
            if field.name not in allowed and getattr(section, field.name) != field.default:
                raise ConfigError(f"{flag_name(field.name)} does not go with {mode}.")


def _on_dump(path: Path, config: ReplayConfig, overrides: Overrides) -> ReplayVerdict | None:
    if config.crash:
        raise ConfigError("--crash chooses among the crashes of a vLLM log, and this is a dump.")
    dump = read_dump(path)
    if config.inspect and config.json:
        meaning, steps = explain(dump, path)
        texts = {"texts": decode_requests(dump)} if config.show_text else {}
        facts = {
            name: getattr(dump.manifest, name)
            for name in ("incident", "ranks", "history", "limits")
        }
        _print_json(replace(describe(dump), summary=meaning, advice=steps), **facts, **texts)
        return None
    if config.inspect:
        show_dump(Display(), dump, path, show_text=config.show_text)
        return None
    if config.against:
        return _print(_against(failed_spans(dump), describe(dump), config, overrides), config)
    if config.scrub and not config.minimize:
        return _print(_scrub(dump, config, overrides), config)
    report = _replay(dump, path, prepare_replay(dump, overrides), config, overrides)
    return _print(_scrub_minimized(report, config, overrides), config)


def _on_log(path: Path, config: ReplayConfig, overrides: Overrides) -> ReplayVerdict | None:
    from llmkit.replay.logs import read_log, show_crashes

    crashes = read_log(path)
    if config.crash and config.crash > len(crashes):
        raise ConfigError(f"--crash {config.crash} is past the log's last crash, {len(crashes)}.")
    crashes = [crashes[config.crash - 1]] if config.crash else crashes
    crash = next((crash for crash in crashes if crash.requests or config.inspect), crashes[0])
    shapes = [RequestShape(r.id, r.computed_tokens, r.scheduled_tokens) for r in crash.requests]
    report = ReplayReport(cause=crash.cause, kind=crash.kind, rank=crash.rank, requests=shapes)
    if config.inspect:
        if config.json:
            texts = {"texts": crash.prompts} if config.show_text else {}
            _print_json(report, crashes=crashes, **texts)
        else:
            show_crashes(Display(), crashes, show_text=config.show_text)
        return None
    if not shapes:
        lacks = f"{path} does not hold the step that failed. --inspect tells what it has."
        raise DumpError(" ".join([lacks, *crash.notes]))
    if config.against:
        spans = make_spans(shapes, _SAFE_VOCAB_SIZE, TokenParams(max_tokens=1))
        report = _against(spans, report, config, overrides)
    else:
        report = _replay_shape(report, crash.model, path, config, overrides)
        if crash.tensor_parallel_size not in (None, ranks := overrides.tensor_parallel_size or 1):
            report.differences.append(f"ranks: {ranks}, recorded {crash.tensor_parallel_size}")
        if overrides.model and crash.model not in (None, overrides.model):
            report.differences.append(f"model: {overrides.model}, recorded {crash.model}")
    shape_only = "This is the shape only: the log's step, filled with synthetic tokens."
    report.notes[:0] = [shape_only, *crash.notes]
    return _print(report, config)


def _replay_shape(
    logged: ReplayReport, model: str | None, path: Path, config: ReplayConfig, overrides: Overrides
) -> ReplayReport:
    """Replay a step from a vLLM log on llmkit's workers, with synthetic tokens."""
    if not (overrides.model or model):
        raise DumpError("The log does not name its model. Give one with --model.")
    if overrides.allow_other_weights or (config.scrub and not config.minimize):
        raise ConfigError("A log has no weights to compare, and no tokens to scrub.")
    if overrides.lora_modules:
        raise ConfigError("A log's step is replayed without adapters: drop --lora-modules.")
    # Replaying a shape needs no trained weights, so dummy weights save a large download.
    source = {} if overrides.model else {"model": model, "load_format": "dummy"}
    engine = EngineConfig.from_options(
        source | {"language_model_only": True} | override_options(overrides)
    )
    checkpoint = open_models(engine)
    spans = make_spans(logged.requests, checkpoint.spec.vocab_size, TokenParams(max_tokens=1))
    dump = make_dump(spans, checkpoint, logged.cause)
    setup = ReplaySetup(engine, checkpoint, dump.manifest.limits)
    check_memory_fits(setup, dump)
    report = _replay(dump, path, setup, config, overrides)
    if report.verdict == "clean":
        report.kind, report.rank = logged.kind, logged.rank
        again = ReplayTarget(path).command(crash=config.crash, against="URL")
        report.advice = [f"These were llmkit's kernels. Try the shape on vLLM's own: {again}"]
    return _scrub_minimized(report, config, overrides)


def _replay(
    dump: Dump, path: Path, setup: ReplaySetup, config: ReplayConfig, overrides: Overrides
) -> ReplayReport:
    target = ReplayTarget(path, {"crash": config.crash, **msgspec.structs.asdict(overrides)})

    async def run_it() -> ReplayReport:
        return await Replay(dump, target, setup, config, bar.show).run()

    with ProgressBar() as bar:
        return asyncio.run(run_it())


def _scrub(dump: Dump, config: ReplayConfig, overrides: Overrides) -> ReplayReport:
    """Write a scrubbed copy of the dump, then replay that copy and return its report.

    The copy is written even if it cannot be replayed.
    """
    assert config.scrub
    scrubbed = scrub(dump)
    written = write(scrubbed, config.scrub)
    Display(stderr=True).line(f"Wrote {config.scrub}. Checking whether it still reproduces.")
    setup, config = prepare_replay(dump, overrides), replace(config, minimize=None, crash=None)
    report = _replay(scrubbed, Path(written.path), setup, config, overrides)
    report.scrubbed = written
    still = "still reproduces" if report.verdict == "reproduced" else "does not reproduce"
    report.notes.insert(0, f"The scrubbed dump {still} the failure.")
    if report.verdict != "reproduced":
        matter = "If the unscrubbed dump reproduces, its tokens matter"
        report.advice = [
            f"{matter}. Read them with --inspect --show-text, and share it if they are harmless."
            if "minimized" in dump.manifest.edits
            else f"{matter}. --minimize on it leaves the fewest."
        ]
    return report


def _scrub_minimized(
    report: ReplayReport, config: ReplayConfig, overrides: Overrides
) -> ReplayReport:
    """Scrub the minimized dump, if one was written and --scrub was given."""
    if config.scrub and report.minimized:
        second = _scrub(read_dump(Path(report.minimized.path)), config, overrides)
        report.scrubbed, report.advice = second.scrubbed, second.advice
        report.notes.append(second.notes[0])
    return report


def _against(
    spans: list[RecordedSpan], report: ReplayReport, config: ReplayConfig, overrides: Overrides
) -> ReplayReport:
    from llmkit.replay.against import replay_against

    if not spans:
        raise DumpError("No step was in flight, so there is no request to send.")
    assert config.against
    sending = replay_against(
        config.against,
        spans,
        report,
        model=overrides.model,
        repeat=config.repeat,
        timeout=overrides.step_timeout,
    )
    return asyncio.run(sending)


def _print(report: ReplayReport, config: ReplayConfig) -> ReplayVerdict | None:
    _print_json(report) if config.json else show_report(Display(), report)
    return report.verdict


def _print_json(result: msgspec.Struct, **more: Any) -> None:
    # The JSON is escaped to ASCII, so that text from a dump cannot control the terminal.
    print(json.dumps(msgspec.to_builtins(result) | msgspec.to_builtins(more), indent=2))
