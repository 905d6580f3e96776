"""Whether a node would compute what the host's own workers would: the same code, the same model."""

import functools
import hashlib
import re
from collections.abc import Mapping
from pathlib import Path

from msgspec.structs import replace

from llmkit.checkpoint import open_checkpoint, with_draft
from llmkit.checkpoint.config_json import CONFIG_FILE
from llmkit.checkpoint.spec import Checkpoint
from llmkit.config.engine import ModelConfig
from llmkit.engine.recovery.dumps.environment import versions
from llmkit.errors import ModelError


@functools.cache
def build() -> dict[str, str]:
    root, digest = Path(__file__).parents[3], hashlib.sha256()
    for path in sorted(root.rglob("*.py")):
        digest.update(path.read_bytes())
    # What follows a plus names a variant, and a host needs no CUDA.
    packages = {
        name: versions().get(name, "missing").partition("+")[0]
        for name in ("llmkit", "torch", "numba", "transformers")
    }
    return packages | {"llmkit's source": digest.hexdigest()[:12]}


def differences(hosts: Mapping[str, str]) -> list[str]:
    own = build()
    return [
        f"{name} is {own.get(name)} there and {value} here"
        for name, value in hosts.items()
        if own.get(name) != value
    ]


def find_models(model: ModelConfig, draft: ModelConfig | None, hosts: Checkpoint) -> Checkpoint:
    own = open_checkpoint(_locate(model, hosts))
    _compare(own, hosts)
    if draft and hosts.draft:
        own = with_draft(own, _locate(draft, hosts.draft))
        assert own.draft
        _compare(own.draft, hosts.draft)
    return own


def _locate(config: ModelConfig, hosts: Checkpoint) -> ModelConfig:
    """At the host's path, or else the same commit from the hub, with this node's own login."""
    folder = Path(hosts.folder)
    if all((folder / name).exists() for name in (CONFIG_FILE, *hosts.weights)):
        return replace(config, model=hosts.folder, revision=None)
    is_snapshot = folder.parent.name == "snapshots" and re.fullmatch("[0-9a-f]{40}", folder.name)
    if is_snapshot and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", config.model):
        return replace(config, revision=folder.name)
    raise ModelError(f"The model is not in {folder}: put it at the same path on every node.")


def _compare(own: Checkpoint, hosts: Checkpoint) -> None:
    names = own.weights.keys() | hosts.weights.keys()
    changed = sorted(name for name in names if own.weights.get(name) != hosts.weights.get(name))
    if changed or own.spec != hosts.spec:
        path = Path(own.folder, changed[0] if changed else CONFIG_FILE)
        raise ModelError(f"{path} differs from the server's: copy the model again.")
