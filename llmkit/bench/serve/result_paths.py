"""Where a run's result and its requests are saved."""

import itertools
import os
import re
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from llmkit.bench.options.serve import BenchConfig
from llmkit.errors import ConfigError
from llmkit.util.paths import cache_folder

_REQUESTS_SUFFIX = ".requests.jsonl"
_MAX_UNSAVED_RUNS = 20


class ResultPaths(NamedTuple):
    """The files of a run's result and of its request log."""

    result: Path
    requests: Path


def choose_result_paths(config: BenchConfig, model: str, path: Path | None) -> ResultPaths:
    """Choose a run's files, and raise ConfigError before any load if they are not writable."""
    save = config.save
    try:
        if path is None and save.result_filename:
            path = Path(save.result_dir or ".", save.result_filename).expanduser()
        elif path is None:
            is_asked = save.save_result or save.append_result or save.result_dir
            folder = Path(save.result_dir or ".").expanduser() if is_asked else _unsaved_folder()
            path = _first_free(folder, _default_name(config, model), ".json", _REQUESTS_SUFFIX)
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists() and not (path.is_file() and os.access(path, os.W_OK)):
            raise ConfigError(f"The result cannot be saved in {path}: it is not a writable file.")
        requests = path.with_name(path.stem + _REQUESTS_SUFFIX)
        if save.append_result:  # do not overwrite the logs of the file's earlier results
            requests = _first_free(path.parent, path.stem, _REQUESTS_SUFFIX, _REQUESTS_SUFFIX)
        requests.touch()
    except OSError as error:
        where = error.filename or path
        raise ConfigError(f"The result cannot be saved in {where}: {error.strerror}.") from None
    return ResultPaths(path, requests)


def _default_name(config: BenchConfig, model: str) -> str:
    load, parts = config.load, [config.save.label or config.backend]
    if load.ramp_up_strategy:
        rates = f"{load.ramp_up_start_rps:g}qps-{load.ramp_up_end_rps:g}qps"
        parts.append(f"ramp-up-{load.ramp_up_strategy}-{rates}")
    else:
        parts.append(f"{load.request_rate}qps")
    if load.max_concurrency:
        parts.append(f"concurrency{load.max_concurrency}")
    parts += [model.rstrip("/").rpartition("/")[2], f"{datetime.now():%Y%m%d-%H%M%S}"]
    safe = (re.sub(r"[^\w.+=-]", "_", part).encode()[:80] for part in parts)
    return b"-".join(safe).decode(errors="ignore")


def _first_free(folder: Path, stem: str, suffix: str, taken_by: str) -> Path:
    stems = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    return folder / (next(s for s in stems if not (folder / f"{s}{taken_by}").exists()) + suffix)


def _unsaved_folder() -> Path:
    """Return the cache folder for runs that were not asked to be saved, and prune old runs."""
    folder = cache_folder("bench")
    logs = sorted(folder.glob(f"*{_REQUESTS_SUFFIX}"), key=lambda path: path.stat().st_mtime)
    for log in logs[: 1 - _MAX_UNSAVED_RUNS]:
        log.with_name(log.name.removesuffix(_REQUESTS_SUFFIX) + ".json").unlink(missing_ok=True)
        log.unlink(missing_ok=True)
    return folder
