"""Fetches one commit of a hub model: from the hub if it answers, and otherwise from the cache."""

import contextlib
import errno
import functools
import glob
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import huggingface_hub as hf
from huggingface_hub import constants, errors

from llmkit.checkpoint.location import CONFIG_FILE
from llmkit.checkpoint.weights import INDEX_FILE, SINGLE_FILE, entry_file
from llmkit.config.engine import ModelConfig
from llmkit.errors import ConfigError, ModelError
from llmkit.util.interruptible_download import run_interruptibly
from llmkit.util.redaction import replace_secrets

T = TypeVar("T")

log = logging.getLogger(__name__)

_LOG_IN = "pass --hf-token or set HF_TOKEN"
_RETRY_PAUSES = (1, 2, 4)  # seconds


@dataclass(frozen=True)
class HubSnapshot:
    """A commit on the hub, whose files are downloaded on demand."""

    config: ModelConfig
    commit: str  # every file comes from it, even if the branch moves meanwhile
    files: list[str]

    def fetch(self, name: str) -> Path:
        return self.fetch_all([name]) / name

    def fetch_all(self, names: Sequence[str]) -> Path:
        """Download in parallel those of the files that are not cached, and return their folder."""
        model = self.config.model
        if absent := [name for name in names if name not in self.files]:
            raise ModelError(
                f"{model} has no {absent[0]} on the hub: choose another --revision, "
                "or a model in transformers' format."
            )
        folder = _cached_folder(self.config, self.commit)
        missing = [name for name in names if not (folder and (folder / name).is_file())]
        if folder and not missing:
            return folder
        # The client shows progress bars only on a terminal, so explain the wait in the log.
        if shards := [name for name in missing if name.endswith((".safetensors", ".gguf"))]:
            what = shards[0] if len(shards) == 1 else f"{len(shards)} weight files"
            log.warning("Downloading %s of %s...", what, model)
        return _download(self.config, missing, self.commit)

    def require_all_names(self) -> None:
        """Do nothing: `files` is complete."""

    def confirm_absent(self, name: str) -> bool:
        """Whether the commit lacks the file. If so, record that for an offline start."""
        if name in self.files:
            return False
        if folder := _cached_folder(self.config, self.commit):
            marker = _absence_marker(folder, name)
            with contextlib.suppress(OSError):  # the cache may be read-only
                marker.parent.mkdir(parents=True, exist_ok=True)
                marker.touch()
        return True

    def weights_entry(self) -> str:
        return entry_file(self.config.model, self.files)

    def remember_revision(self, *, is_whole: bool) -> None:
        """Record the branch's commit in the cache, where an offline start looks for it.

        Only a complete download replaces an older commit, so that an interrupted update leaves
        the older one usable.
        """
        cached = _cached_folder(self.config, self.config.revision)
        if cached is None or (is_whole and cached.name != self.commit):
            # Downloading by the branch's name records its commit. The file is already cached.
            name = next(name for name in (CONFIG_FILE, *self.files) if self.is_cached(name))
            _download(self.config, [name], self.config.revision)

    def is_cached(self, name: str) -> bool:
        folder = _cached_folder(self.config, self.commit)
        return folder is not None and (folder / name).is_file()


@dataclass(frozen=True)
class CachedSnapshot:
    """A commit in the local cache, which is used when the hub cannot be reached."""

    folder: Path
    files: list[str]
    failure: ModelError  # why the hub cannot supply what the cache lacks

    def fetch(self, name: str) -> Path:
        return self.fetch_all([name]) / name

    def fetch_all(self, names: Sequence[str]) -> Path:
        if not set(names) <= set(self.files):
            raise self.failure
        return self.folder

    def is_cached(self, name: str) -> bool:
        return name in self.files

    def require_all_names(self) -> None:
        """Raise ModelError, since the hub may have files that `files` lacks."""
        raise self.failure

    def confirm_absent(self, name: str) -> bool:
        """Whether the cache shows that the commit lacks the file."""
        return _absence_marker(self.folder, name).is_file()

    def weights_entry(self) -> str:
        return SINGLE_FILE if SINGLE_FILE in self.files else INDEX_FILE

    def remember_revision(self, *, is_whole: bool) -> None:
        """Do nothing: this snapshot was found through the commit that the cache had recorded."""


def open_snapshot(config: ModelConfig) -> HubSnapshot | CachedSnapshot:
    """Resolve the model's revision on the hub, or in the cache if that request fails."""
    _check_options(config)
    folder = _cached_folder(config, config.revision)
    ask = functools.partial(
        hf.HfApi().model_info,
        config.model,
        revision=config.revision,
        token=config.hf_token,
        timeout=constants.HF_HUB_ETAG_TIMEOUT,
    )
    try:
        info = ask() if folder else _with_retries(ask)  # a cached model does not wait for the hub
    except Exception as error:  # the client's HTTP library raises types of its own
        failure = _explain(error, config)
        if folder is None or isinstance(error, errors.RevisionNotFoundError):
            raise failure from None
        files = [path.relative_to(folder) for path in folder.rglob("*") if path.is_file()]
        return CachedSnapshot(folder, [path.as_posix() for path in files], failure)
    if info.sha is None:
        raise ModelError(f"The hub names no commit for {config.model}: check HF_ENDPOINT.")
    return HubSnapshot(config, info.sha, [file.rfilename for file in info.siblings or ()])


