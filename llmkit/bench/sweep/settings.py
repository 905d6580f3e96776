"""Merges a sweep's options. Flags override the sweep file, which overrides `--bench-cmd`."""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from llmkit.bench.options.serve import BenchConfig
from llmkit.bench.options.sweep import SWEEP_SECTIONS, ControlConfig, SweepConfig, TrialConfig
from llmkit.bench.sweep import command_line
from llmkit.bench.sweep.grid import GridEntry, OptionIndex, kinds_of, normalize_key, read_entries
from llmkit.bench.workloads.files import samples_folder
from llmkit.config.files import SourcedDict, error_at, location_of, read_document
from llmkit.config.options import Field, build_section
from llmkit.errors import ConfigError

VERSION = 1
BENCH = OptionIndex(BenchConfig.sections().values())

_ALL_OPTIONS = OptionIndex([*SWEEP_SECTIONS, *BenchConfig.sections().values()])
_OTHER_VLLM_SWEEPS = ("serve_workload", "serve_sla", "startup", "plot", "plot_pareto")
_PATHS = ("dataset_path", "bench_params", "serve_params")

ParseBenchFlags = Callable[[list[str]], Mapping[str, object]]
T = TypeVar("T")


@dataclass(frozen=True)
class SweepSettings:
    """All options of a sweep, before they are expanded into cells."""

    sweep: SweepConfig
    control: ControlConfig
    trials: TrialConfig
    like_vllm: bool  # `sweep serve`, which keeps vLLM's defaults
    bench: SourcedDict  # by field name; some values are axes
    serve: SourcedDict
    bench_entries: list[GridEntry]
    serve_entries: list[GridEntry]

    @property
    def num_runs(self) -> int:
        return self.sweep.num_runs or (3 if self.like_vllm else 1)


def merge_settings(
    target: str | None, flags: Mapping[str, object], parse: ParseBenchFlags
) -> SweepSettings:
    """Merge the options. `target` is a sweep file, a built-in sweep's name or the word `serve`."""
    from_file = SourcedDict() if target in (None, "serve") else _read_sweep_file(_find(str(target)))
    values = _fold_dotted_keys(_with_overrides(from_file, flags), "serve")
    if values.get("bench_cmd") is not None:
        base = with_error_location(
            values, ["bench_cmd"], lambda: parse(_bench_flags(values["bench_cmd"]))
        )
        values = _with_overrides(SourcedDict() | base, values)
    bench_entries, serve_entries = (
        read_entries(values.pop(key, None), location_of(values, key))
        for key in ("bench_params", "serve_params")
    )
    own = SourcedDict()
    for key in [key for key in values if key not in BENCH]:
        own.put(key, coerce(_ALL_OPTIONS.field(key), values.pop(key)), location_of(values, key))
    return SweepSettings(
        sweep=build_with_locations(own, lambda given: build_section(SweepConfig, given)),
        control=build_with_locations(own, lambda given: build_section(ControlConfig, given)),
        trials=build_with_locations(own, lambda given: build_section(TrialConfig, given)),
        like_vllm=target == "serve",
        bench=values,
        serve=SourcedDict() | own.get("serve", {}),
        bench_entries=bench_entries,
        serve_entries=serve_entries,
    )


def coerce(field: Field, value: Any) -> object:
    """Convert a value from a file to its field's type, so `label: 7` and `goodput: ttft:5` work."""
    kinds = kinds_of(field)
    if isinstance(value, list) and (list in kinds or "percentile" in field.name):
        words = list(map(command_line.as_text, value))
        return words if list in kinds else ",".join(words)
    if isinstance(value, dict) and field.name == "random_mm_bucket_config":
        return command_line.as_text(value)
    if isinstance(value, str) and list in kinds:
        return [value] if field.name in ("header", "metadata") else value.split()
    if isinstance(value, str) and dict in kinds:
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            return value
    return str(value) if str in kinds and type(value) in (int, float) else value


def build_with_locations(values: SourcedDict, build: Callable[[Mapping[str, Any]], T]) -> T:
    """Call `build(values)`, and add the file and line to any ConfigError."""
    return with_error_location(values, values, lambda: build(values))


