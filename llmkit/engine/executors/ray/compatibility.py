"""Checks that a node has the same code and the same model as the host."""

import functools
import hashlib
from collections.abc import Mapping
from pathlib import Path

from msgspec.structs import replace

from llmkit.checkpoint import open_checkpoint, with_drafter
from llmkit.checkpoint.location import config_path
from llmkit.checkpoint.spec import Checkpoint
from llmkit.config.engine import ModelConfig
from llmkit.engine.recovery.dumps.environment import versions
from llmkit.errors import ModelError


@functools.cache
def build() -> dict[str, str]:
    """Return the versions of the packages that affect outputs, and a hash of llmkit's source."""
    root, digest = Path(__file__).parents[3], hashlib.sha256()
    for path in sorted(root.rglob("*.py")):
        digest.update(path.read_bytes())
    # A version's suffix, such as +cpu, is ignored: the host needs no CUDA build, even if the nodes
    # do.
    packages = {
        name: versions().get(name, "missing").partition("+")[0]
        for name in ("llmkit", "torch", "numba", "transformers")
    }
    return packages | {"llmkit's source": digest.hexdigest()[:12]}


def differences(host_build: Mapping[str, str]) -> list[str]:
    """Describe each difference between this node's build and the host's."""
    own = build()
    return [
        f"{name} is {own.get(name)} there and {value} here"
        for name, value in host_build.items()
        if own.get(name) != value
    ]


def find_models(model: ModelConfig, draft: ModelConfig | None, on_host: Checkpoint) -> Checkpoint:
    """Open this node's copy of the model and any draft model, and check that they match."""
    own = open_checkpoint(_locate(model, on_host))
    _compare(own, on_host)
    if on_host.draft:
        draft = draft and _locate(draft, on_host.draft)
        is_mtp = on_host.draft_head and on_host.draft_head.method == "mtp"
        own = with_drafter(own, model, draft, bool(is_mtp))
        assert own.draft
        _compare(own.draft, on_host.draft)
    return own


def _locate(config: ModelConfig, on_host: Checkpoint) -> ModelConfig:
    """Use the host's path if the model is there, or else the same commit from the hub.

    A download uses this node's own login.
    """
    folder = Path(on_host.folder)
    files = [config_path(on_host.location), *(folder / name for name in on_host.weights)]
    if all(path.exists() for path in files):
        return replace(config, model=str(on_host.location), revision=None)
    if "snapshots" in folder.parts and (commit := on_host.hub_commit(config.model)):
        return replace(config, revision=commit)
    raise ModelError(f"The model is not in {folder}: put it at the same path on every node.")


def _compare(own: Checkpoint, on_host: Checkpoint) -> None:
    names = own.weights.keys() | on_host.weights.keys()
    changed = sorted(name for name in names if own.weights.get(name) != on_host.weights.get(name))
    if changed or own.spec != on_host.spec:
        path = Path(own.folder, changed[0]) if changed else config_path(own.location)
        raise ModelError(f"{path} differs from the server's: copy the model again.")
