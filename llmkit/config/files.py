"""Reads YAML and JSON files of options, and records the line of every key for error messages."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from llmkit.errors import ConfigError
from llmkit.util.text import decode_text

# The numbers that YAML 1.1 and 1.2 read alike, and JSON's. 010 and 1:30 are not among them.
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]{0,30})|0x[0-9a-fA-F]{1,30}")
_FLOAT = re.compile(r"[-+]?((0|[1-9][0-9]{0,30})(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_INFINITY = re.compile(r"[-+]?\.(inf|Inf|INF)")
_TAG = re.compile(r"tag:yaml\.org,2002:(map|seq|str|int|float|bool|null|timestamp|value|merge)")
_READ_AS_DATA = re.compile(r"^[ \t]*//|^ *[\w.-]+:\xa0|\xa0[ \t]*$", re.MULTILINE)
_MERGE = "tag:yaml.org,2002:merge"
_MAX_BYTES = 2**22
_MAX_VALUES = 100_000  # YAML aliases let a small file expand to a huge one


class SourcedDict(dict[str, Any]):
    """A mapping that records the file and line in which each of its keys was written."""

    def __init__(self) -> None:
        super().__init__()
        self.locations: dict[str, str] = {}

    def put(self, key: str, value: Any, location: str | None) -> None:
        self[key] = value
        self.locations.pop(key, None)
        if location:
            self.locations[key] = location

    def __or__(self, other: Any) -> "SourcedDict":  # type: ignore[override]
        merged = SourcedDict()
        for source in (self, other):
            for key, value in source.items():
                merged.put(key, value, location_of(source, key))
        return merged


def location_of(mapping: object, key: str) -> str | None:
    """Return the file and line of a key, if the mapping was read from a file."""
    return mapping.locations.get(key) if isinstance(mapping, SourcedDict) else None


def error_at(location: str | None, cause: object) -> ConfigError:
    """Return a ConfigError whose message begins with the file and line, if they are known."""
    return ConfigError(f"{location}: {cause}" if location else str(cause))


def read_document(path: Path, *, as_flags: bool = False) -> Any:
    """Read a YAML or JSON file. JSON is parsed as YAML too, because that gives line numbers.

    With `as_flags`, values outside nested mappings stay text, so that the name 3.10 is not 3.1.
    """
    text = _read_text(path)
    try:
        node = _compose(text)
        if node is None:
            raise ConfigError(f"{path} is empty.")
        return _Builder(path).build(node, 2 if as_flags else 0)
    except yaml.MarkedYAMLError as error:
        # PyYAML's own message quotes the line, which may hold a secret.
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        began = error.context_mark.line + 1 if error.context_mark else line
        context = f" ({error.context}, from line {began})" if began != line else ""
        hint = " Indent with spaces only." if "'\\t'" in str(error.problem) else ""
        raise ConfigError(f"{path}, line {line}: {error.problem}{context}.{hint}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ConfigError(f"{path}, line {line}: it holds a control character.") from None
    except RecursionError:
        raise ConfigError(f"{path} is nested too deeply, or refers to itself.") from None


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}.") from None
    if len(data) > _MAX_BYTES:
        raise ConfigError(f"{path} is too large to hold options. Is it a workload?")
    try:
        text = decode_text(data)
    except ValueError as error:
        raise ConfigError(f"{path}, {error}") from None
    return re.sub(r"\r\r\n|\r\n?", "\n", text)


def _compose(text: str) -> yaml.Node | None:
    """Parse the text, repairing its layout first unless it is already a valid collection."""
    # YAML would take a // comment, or a no-break space around a value, for part of the value.
    if not _READ_AS_DATA.search(text):
        with suppress(yaml.YAMLError):
            if isinstance(node := yaml.compose(text, yaml.SafeLoader), yaml.CollectionNode):
                return node
    repaired: yaml.Node | None = yaml.compose(_repair_layout(text), yaml.SafeLoader)
    return repaired


def _repair_layout(text: str) -> str:
    """Replace the tabs, no-break spaces and // comments that lie outside the values."""
    text = text.removesuffix("\x1a")  # DOS ends a file with Ctrl-Z
    is_flow = bool(re.match(r"(\s++|//.*+)*+[\[{]", text))
    if not is_flow and not re.search(r"^ +\S", text, re.MULTILINE):
        # No line is indented by spaces, so the depth of a tab is unambiguous.
        text = re.sub(r"^\t+", lambda tabs: "  " * len(tabs[0]), text, flags=re.MULTILINE)
    stray = r"\t|^[ \t]*//.*" if is_flow else r"(?<=\S)[ \t]+"
    stray += r"|(?<=\w:)\xa0|(?<![ \t\xa0])[ \t\xa0]+$"
    # Blanking keeps every position, so each value can then be copied back from the original.
    blanked = re.sub(stray, lambda found: " " * len(found[0]), text, flags=re.MULTILINE)
    pieces, position = [], 0
    for token in yaml.scan(blanked, yaml.SafeLoader):
        if isinstance(token, yaml.ScalarToken):
            start, end = token.start_mark.index, token.end_mark.index
            if token.style in ("|", ">"):  # the value begins on the next line
                start = min(end, blanked.find("\n", start) + 1 or end)
            pieces += [blanked[position:start], text[start:end]]
            position = end
    return "".join(pieces) + blanked[position:]


