"""A child process that prints which class `AutoTokenizer` loads a folder with.

`AutoTokenizer` imports torch, which the host must not, and its rules change with each release of
transformers. So it is asked here, and the host loads the folder with the class that it chose.
"""

import contextlib
import json
import os
import sys
from pathlib import Path
from typing import Any

import msgspec


class ClassRequest(msgspec.Struct, frozen=True, kw_only=True):
    """What the host sends to the child process."""

    folder: str
    hub_id: str | None  # transformers corrects the class of some models by their id
    run_shipped_code: bool


class ClassReply(msgspec.Struct, frozen=True, kw_only=True):
    """The class that `AutoTokenizer` chose."""

    name: str
    module: str
    root: str  # the entry of `sys.path` that the module was imported from


def main() -> None:
    request = msgspec.json.decode(sys.stdin.buffer.read(), type=ClassRequest)
    out = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a tokenizer's code prints is no part of the reply
    # With mistral_common installed, Mistral's models would get a class with another interface.
    hidden = ["mistral_common"]
    if not request.run_shipped_code:
        os.environ["HF_HUB_OFFLINE"] = "1"  # some configs name another model to look up
        hidden.append("torch")  # transformers needs none for this, and starts seconds sooner
    modules: dict[str, Any] = sys.modules
    modules.update(dict.fromkeys(hidden))

    reply: ClassReply | str
    try:
        chosen = _choose(request)
        file = Path(modules[chosen.__module__].__file__)
        root = file.parents[chosen.__module__.count(".")]
        reply = ClassReply(name=chosen.__name__, module=chosen.__module__, root=str(root))
    except Exception as error:  # the tokenizers library raises plain Exceptions
        reply = f"{type(error).__name__}: {error}"
    with out:
        out.write(msgspec.json.encode(reply))


def _choose(request: ClassRequest) -> type:
    import transformers

    folder, trusted = Path(request.folder), request.run_shipped_code
    config = _read_config(folder, trusted)
    config.name_or_path = request.hub_id or ""
    auto: Any = transformers.AutoTokenizer
    chosen = type(auto.from_pretrained(folder, config=config, trust_remote_code=trusted))
    # Several of DeepSeek's models name this class wrongly, and it would drop their spaces. Recent
    # releases of transformers make the same correction.
    if chosen.__name__ == "LlamaTokenizer" and _is_byte_level(folder / "tokenizer.json"):
        return transformers.PreTrainedTokenizerFast
    return chosen


def _read_config(folder: Path, trusted: bool) -> Any:
    """The model's config, or as much of it as the choice needs if transformers rejects it."""
    from transformers import AutoConfig, PreTrainedConfig

    with contextlib.suppress(Exception):  # config classes raise many kinds of exception
        return AutoConfig.from_pretrained(folder, trust_remote_code=trusted)
    config, path = PreTrainedConfig(), folder / "config.json"
    document = json.loads(path.read_bytes()) if path.is_file() else {}
    for key in ("model_type", "model_name", "tokenizer_class"):
        if key in document:
            setattr(config, key, document[key])
    return config


def _is_byte_level(path: Path) -> bool:
    return path.is_file() and "ByteLevel" in str(json.loads(path.read_bytes()).get("decoder"))


if __name__ == "__main__":
    main()
