"""Reads `--chat-template`: a file, or the template itself."""

import json
from pathlib import Path

import jinja2

from llmkit.errors import ConfigError
from llmkit.frontend.checks import show
from llmkit.util.text import decode_text


def load_chat_template(value: str) -> str:
    is_inline = _is_template(value)
    source = "--chat-template" if is_inline else f"The chat template {value}"
    template = value if is_inline else _read(Path(value).expanduser())
    if not _is_template(template):
        raise ConfigError(f"{source} is not a Jinja template: it begins {show(template)}.")
    # transformers adds the tag `generation`, which parses as any block does.
    plain = template.replace("{% generation", "{% with").replace("{%- generation", "{%- with")
    try:
        jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(
            plain.replace("endgeneration", "endwith")
        )
    except jinja2.TemplateSyntaxError as error:
        raise ConfigError(f"{source} has an error on line {error.lineno}: {error}") from None
    return template


def _is_template(text: str) -> bool:
    return "{{" in text or "{%" in text


def _read(path: Path) -> str:
    try:
        text = decode_text(path.read_bytes())
    except OSError as error:
        raise ConfigError(f"Cannot read the chat template {path}: {error.strerror}.") from None
    except ValueError as error:
        raise ConfigError(f"The chat template {path}, {error}") from None
    if "\0" in text:
        raise ConfigError(f"The chat template {path} is not UTF-8 text: it holds a NUL.")
    return _unwrap(path, text).replace("\r\n", "\n").replace("\r", "\n")


def _unwrap(path: Path, text: str) -> str:
    """A model's own template often sits in chat_template.json or tokenizer_config.json."""
    if path.suffix.lower() != ".json":
        return text
    try:
        template = json.loads(text)["chat_template"]
    except (ValueError, LookupError, TypeError):
        template = None
    if not isinstance(template, str):
        raise ConfigError(f'{path} is not a JSON object with one template under "chat_template".')
    return template
