"""Finds the class that `AutoTokenizer` would load a folder with, without importing torch.

The class matters: many rebuild the tokenizer from its vocabulary and tokenizer_config.json, and
then split a text differently from tokenizer.json.
"""

import contextlib
import hashlib
import importlib
import json
import subprocess
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import msgspec

from llmkit.frontend.tokenization.auto_tokenizer import ClassReply, ClassRequest
from llmkit.util.children import child_environment, module_command
from llmkit.util.paths import cache_folder

_DECIDING_FILES = ("config.json", "tokenizer_config.json", "tokenizer.json")
_GGUF_MODULE = "transformers.modeling_gguf_pytorch_utils"


class TokenizerClassError(Exception):
    """What `AutoTokenizer` raised in the child process, as text."""


def builtin_class(folder: Path) -> Any:
    """Returns the transformers class for a folder. The choice is cached, as it is slow to make."""
    transformers = import_transformers()
    request = ClassRequest(folder=str(folder), hub_id=_hub_id(folder), run_shipped_code=False)
    key = _cache_key(request, transformers.__version__)
    with contextlib.suppress(OSError, ValueError, AttributeError):  # no cache entry, or a bad one
        return getattr(transformers, json.loads((cache_folder("tokenizers") / key).read_bytes()))
    name = _ask(request).name
    with contextlib.suppress(OSError):
        (cache_folder("tokenizers") / key).write_text(json.dumps(name))
    return getattr(transformers, name)


def shipped_class(folder: Path) -> Any:
    """Returns the class that ships with the model. This runs the model's code."""
    import_transformers()
    reply = _ask(ClassRequest(folder=str(folder), hub_id=_hub_id(folder), run_shipped_code=True))
    if reply.root not in sys.path:
        sys.path.append(reply.root)
    importlib.invalidate_caches()  # the child has only just copied the code there
    return getattr(importlib.import_module(reply.module), reply.name)


def _ask(request: ClassRequest) -> ClassReply:
    child = subprocess.run(
        module_command("llmkit.frontend.tokenization.auto_tokenizer"),
        input=msgspec.json.encode(request),
        capture_output=True,
        env=child_environment(),
    )
    try:
        reply: ClassReply | str = msgspec.json.decode(child.stdout, type=ClassReply | str)
    except msgspec.DecodeError:
        last_line = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        reply = f"AutoTokenizer ended with the status {child.returncode} ({last_line!r})"
    if isinstance(reply, str):
        raise TokenizerClassError(reply)
    return reply


def _hub_id(folder: Path) -> str | None:
    """The hub's cache keeps a model in `models--OWNER--NAME/snapshots/COMMIT`."""
    kind, _, name = folder.parent.parent.name.partition("--")
    is_snapshot = kind == "models" and folder.parent.name == "snapshots"
    return name.replace("--", "/") if is_snapshot else None


def _cache_key(request: ClassRequest, version: str) -> str:
    paths = [Path(request.folder, name) for name in _DECIDING_FILES]
    digests = [path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest() for path in paths]
    return hashlib.sha256(json.dumps([version, request.hub_id, digests]).encode()).hexdigest()


def import_transformers() -> Any:
    """Import transformers and the base class of its tokenizers.

    In transformers 5.17 the base class imports the GGUF reader, which imports torch. The reader is
    replaced, during this import only, by a function that imports it on its first call.
    """
    import transformers

    def load_gguf_checkpoint(*args: Any, **kwargs: Any) -> Any:
        return importlib.import_module(_GGUF_MODULE).load_gguf_checkpoint(*args, **kwargs)

    deferred = ModuleType(_GGUF_MODULE)
    vars(deferred)["load_gguf_checkpoint"] = load_gguf_checkpoint
    if "torch" not in sys.modules and sys.modules.setdefault(_GGUF_MODULE, deferred) is deferred:
        try:
            from transformers import PreTrainedTokenizerFast  # noqa: F401
        finally:
            del sys.modules[_GGUF_MODULE]
    return transformers