def with_error_location(values: SourcedDict, keys: Iterable[str], build: Callable[[], T]) -> T:
    """Call `build`, and put the file and line before the message of any ConfigError.

    The line is that of the first flag that the message names, or of the only key.
    """
    try:
        return build()
    except ConfigError as error:
        message, keys = str(error), list(keys)
        flags = {key: "--" + key.partition(".")[0].replace("_", "-") for key in keys}
        words = [word.rstrip(".,:") for word in message.split()]
        named = [key for word in words for key in keys if flags[key] == word]
        locations = filter(None, (location_of(values, key) for key in named or keys))
        location = next(locations, None)
        if location and not named and len(keys) > 1:
            location = location.rpartition(", line")[0]
        raise error_at(location, message) from None


def builtin_sweeps() -> dict[str, Path]:
    """Return the sweep files that ship with llmkit, by name."""
    return {path.stem: path for path in sorted((samples_folder() / "sweeps").glob("*.yaml"))}


def _find(target: str) -> Path:
    path = Path(target).expanduser()
    if target in builtin_sweeps() and not path.is_file():
        return builtin_sweeps()[target]
    if target in _OTHER_VLLM_SWEEPS and not path.is_file():
        raise ConfigError(
            f"There is no `sweep {target}`: list the levels, as in --max-concurrency 1,8,32, or "
            "search with --slo. `llmkit bench report` draws the plots."
        )
    if not path.exists():
        raise ConfigError(
            f"{target} is neither a file nor a ready sweep ({', '.join(builtin_sweeps())}). "
            "A model follows --model."
        )
    return path


def _read_sweep_file(path: Path) -> SourcedDict:
    document = read_document(path)
    if not isinstance(document, SourcedDict):
        raise ConfigError(f"{path}, line 1: a sweep file maps options to values, as in `model: M`.")
    for key in [key for key in document if normalize_key(key) == "version"]:
        if str(document.pop(key)) != str(VERSION):
            raise error_at(location_of(document, key), f"this llmkit reads only version {VERSION}.")
    values = _ALL_OPTIONS.canonicalize(document)
    for key, value in values.items():
        if value is None:
            raise error_at(location_of(values, key), f"{key.replace('_', '-')} has no value.")
    _anchor_paths(values, path.parent)
    return values


def _anchor_paths(values: object, folder: Path) -> None:
    """Resolve paths in place, preferring a file in `folder` to one in the working directory."""

    def anchored(value: object) -> object:
        if isinstance(value, list):
            return list(map(anchored, value))
        is_beside = isinstance(value, str) and len(value) < 256 and (folder / value).is_file()
        return str(folder / str(value)) if is_beside else value

    if isinstance(values, dict):
        values.update(
            {key: anchored(v) for key, v in values.items() if normalize_key(key) in _PATHS}
        )
        values = list(values.values())
    for inner in values if isinstance(values, list) else ():
        _anchor_paths(inner, folder)


def _with_overrides(base: SourcedDict, overrides: Mapping[str, Any]) -> SourcedDict:
    """Apply `overrides` to `base`.

    `--base-url` replaces `--host` and `--port`, and the reverse. Server flags are merged.
    """
    merged = base | overrides
    if "base_url" in overrides:
        for key in {"host", "port"} - overrides.keys():
            merged.pop(key, None)
    elif overrides.keys() & {"host", "port"}:
        merged.pop("base_url", None)
    if isinstance(base.get("serve"), dict) and isinstance(overrides.get("serve"), dict):
        replaced = set(map(normalize_key, overrides["serve"]))
        kept = SourcedDict() | base["serve"]
        for key in [key for key in kept if normalize_key(key) in replaced]:
            del kept[key]
        merged["serve"] = kept | overrides["serve"]
    return merged


def _fold_dotted_keys(values: SourcedDict, name: str) -> SourcedDict:
    """A file may say `serve.max-num-seqs: 8`, as the command line does."""
    for key in [key for key in values if key.startswith(f"{name}.")]:
        if not isinstance(values.setdefault(name, SourcedDict()), dict):
            raise error_at(location_of(values, name), f"{name} maps the server's flags to values.")
        flag = SourcedDict()
        flag.put(key.partition(".")[2], values.pop(key), location_of(values, key))
        values[name] = flag | values[name]
    return values


def _bench_flags(command: object) -> list[str]:
    words = command_line.split(str(command), "--bench-cmd")
    first_flag = next((i for i, word in enumerate(words) if command_line.is_flag(word)), len(words))
    if (
        words[:1]
        and words[0].endswith(("vllm", "llmkit"))
        and words[1:first_flag] == ["bench", "serve"]
    ):
        return words[first_flag:]
    raise ConfigError("--bench-cmd must begin with `vllm bench serve` or `llmkit bench serve`.")
