"""`ImageReader`: turns a request's images into crops, within the limits on them."""

import asyncio
import contextlib
import functools
import os
import queue
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from llmkit.config.frontend import FrontendConfig
from llmkit.errors import PromptTooLongError, RequestError
from llmkit.frontend.images.cache import ImageCache, cache_key
from llmkit.frontend.images.inputs import ImageInput
from llmkit.frontend.images.messages import ProcessedImage, Refused, Result, Task, TooManyTokens
from llmkit.frontend.images.placeholders import Placeholders
from llmkit.frontend.images.process import ImageProcess
from llmkit.frontend.images.settings import FIELD, read_overrides
from llmkit.frontend.images.sources import THREADS, read_source
from llmkit.frontend.images.support import ImageSupport

_MOST_PROCESSES, _CORES_PER_PROCESS = 4, 4
# Image tokens that a prompt may have, however short the context, if it is only counted or is cut.
_ALWAYS_READ = 2**15


class ImageReader:
    """Owns the image processes and the cache. Use it on one event loop."""

    def __init__(
        self,
        support: ImageSupport,
        placeholders: Placeholders,
        config: FrontendConfig,
        max_model_len: int,
    ) -> None:
        self.vision, self.placeholders = support.vision, placeholders
        self.cache = ImageCache(int(config.mm_processor_cache_gb * 2**30))
        self._support, self._config, self._max_model_len = support, config, max_model_len
        count = max(1, min(_MOST_PROCESSES, (os.cpu_count() or 1) // _CORES_PER_PROCESS))
        self._processes = [ImageProcess(self.vision.kind) for _ in range(count)]
        self._threads = ThreadPoolExecutor(count, "llmkit-decoders")
        self._turns = asyncio.Semaphore(count)
        # The last one used goes first, so the others start only when images arrive together.
        self._idle: queue.LifoQueue[ImageProcess] = queue.LifoQueue()
        for process in self._processes:
            self._idle.put(process)
        with contextlib.suppress(OSError):  # the first image tries again, and reports a failure
            self._processes[-1].start()

    async def read(
        self, images: Sequence[ImageInput], overrides: Mapping[str, Any] | None, *, must_fit: bool
    ) -> list[ProcessedImage]:
        """Reads images in turn, and stops at the first that is bad or exceeds the context."""
        if len(images) > (most := self._config.max_images):
            raise images[most].refusal(
                f"is image {most + 1}, but --limit-mm-per-prompt allows {most} in a prompt."
            )
        settings = self._settings(overrides)
        limit = self._max_model_len - 1 if must_fit else max(self._max_model_len, _ALWAYS_READ)
        processed, total = [], 0
        for image in images:
            result = await self._read_one(image, settings, limit - total)
            if isinstance(result, Refused):
                raise image.refusal(result.reason)
            if isinstance(result, TooManyTokens):
                raise self._too_long(image, total + result.tokens)
            if (total := total + result.count_tokens(self.vision)) > limit:
                raise self._too_long(image, total)
            processed.append(result)
        return processed

    def close(self) -> None:
        self._threads.shutdown(wait=False)
        for process in self._processes:
            process.close()

    def _settings(self, overrides: Mapping[str, Any] | None) -> dict[str, Any]:
        if not overrides:
            return self._support.settings
        if not self._config.trust_request_mm_kwargs:
            raise RequestError(
                f"{FIELD} changes what an image costs, so it needs --trust-request-mm-kwargs.",
                FIELD,
            )
        return self._support.settings | read_overrides(self.vision.kind, overrides)

    async def _read_one(self, image: ImageInput, settings: dict[str, Any], room: int) -> Result:
        domains = self._config.allowed_media_domains or []
        data = await read_source(image, domains, self._support.folder)
        key = await THREADS.run(functools.partial(cache_key, data, settings))
        if cached := self.cache.get(key):
            return cached
        async with self._turns:
            if cached := self.cache.get(key):  # an earlier request may have had the same image
                return cached
            task, loop = Task(data, self.vision, settings, room), asyncio.get_running_loop()
            result = await loop.run_in_executor(self._threads, self._run, task)
            if isinstance(result, ProcessedImage):
                self.cache.put(key, result)
            return result

    def _run(self, task: Task) -> Result:
        process = self._idle.get()
        try:
            return process.run(task)
        finally:
            self._idle.put(process)

    def _too_long(self, image: ImageInput, tokens: int) -> PromptTooLongError:
        return PromptTooLongError(
            f"{image.place} brings the prompt's images to at least {tokens} tokens, but this "
            f"model's maximum context length is {self._max_model_len} tokens. Send fewer images, "
            "or lower their resolution with --mm-processor-kwargs.",
            image.field,
            tokens,
            self._max_model_len - 1,
        )
