"""uvicorn's HTTP connection, with a bound on each way in which a client can hold it."""

import asyncio
from typing import Any

import msgspec
from uvicorn.protocols.http.httptools_impl import (
    STATUS_LINE,
    HttpToolsProtocol,
    RequestResponseCycle,
)

from llmkit.server.collector import Collector
from llmkit.server.errors import error_body
from llmkit.server.limits import MAX_HEAD_BYTES, MAX_PIPELINED_REQUESTS
from llmkit.server.pacing import Pacer, is_probe


class Connection(HttpToolsProtocol):
    """A timer runs whenever it is the client's move: to send a request, or to read a reply."""

    def __init__(
        self, *args: Any, pacer: Pacer, collector: Collector, client_timeout: float
    ) -> None:
        super().__init__(*args)
        self._pacer, self._collector, self._timeout = pacer, collector, client_timeout
        self._held = b""  # the start of a request that waits for its turn
        self._timer: asyncio.TimerHandle | None = None
        self._unsent = 0  # when the timer was set
        self._in_body = False
        self._head_bytes = 0  # or those of a trailer
        self._unanswered: list[RequestResponseCycle] = []

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._collector.adapt(len(self.connections))
        self._start_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        for cycle in self._unanswered:  # uvicorn tells only the last of pipelined requests
            cycle.disconnected = True
            cycle.message_event.set()
        self._unanswered.clear()
        super().connection_lost(exc)
        self._collector.adapt(len(self.connections))
        self._stop_timer()

    def data_received(self, data: bytes) -> None:
        if self._held:
            self._held += data
            self.flow.pause_reading()
        elif not (self._in_body or self._head_bytes or is_probe(data)):
            self._held = data
            self._unset_keepalive_if_required()
            self._pacer.run(self._take_turn)
        else:
            self._parse(data)

    def _take_turn(self) -> None:
        data, self._held = self._held, b""
        if not self.transport.is_closing():
            self.flow.resume_reading()
            self._parse(data)

    def _parse(self, data: bytes) -> None:
        # The parser keeps a head of any size, so it gets no more than a head may have.
        while data and not self.transport.is_closing():
            room = min(len(data), MAX_HEAD_BYTES - self._head_bytes)
            self._head_bytes += room
            super().data_received(data[:room])
            data = data[room:]
            if self._head_bytes == MAX_HEAD_BYTES:
                self._refuse(431, f"The headers are larger than {MAX_HEAD_BYTES // 1024} KiB.")

    def on_headers_complete(self) -> None:
        self._in_body, self._head_bytes = True, 0
        if len(self._unanswered) >= MAX_PIPELINED_REQUESTS:
            self._refuse(400, f"More than {MAX_PIPELINED_REQUESTS} requests are pipelined.")
            raise OverflowError  # only that stops the parser
        super().on_headers_complete()
        self._unanswered.append(self.cycle)

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._in_body, self._head_bytes = False, 0
        super().on_message_complete()
        if not (self._awaits_request or self.flow.write_paused):
            self._stop_timer()

    def on_response_complete(self) -> None:
        self._unanswered = [cycle for cycle in self._unanswered if not cycle.response_complete]
        super().on_response_complete()
        if self._awaits_request:
            self._start_timer()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._start_timer()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._stop_timer()
        if self._awaits_request:
            self._start_timer()

    def send_400_response(self, msg: str) -> None:
        self._refuse(400, "The request is not valid HTTP/1.1.")

    @property
    def _awaits_request(self) -> bool:
        return not self._unanswered or self._unanswered[0].more_body

    def _start_timer(self) -> None:
        if not self._timer:
            self._unsent = self.transport.get_write_buffer_size()
            self._timer = self.loop.call_later(self._timeout, self._on_timeout)

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _on_timeout(self) -> None:
        self._timer = None
        unsent = self.transport.get_write_buffer_size()
        reads, awaits_its_turn = 0 < unsent < self._unsent, self._held and not unsent
        if reads or awaits_its_turn:
            self._start_timer()
        elif unsent or self.flow.write_paused or self.transport.is_closing():
            self.transport.abort()
        elif self._unanswered or (self._head_bytes and not self._in_body):
            self._refuse(408, f"The request did not arrive within {self._timeout:g} s.")
        else:  # it is idle, or still sends a body that was refused
            self.transport.close()

    def _refuse(self, status: int, message: str) -> None:
        if self.transport.is_closing():
            return
        if not any(cycle.response_started for cycle in self._unanswered):
            body = msgspec.json.encode(error_body(status, message))
            head = b"content-type: application/json\r\ncontent-length: %d\r\n" % len(body)
            self.transport.write(STATUS_LINE[status] + head + b"connection: close\r\n\r\n" + body)
        for cycle in self._unanswered:  # or they would write to a closed transport
            cycle.disconnected = True
        self.transport.close()
        self._start_timer()  # to close waits for the client to read