def _check_options(config: ModelConfig) -> None:
    token, revision = config.hf_token, config.revision
    if token is not None and not (token.isascii() and _is_one_word(token)):
        raise ConfigError(
            "--hf-token is empty, or has a space or a stray character: copy it again."
        )
    if revision is not None and (not _is_one_word(revision) or ".." in revision):
        raise ConfigError(f"--revision cannot be {revision!r}: name a branch, a tag or a commit.")
    if config.download_dir == "":
        raise ConfigError("--download-dir is empty: name a folder, or drop it.")


def _is_one_word(text: str) -> bool:
    return bool(text) and text.isprintable() and " " not in text


def _cache_root(config: ModelConfig) -> Path:
    return Path(config.download_dir or constants.HF_HUB_CACHE).expanduser().resolve()


def _cached_folder(config: ModelConfig, revision: str | None) -> Path | None:
    """The cache's folder for the revision, which may hold only some of its files."""
    try:
        folder = hf.snapshot_download(
            config.model,
            revision=revision,
            cache_dir=_cache_root(config),
            allow_patterns=[],
            local_files_only=True,
        )
    except (OSError, errors.HFValidationError):
        return None
    return Path(folder)


def _absence_marker(folder: Path, name: str) -> Path:
    """The empty file with which the hub's client records that a commit has no such file."""
    return folder.parent.parent / ".no_exist" / folder.name / name


def _download(config: ModelConfig, names: Sequence[str], revision: str | None) -> Path:
    def download() -> str:
        return hf.snapshot_download(
            config.model,
            revision=revision,
            cache_dir=_cache_root(config),
            allow_patterns=[glob.escape(name) for name in names],
            token=config.hf_token,
        )

    try:
        return Path(_with_retries(lambda: run_interruptibly(download)))
    except Exception as error:
        raise _explain(error, config) from None


def _with_retries(call: Callable[[], T]) -> T:
    """Retry a call after the failures that the hub client does not retry by itself.

    The client retries a request for a file's metadata, and resumes an interrupted transfer. It
    gives up at once if the request for the model's commit fails, or if a transfer gets a 5xx.
    """
    for pause in _RETRY_PAUSES:
        try:
            return call()
        except errors.HfHubHTTPError as error:
            if error.response.status_code < 500:
                raise
        except (OSError, ValueError):  # the disk, offline mode, a bad name, or already retried
            raise
        except Exception:  # a connection error, whose type depends on the client's version
            pass
        log.warning("A request to the hub failed. Trying again in %d s...", pause)
        time.sleep(pause)
    return call()


def _explain(error: BaseException, config: ModelConfig) -> ModelError:
    """Turn a hub client's error into a ModelError that does not contain the token.

    Raise the result `from None`, because the original error holds the request and its token.
    """
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__  # it says only that a request failed and the cache had no copy
    message = " ".join(_describe(error, config).split())
    token = config.hf_token or hf.get_token()
    return ModelError(replace_secrets(message, [token] if token else []))


def _describe(error: BaseException, config: ModelConfig) -> str:
    model = config.model
    match error:
        case errors.HFValidationError():
            return f"{model} is neither a folder nor a model id: pass a path, or owner/name."
        case errors.GatedRepoError():
            return f"{model} is gated: accept its terms on its hub page, then {_LOG_IN}."
        case errors.RepositoryNotFoundError():
            return (
                f"There is no folder or hub model {model}: check the name; "
                f"if the model is private, {_LOG_IN}."
            )
        case errors.RevisionNotFoundError():
            revision = config.revision or constants.DEFAULT_REVISION
            return f"{model} has no revision {revision!r}: pass --revision one that its page lists."
        case errors.OfflineModeIsEnabled():
            return f"{model} is not all in the cache, and HF_HUB_OFFLINE is set: unset it."
        case errors.HfHubHTTPError():
            status = error.response.status_code
            remedy = f"check the name, or {_LOG_IN}" if status in (401, 403, 404) else "try later"
            return f"The hub answered HTTP {status} for {model}: {remedy}."
    return _describe_failed_transfer(error, config)


def _describe_failed_transfer(error: BaseException, config: ModelConfig) -> str:
    model, cache = config.model, _cache_root(config)
    code = error.errno if isinstance(error, OSError) else None
    # The hub's native downloader reports a full disk only in its message, with no errno.
    if code in (errno.ENOSPC, errno.EDQUOT) or "No space left" in str(error):
        return f"The disk of {cache} has no room for {model}: free some, or pass --download-dir."
    if isinstance(error, OSError) and error.filename is not None:
        return (
            f"{model} cannot be saved in {cache} ({error.strerror}): pass another --download-dir."
        )
    return (
        f"{model} is not all in the cache, and the hub could not supply it "
        f"({type(error).__name__}: {error}): check the network, or pass a folder."
    )