class _Builder:
    """Converts YAML nodes to Python values, with `SourcedDict` for mappings."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._values = 0

    def build(self, node: yaml.Node, text_levels: int) -> Any:
        """Convert a node. Scalars stay text until `text_levels` mappings have been entered."""
        self._values += 1
        if self._values > _MAX_VALUES:
            raise ConfigError(f"{self._path} holds more than {_MAX_VALUES:,} values.")
        if not _TAG.fullmatch(node.tag):
            raise error_at(self._location(node), f"the tag {node.tag} is not supported.")
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, text_levels - 1)
        if isinstance(node, yaml.SequenceNode):
            return [self.build(item, text_levels) for item in node.value]
        try:
            return _scalar(node, typed=text_levels <= 0)
        except UnicodeDecodeError:
            cause = "an escape stands for half of a character (a lone surrogate)."
            raise error_at(self._location(node), cause) from None

    def _mapping(self, node: yaml.MappingNode, text_levels: int) -> SourcedDict:
        inherited, own = SourcedDict(), SourcedDict()
        for key, value in node.value:
            location, built = (
                self._location(key),
                self.build(value, text_levels + (key.tag == _MERGE)),
            )
            if key.tag == _MERGE:
                for parent in built if isinstance(built, list) else [built]:
                    if not isinstance(parent, SourcedDict):
                        raise error_at(location, "<< takes a mapping, or a list of them.")
                    inherited = parent | inherited
            elif not isinstance(key, yaml.ScalarNode):
                raise error_at(location, "a key must be a name.")
            elif key.value in own:
                raise error_at(location, f"{key.value!r} is given twice.")
            else:
                own.put(key.value, built, location)
        return inherited | own

    def _location(self, node: yaml.Node) -> str:
        return f"{self._path}, line {node.start_mark.line + 1}"


def _scalar(node: yaml.Node, *, typed: bool) -> object:
    text: str = node.value
    kind = node.tag.rpartition(":")[2]
    if kind == "null":
        return None
    if typed and kind == "bool":
        return text.lower() in ("true", "yes", "on")
    if typed and kind == "int" and _INTEGER.fullmatch(text):
        return int(text, 0)
    if typed and kind == "float" and _INFINITY.fullmatch(text):
        return float(text.replace(".", ""))
    # PyYAML follows YAML 1.1, which reads JSON's 1e-5 as text.
    has_exponent = getattr(node, "style", None) is None and "e" in text.lower()
    if typed and (kind == "float" or has_exponent) and _FLOAT.fullmatch(text):
        return float(text)
    # JSON writes a character beyond 16 bits as two escapes.
    return text.encode("utf-16", "surrogatepass").decode("utf-16")
