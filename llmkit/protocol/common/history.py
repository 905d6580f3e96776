"""Builds chat messages from an API that sends the parts of an assistant's turn one by one."""

from collections.abc import Iterable
from typing import Any

Message = dict[str, Any]


class History:
    """Joins a turn's reasoning, text and calls into one message, as chat templates expect."""

    def __init__(self) -> None:
        self.messages: list[Message] = []
        self._turn: Message | None = None

    def add(self, role: str, texts: Iterable[str]) -> None:
        """Adds a message that is not the assistant's."""
        self.end_turn()
        self.messages.append({"role": role, "content": _content(texts)})

    def add_result(self, call_id: str, texts: Iterable[str]) -> None:
        self.add("tool", texts)
        self.messages[-1]["tool_call_id"] = call_id

    def add_reasoning(self, text: str) -> None:
        if text:
            turn = self._current_turn()
            turn["reasoning"] = turn.get("reasoning", "") + text

    def add_text(self, text: str) -> None:
        self._current_turn()["content"] += text

    def add_call(self, call_id: str, name: str, arguments: object) -> None:
        function = {"name": name, "arguments": arguments}
        call = {"id": call_id, "type": "function", "function": function}
        self._current_turn().setdefault("tool_calls", []).append(call)

    def end_answer(self) -> None:
        """Ends the turn if it has text and no call, so that what follows is another turn."""
        if self._turn and self._turn["content"] and "tool_calls" not in self._turn:
            self.end_turn()

    def end_turn(self) -> None:
        self._turn = None

    def _current_turn(self) -> Message:
        if self._turn is None:
            self._turn = {"role": "assistant", "content": ""}
            self.messages.append(self._turn)
        return self._turn


def _content(texts: Iterable[str]) -> str | list[str]:
    parts = list(texts)
    return parts if len(parts) > 1 else "".join(parts)
