"""Gets a row its final outcome. An error that might pass is waited out, and is never one."""

import asyncio
import logging
from typing import NamedTuple

from llmkit.errors import LLMKitError, RequestError, UnavailableError
from llmkit.frontend.service import Service
from llmkit.offline.requests import Request, RequestMaker
from llmkit.offline.source import InputRow
from llmkit.protocol.openai.chat import start_chat
from llmkit.protocol.openai.completions import start_completion
from llmkit.protocol.openai.requests import ChatRequest
from llmkit.protocol.openai.writer import Reply, ReplyContext
from llmkit.util.records import RecordError

logger = logging.getLogger(__name__)

_ATTEMPTS = 3  # of a row that the engine took in and then gave back
_POLL_SECONDS = 0.05
_ENDED = ("failed", "stopped")


class RowOutcome(NamedTuple):
    body: bytes | None = None  # the route's reply
    error: LLMKitError | None = None


class Answerer:
    def __init__(self, service: Service, maker: RequestMaker) -> None:
        self._service, self._maker = service, maker
        self._turn = asyncio.Lock()  # rows wait for room in order, or a large one would starve

    async def answer(self, row: InputRow, request_id: str) -> RowOutcome:
        """Raises UnavailableError if the run cannot go on."""
        number, record = row
        if isinstance(record, RecordError):
            return RowOutcome(error=RequestError(f"{record.cause}."))
        try:
            request = self._maker.make(number, record)
            context = ReplyContext(
                request_id=request.request_id or request_id, model=self._maker.names[0]
            )
            return RowOutcome(body=await self._generate(request, context, record.line))
        except (UnavailableError, MemoryError, OSError):
            raise
        except RecordError as error:
            return RowOutcome(error=RequestError(f"{error.cause}."))
        except LLMKitError as error:
            return RowOutcome(error=error)
        except Exception:  # or one row could keep all that follow it from ever running
            logger.exception("Line %d met an error that llmkit did not expect.", record.line)
            return RowOutcome(
                error=LLMKitError("llmkit met an error of its own. Its log has more.")
            )

    async def _generate(self, request: Request, context: ReplyContext, line: int) -> bytes:
        for _ in range(_ATTEMPTS):
            reply = await self._submit(request, context)
            try:
                return await reply.whole_body()
            except UnavailableError as error:
                if self._service.engine.state in _ENDED:
                    raise
                last = error
        raise UnavailableError(f"Line {line} was tried {_ATTEMPTS} times: {last}", last.incident_id)

    async def _submit(self, request: Request, context: ReplyContext) -> Reply:
        if not self._turn.locked() and (reply := await self._offer(request, context)):
            return reply
        async with self._turn:
            while not (reply := await self._offer(request, context)):
                await asyncio.sleep(_POLL_SECONDS)
            return reply

    async def _offer(self, request: Request, context: ReplyContext) -> Reply | None:
        """None while the engine recovers, or while its queue is full."""
        engine = self._service.engine
        if engine.state not in ("ready", *_ENDED):
            return None
        try:
            if isinstance(request, ChatRequest):
                return await start_chat(self._service, request, context)
            return await start_completion(self._service, request, context)
        except UnavailableError:
            if engine.state in _ENDED:
                raise
            return None
