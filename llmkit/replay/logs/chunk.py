"""Searches a chunk of a log as one string, so that most lines never have to be parsed."""

import re
from collections.abc import Iterable, Iterator

from llmkit.replay.logs.line import COLOUR, ParsedLine, Timestamp, parse
from llmkit.replay.logs.wrapping import unwrap

_LOOK_BACK = 200  # lines
_LINE_END = re.compile(r"\r{1,2}\n")  # a terminal inside a terminal doubles the CR


class LogChunk:
    """A chunk of a log, with colour codes removed and wrapped lines joined.

    Lines are addressed by the offset in `text` at which they start.
    """

    def __init__(self, text: str, first_line: int, earlier: "LogChunk | None") -> None:
        self.line_count = text.count("\n")
        if "\r" in text:
            text = _LINE_END.sub("\n", text)
        self._first_line = first_line
        # A program that wraps lines counts colour codes in the width, and a terminal does not. Try
        # both, and keep the one that joins more lines.
        readings = [COLOUR.sub("", text), text] if "\x1b" in text else [text]
        text, self._origins = min(map(unwrap, readings), key=lambda whole: len(whole[1]))
        self.text = COLOUR.sub("", text) if "\x1b" in text else text
        self._counted = (0, 0)  # the last offset that was numbered, and the lines before it
        self._earlier = earlier
        if earlier:
            earlier._earlier = None  # or every chunk would stay in memory

    def find(self, words: Iterable[str]) -> list[int]:
        """Return the start of each line that contains one of the words."""
        text, starts = self.text, set()
        for word in words:
            at = text.find(word)
            while at >= 0:
                starts.add(self.start_of(at))
                at = text.find(word, self.end_of(at))
        return sorted(starts)

    def start_of(self, at: int) -> int:
        return self.text.rfind("\n", 0, at) + 1

    def end_of(self, at: int) -> int:
        end = self.text.find("\n", at)
        return len(self.text) if end < 0 else end

    def number(self, start: int) -> int:
        """Return a line's number in the file. Calls must come in the order of the lines."""
        at, lines = self._counted
        self._counted = (start, lines + self.text.count("\n", at, start))
        return self._first_line + self._origins[self._counted[1]]

    def record(self, start: int) -> ParsedLine:
        line = self.text[start : self.end_of(start)]
        return parse(line.rstrip("\r").rpartition("\r")[2])  # a progress bar may come first

    def before(self, start: int) -> Iterator[ParsedLine]:
        """Yield the preceding lines, nearest first."""
        chunk = self
        for _ in range(_LOOK_BACK):
            if not start and chunk._earlier:
                chunk = chunk._earlier
                start = len(chunk.text)
            if not start:
                return
            start = chunk.start_of(start - 1)
            yield chunk.record(start)

    def last_timestamp(self, start: int) -> Timestamp:
        return next(
            (record.timestamp for record in self.before(start) if record.own_time), Timestamp()
        )

    def continued(self, start: int, until: str) -> str:
        """Return a message joined with its continuation lines, such as Docker's 16 KiB parts."""
        first = self.record(start)
        parts, others = [first.message], 0
        while until not in "".join(parts[-2:]) and others < 20:
            start = self.end_of(start) + 1
            if start >= len(self.text):
                break
            record = self.record(start)
            if record.level or record.process[1]:
                others += 1  # another process wrote in between
            else:
                parts.append(record.message)
        return "".join(parts)
