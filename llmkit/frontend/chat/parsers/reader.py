"""Lets a generator read text that is still arriving."""

import functools
import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")

Parsing = Generator[None, None, T]  # yields to wait for more text
TextSink = Callable[[str], object]

_SPACE = re.compile(r"\s*")


class TextCursor:
    """A cursor in streamed text. No result depends on how the text was split.

    Call the methods that return `Parsing` with `yield from`: they yield until there is enough text.
    """

    def __init__(self) -> None:
        self._text = ""
        self._at = 0
        self._ended = False
        self._recording: list[str] | None = None

    def add(self, text: str, *, last: bool) -> None:
        self._text, self._at, self._ended = self._text[self._at :] + text, 0, last

    def record(self) -> None:
        """Keep what is read from here on, in case it proves to be ordinary text."""
        self._recording = []

    def stop_recording(self) -> str:
        recorded, self._recording = self._recording, None
        return "".join(recorded or ())

    def put_back(self, text: str) -> None:
        """Makes `text` the next to be read."""
        if text:
            self._text, self._at = text + self._text[self._at :], 0

    def peek(self, *markers: str) -> Parsing[str]:
        """Returns the first of `markers` that comes next, or an empty string."""
        for marker in filter(None, markers):
            while (ahead := self._ahead(len(marker))) != marker and marker.startswith(ahead):
                if self._ended:
                    break
                yield
            if ahead == marker:
                return marker
        return ""

    def accept(self, *markers: str) -> Parsing[str]:
        """Like `peek`, but also moves past the marker."""
        return self.take(len((yield from self.peek(*markers))))

    def skip_cut(self, marker: str) -> Parsing[None]:
        """Moves to the end, if all that remains of the text is an incomplete `marker`."""
        if not (yield from self.peek(marker)) and marker.startswith(self._ahead(len(marker))):
            self.take(len(marker))

    def character(self) -> Parsing[str]:
        """Reads the next character, or returns an empty string at the end."""
        while not self._ahead(1) and not self._ended:
            yield
        return self.take(1)

    def space(self) -> Parsing[str]:
        """Moves past white space, and returns it."""
        pieces = []
        while True:
            found = _SPACE.match(self._text, self._at)
            assert found
            pieces.append(self.take(len(found[0])))
            if self._ahead(1) or self._ended:
                return "".join(pieces)
            yield

    def until(
        self, markers: tuple[str, ...], sink: TextSink, *, drop_cut: bool = False
    ) -> Parsing[str]:
        """Passes text to `sink` up to the next marker, which it returns and does not move past.

        At the end of the text it returns an empty string. If the text ends with what may be the
        beginning of a marker, `drop_cut` keeps that from `sink`.
        """
        whole, partial, longest = _patterns(markers)
        while True:
            sure = len(self._text)  # no marker that starts before this is still undecided
            found = whole.search(self._text, self._at)
            if not self._ended or (drop_cut and not found):
                tail = partial.search(self._text, max(self._at, sure - longest))
                sure = tail.start() if tail else sure
            if found and found.start() >= sure:
                found = None
            if text := self.take((found.start() if found else sure) - self._at):
                sink(text)
            if found:
                return found[0]
            if self._ended:
                self.take(len(self._text) - self._at)
                return ""
            yield

    def collect(self, *markers: str, drop_cut: bool = False) -> Parsing[tuple[str, str]]:
        """Like `until`, but returns the text and the marker."""
        pieces: list[str] = []
        marker = yield from self.until(markers, pieces.append, drop_cut=drop_cut)
        return "".join(pieces), marker

    def take(self, count: int) -> str:
        """Reads `count` characters that have already arrived."""
        text = self._ahead(count)
        self._at += len(text)
        if self._recording is not None:
            self._recording.append(text)
        return text

    def _ahead(self, count: int) -> str:
        return self._text[self._at : self._at + count]


def discard(text: str) -> None:
    """A sink that ignores its text."""


@functools.cache
def _patterns(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str], int]:
    """Returns regexes for a whole marker and for a partial one, and the longest marker's length."""
    never = "(?!)"
    whole = "|".join(map(re.escape, sorted(markers, key=len, reverse=True)))
    starts = {re.escape(marker[:end]) for marker in markers for end in range(1, len(marker))}
    partial = rf"(?:{'|'.join(starts) or never})\Z"
    return re.compile(whole or never), re.compile(partial), max(map(len, markers), default=0)
