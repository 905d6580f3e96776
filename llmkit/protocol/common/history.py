"""Builds chat messages from an API that sends the parts of an assistant's turn one by one."""

from collections.abc import Iterable
from typing import Any

from llmkit.frontend.chat.messages import Part


class _Turn:
    """An assistant's message, whose texts are joined at the end."""

    def __init__(self) -> None:
        self.reasoning: list[str] = []
        self.texts: list[str] = []
        self.calls: list[dict[str, Any]] = []


class History:
    """Joins a turn's reasoning, text and calls into one message, as chat templates expect."""

    def __init__(self) -> None:
        self._messages: list[dict[str, Any]] = []
        self._turn: _Turn | None = None

    def add(self, role: str, given: Iterable[Part], **fields: str) -> None:
        """Adds a message that is not the assistant's."""
        self.end_turn()
        parts = list(given) or [""]
        content = parts[0] if len(parts) == 1 and isinstance(parts[0], str) else parts
        self._messages.append({"role": role, "content": content, **fields})

    def add_result(self, call_id: str, parts: Iterable[Part]) -> None:
        self.add("tool", parts, tool_call_id=call_id)

    def add_reasoning(self, text: str) -> None:
        if text:
            self._current_turn().reasoning.append(text)

    def add_text(self, text: str) -> None:
        self._current_turn().texts.append(text)

    def add_call(self, call_id: str, name: str, arguments: object) -> None:
        function = {"name": name, "arguments": arguments}
        self._current_turn().calls.append({"id": call_id, "type": "function", "function": function})

    def end_answer(self) -> None:
        """Ends the turn if it has text and no call, so that what follows is another turn."""
        if self._turn and self._turn.texts and not self._turn.calls:
            self.end_turn()

    def end_turn(self) -> None:
        if turn := self._turn:
            message = {"role": "assistant", "content": "".join(turn.texts)}
            extras = {"reasoning": "".join(turn.reasoning), "tool_calls": turn.calls}
            self._messages.append(message | {key: value for key, value in extras.items() if value})
        self._turn = None

    def finish(self) -> list[dict[str, Any]]:
        self.end_turn()
        return self._messages

    def _current_turn(self) -> _Turn:
        self._turn = self._turn or _Turn()
        return self._turn
