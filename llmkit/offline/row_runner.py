"""Runs one row to its final outcome. Temporary errors are retried, and never become an outcome."""

import asyncio
import logging
from typing import NamedTuple

from llmkit.errors import LLMKitError, RequestError, UnavailableError
from llmkit.frontend.service import Service
from llmkit.offline.requests import RequestBuilder, RowRequest
from llmkit.offline.source import InputRow
from llmkit.protocol.common.models import ServedModels
from llmkit.protocol.common.writer import PendingReply, ReplyContext
from llmkit.protocol.openai.chat import start_chat
from llmkit.protocol.openai.completions import start_completion
from llmkit.protocol.openai.pooling.start import start_pooling
from llmkit.protocol.openai.pooling.wire import PoolingBase
from llmkit.protocol.openai.pooling.writer import PendingVectors
from llmkit.protocol.openai.requests import ChatRequest
from llmkit.util.records import RecordError

logger = logging.getLogger(__name__)

_ATTEMPTS = 3  # for a row that the engine accepted and then failed as unavailable
_POLL_SECONDS = 0.05
_ENDED = ("failed", "stopped")

_Pending = PendingReply | PendingVectors


class RowOutcome(NamedTuple):
    """A row's reply, or the error that it gets instead."""

    body: bytes | None = None  # the route's reply
    error: LLMKitError | None = None


class RowRunner:
    """Submits rows to the engine, and waits whenever the engine is recovering or full."""

    def __init__(self, service: Service, builder: RequestBuilder, models: ServedModels) -> None:
        self._service, self._builder, self._models = service, builder, models
        self._turn = asyncio.Lock()  # rows wait in order, so that a large one cannot starve

    async def answer(self, row: InputRow, request_id: str) -> RowOutcome:
        """Returns a row's outcome. Raises `UnavailableError` if the whole run cannot continue."""
        number, record = row
        if isinstance(record, RecordError):
            return RowOutcome(error=RequestError(f"{record.cause}."))
        try:
            request = self._builder.make(number, record)
            model, adapter = await self._models.choose(request.model)
            context = ReplyContext(
                request_id=request.request_id or request_id, model=model, adapter=adapter
            )
            return RowOutcome(body=await self._generate(request, context, record.line))
        except (UnavailableError, MemoryError, OSError):
            raise
        except RecordError as error:
            return RowOutcome(error=RequestError(f"{error.cause}."))
        except LLMKitError as error:
            return RowOutcome(error=error)
        except Exception:  # otherwise one bad row would block all later rows on every resume
            logger.exception("Line %d met an error that llmkit did not expect.", record.line)
            return RowOutcome(
                error=LLMKitError("llmkit met an error of its own. Its log has more.")
            )

    async def _generate(self, request: RowRequest, context: ReplyContext, line: int) -> bytes:
        for _ in range(_ATTEMPTS):
            reply = await self._submit(request, context)
            try:
                return await reply.whole_body()
            except UnavailableError as error:
                if self._service.engine.state in _ENDED:
                    raise
                last = error
        raise UnavailableError(f"Line {line} was tried {_ATTEMPTS} times: {last}", last.incident_id)

    async def _submit(self, request: RowRequest, context: ReplyContext) -> _Pending:
        if not self._turn.locked() and (reply := await self._try_submit(request, context)):
            return reply
        async with self._turn:
            while not (reply := await self._try_submit(request, context)):
                await asyncio.sleep(_POLL_SECONDS)
            return reply

    async def _try_submit(self, request: RowRequest, context: ReplyContext) -> _Pending | None:
        """Submits a request, or returns None if the engine is recovering or its queue is full."""
        engine = self._service.engine
        if engine.state not in ("ready", *_ENDED):
            return None
        try:
            if isinstance(request, PoolingBase):
                return await start_pooling(self._service, request, context)
            if isinstance(request, ChatRequest):
                return await start_chat(self._service, request, context)
            return await start_completion(self._service, request, context)
        except UnavailableError:
            if engine.state in _ENDED:
                raise
            return None
