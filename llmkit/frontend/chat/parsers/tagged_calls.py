"""The formats that put each argument between tags: Qwen3-Coder's and GLM's."""

import json

from llmkit.frontend.chat.parsers.calls import CallParser, is_name
from llmkit.frontend.chat.parsers.reader import Parsing, discard
from llmkit.frontend.chat.parsers.values import read_value, types_of


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class _TaggedCalls(CallParser):
    """Builds the arguments' JSON from tagged values. The tool's schema gives each value's type."""

    def _open(self, name: str) -> None:
        self._begin(name)
        self._schema = self._schemas.get(name, {})
        self._separator = ""
        self._sink.arguments("{")

    def _member(self, key: str, ends: tuple[str, ...]) -> Parsing[str]:
        """Reads a value, and returns which of `ends` follows it."""
        write = self._sink.arguments
        write(f"{self._separator}{_quote(key)}: ")
        self._separator = ", "
        types = types_of(self._schema, key)
        if types != {"string"}:
            text, end = yield from self._reader.collect(*ends, drop_cut=True)
            write(read_value(text, types) if end else text)
            return end
        write('"')  # a string may be a whole file, so it is passed on as it comes
        end = yield from self._reader.until(
            ends, lambda text: write(_quote(text)[1:-1]), drop_cut=True
        )
        write('"' if end else "")
        return end

    def _end(self) -> None:
        self._sink.arguments("}")
        self._sink.end_call()


class QwenCoder(_TaggedCalls):
    """`<tool_call><function=f><parameter=key>value</parameter></function></tool_call>`"""

    openings = ("<tool_call>", "<function=")  # the model sometimes forgets the outer tag
    markers = ("<tool_call>", "</tool_call>")
    ends_reasoning = ("<tool_call>\n<function=",)

    def _call(self, opening: str) -> Parsing[None]:
        reader = self._reader
        if opening == "<tool_call>":
            yield from reader.space()
            if not (yield from reader.accept("<function=")):
                return
        name, found = yield from reader.collect(">", "<", "\n")
        is_plausible = is_name(name) if opening == "<tool_call>" else name in self._schemas
        if found != ">" or not is_plausible:
            return
        reader.take(1)
        self._open(name)
        if (yield from self._parameters()):
            self._end()
            yield from reader.accept("</function>")
            yield from self._close("</tool_call>")

    def _parameters(self) -> Parsing[bool]:
        """Reads the parameters. Returns False if the text ends before they do."""
        reader = self._reader
        tags = ("<parameter=", "</function>", *self.markers)
        # The last two stand in for a closing tag that was left out.
        ends = ("\n</parameter>", "</parameter>", "\n<parameter=", "\n</function>")
        while (found := (yield from reader.until(tags, discard))) == "<parameter=":
            reader.take(len(found))
            key, found = yield from reader.collect(">")
            reader.take(1)
            if not (yield from reader.peek(*ends)):
                yield from reader.accept("\n")
            if not found or not (yield from self._member(key.strip(), ends)):
                return False
        return bool(found)


class Glm(_TaggedCalls):
    """`<tool_call>f<arg_key>key</arg_key><arg_value>value</arg_value></tool_call>`"""

    openings = ("<tool_call>",)
    _BOUNDS = ("<tool_call>", "</tool_call>", "<arg_key>")  # each ends an argument
    markers = (*_BOUNDS, "</arg_key>", "<arg_value>", "</arg_value>")

    def _call(self, opening: str) -> Parsing[None]:
        reader = self._reader
        name, found = yield from reader.collect(*self.markers)
        name = name.strip()
        if found not in ("<arg_key>", "</tool_call>") or not is_name(name) or "{" in name:
            return
        self._open(name)
        while found == "<arg_key>":
            reader.take(len(found))
            key, _ = yield from reader.collect(*self.markers)
            found = yield from reader.until(("<arg_value>", *self._BOUNDS), discard)
            if found == "<arg_value>":
                reader.take(len(found))
                yield from self._member(key.strip(), ("</arg_value>",))
                found = yield from reader.until(self._BOUNDS, discard)
        if found:
            self._end()
            yield from reader.accept("</tool_call>")
