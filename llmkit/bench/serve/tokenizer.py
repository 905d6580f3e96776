"""Finds the tokenizer of a model that llmkit itself may be unable to run."""

import functools
import re
from collections.abc import Callable
from pathlib import Path

from llmkit.bench.options.serve import TargetConfig
from llmkit.checkpoint.download import fetch_tokenizer
from llmkit.checkpoint.gguf.names import is_gguf, split_hub_name
from llmkit.config.engine import ModelConfig
from llmkit.errors import ModelError
from llmkit.frontend.tokenization.tokenizer import Tokenizer, load_tokenizer

_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+(?<!\.gguf)")


def find_tokenizer(
    config: TargetConfig, model: str, warn: Callable[[str], None]
) -> Tokenizer | None:
    """Load the tokenizer that `--tokenizer` or the model's name points to.

    Returns None if the name is an alias, or a path on another machine.
    """
    if config.tokenizer:
        return _load(config.tokenizer, config.trust_remote_code)
    is_on_hub = _HUB_ID.fullmatch(model) or split_hub_name(model)
    if config.skip_tokenizer_init or not (is_on_hub or _has_tokenizer(model)):
        return None
    try:
        return _load(model, config.trust_remote_code)
    except ModelError as error:
        warn(f"Going on without a tokenizer. {error}")
        return None


def _has_tokenizer(name: str) -> bool:
    try:
        if is_gguf(name) and Path(name).is_file():
            return True
        return any(Path(name).glob("tokenizer*")) or any(Path(name).glob("vocab.*"))
    except OSError:
        return False


@functools.lru_cache(maxsize=2)  # a sweep asks for each cell
def _load(name: str, trust_remote_code: bool) -> Tokenizer:
    folder = fetch_tokenizer(ModelConfig(model=name, trust_remote_code=trust_remote_code))
    return load_tokenizer(folder, trust_remote_code=trust_remote_code)
