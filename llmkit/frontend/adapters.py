"""The LoRA adapters that requests can choose, and which of them stay in the host's memory."""

import asyncio
import os
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

from llmkit.checkpoint.download import fetch_adapter
from llmkit.checkpoint.lora.adapter import Adapter, AdapterRecord
from llmkit.checkpoint.lora.reader import read_adapter
from llmkit.checkpoint.lora.spec import plan_lora
from llmkit.checkpoint.spec import Checkpoint
from llmkit.checkpoint.weights import ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE
from llmkit.config.engine import EngineConfig
from llmkit.config.lora import NamedAdapter
from llmkit.errors import ModelError, RequestError, UnavailableError
from llmkit.frontend.lora_request import LoRARequest
from llmkit.frontend.thread_pools import SizedThreadPool, pool_for

_READERS = SizedThreadPool("adapters", 2)  # of their own, so that no prompt waits for a download

_FileStamp = list[tuple[int, ...]]  # it changes whenever an adapter's files do


class AdapterNotFoundError(ModelError):
    """An adapter's path is neither a local folder nor an adapter that the hub supplies."""


class RegisteredAdapter(NamedTuple):
    """An adapter that was loaded by name. Its weights may have been evicted since."""

    source: NamedAdapter
    record: AdapterRecord


class _RequestOrigin(NamedTuple):
    lora_id: int
    stamp: _FileStamp | None


class _AdapterCache:
    """Keeps the `limit` most recently used adapters, and finds any other that a request holds."""

    def __init__(self, limit: int | None) -> None:
        self.alive: WeakValueDictionary[Hashable, Adapter] = WeakValueDictionary()
        self._recent: OrderedDict[Hashable, Adapter] = OrderedDict()
        self._limit = limit

    def get(self, key: Hashable) -> Adapter | None:
        if adapter := self.alive.get(key):
            self.put(key, adapter)
        return adapter

    def put(self, key: Hashable, adapter: Adapter) -> None:
        self.alive[key] = self._recent[key] = adapter
        self._recent.move_to_end(key)
        if self._limit and len(self._recent) > self._limit:
            self._recent.popitem(last=False)

    def drop(self, key: Hashable) -> None:
        self.alive.pop(key, None)
        self._recent.pop(key, None)


class AdapterRegistry:
    """Finds an adapter by its name or by a `LoRARequest`. Use it on only one event loop.

    A request holds its own adapter, so nothing here affects one that is running.
    """

    def __init__(
        self, config: EngineConfig, checkpoint: Checkpoint, initial: Iterable[NamedAdapter] = ()
    ) -> None:
        """Reads the `initial` adapters, and blocks meanwhile."""
        self.named: dict[str, RegisteredAdapter] = {}
        self._model, self._checkpoint = config.model, checkpoint
        self._spec = plan_lora(config.lora, checkpoint.spec)
        self._by_name = _AdapterCache(config.lora.max_cpu_loras)
        self._by_request = _AdapterCache(config.lora.max_cpu_loras or config.lora.max_loras)
        self._origins: WeakKeyDictionary[Adapter, _RequestOrigin] = WeakKeyDictionary()
        self._locks: WeakValueDictionary[Hashable, asyncio.Lock] = WeakValueDictionary()
        for source in initial:
            self._register(source, self._read(source.name, source.path))

    async def load(self, source: NamedAdapter, *, replace: bool) -> bool:
        """Loads an adapter by name, or returns False if the name is taken and not `replace`.

        If it raises a ModelError, the name keeps the adapter that it had.
        """
        async with self._lock(source.name):
            if source.name in self.named and not replace:
                return False
            self._register(source, await self._read_in_thread(source.name, source.path))
            return True

    async def unload(self, name: str) -> bool:
        """Forgets a name, and returns whether it was loaded."""
        async with self._lock(name):
            self._by_name.drop(name)
            return self.named.pop(name, None) is not None

    async def find(self, name: str) -> Adapter | None:
        """Returns the adapter with this name, if there is one. An evicted one is read again."""
        if (adapter := self._by_name.get(name)) or name not in self.named:
            return adapter
        async with self._lock(name):
            if (adapter := self._by_name.get(name)) or name not in self.named:
                return adapter
            adapter = await self._read_again(self.named[name].record)
            self._by_name.put(name, adapter)
            return adapter

    async def resolve(self, requests: Sequence[LoRARequest | None]) -> list[Adapter | None]:
        """Returns the adapter of each request, as its files are now. Each is checked once."""
        found: dict[tuple[str, str], Adapter] = {}
        for request in filter(None, requests):
            if (key := (request.lora_name, request.lora_path)) not in found:
                found[key] = await self._resolve_one(request)
        return [found[each.lora_name, each.lora_path] if each else None for each in requests]

    async def list_ids(self) -> set[int]:
        """The ids of the `LoRARequest`s whose adapters are in memory."""
        return {self._origins[adapter].lora_id for adapter in self._by_request.alive.values()}

    async def remove_id(self, lora_id: int) -> bool:
        """Evicts the adapters of the `LoRARequest`s with this id, and returns whether any was."""
        alive = self._by_request.alive.items()
        keys = [key for key, adapter in alive if self._origins[adapter].lora_id == lora_id]
        for key in keys:
            self._by_request.drop(key)
        return bool(keys)

    def _lock(self, key: Hashable) -> asyncio.Lock:
        return self._locks.setdefault(key, asyncio.Lock())

    def _register(self, source: NamedAdapter, adapter: Adapter) -> None:
        self.named[source.name] = RegisteredAdapter(source, adapter.record)
        self._by_name.put(source.name, adapter)

    async def _resolve_one(self, request: LoRARequest) -> Adapter:
        name, path = key = request.lora_name, request.lora_path
        async with self._lock(key):
            adapter = None if request.load_inplace else self._by_request.get(key)
            stamp = await pool_for(0).run(lambda: _stamp_of(path))
            if adapter and stamp is None:  # a hub id, or files that were deleted after use
                stamp = self._origins[adapter].stamp
            if not adapter or stamp != self._origins[adapter].stamp:
                adapter = await self._read_in_thread(name, path)
            self._origins[adapter] = _RequestOrigin(request.lora_int_id, stamp)
            self._by_request.put(key, adapter)
            return adapter

    async def _read_again(self, record: AdapterRecord) -> Adapter:
        try:
            adapter = await self._read_in_thread(record.name, record.folder)
            if adapter.record.digest == record.digest:
                return adapter
            cause = f"The files of the adapter {record.name!r} in {record.folder} have changed."
        except ModelError as error:
            cause = str(error)
        raise UnavailableError(
            f"{cause} Its weights were evicted under --max-cpu-loras: restore the files, or load "
            "the adapter again."
        )

    async def _read_in_thread(self, name: str, path: str) -> Adapter:
        return await _READERS.run(lambda: self._read(name, path))

    def _read(self, name: str, path: str) -> Adapter:
        if self._spec is None:
            raise RequestError("lora_request needs enable_lora=True.", "lora_request")
        folder = None
        try:
            stamp = _stamp_of(folder := fetch_adapter(path, self._model))
            adapter = read_adapter(name, folder, self._checkpoint, self._spec)
            if _stamp_of(folder) != stamp:  # it may hold parts of two versions
                raise ModelError(f"The files in {folder} changed while they were read: try again.")
        except ModelError as error:
            is_missing = folder is None and _stamp_of(path) is None
            kind = AdapterNotFoundError if is_missing else ModelError
            raise kind(f"The adapter {name!r} cannot be loaded. {error}") from None
        return adapter


def _stamp_of(folder: str | Path) -> _FileStamp | None:
    """Returns the inode, size and times of each of an adapter's files, or None without a folder."""
    # Unlike pathlib's, these raise nothing for an unknown user or a name that is too long.
    if not os.path.isdir(folder := os.path.expanduser(folder)):  # noqa: PTH111, PTH112
        return None
    try:
        files = [Path(folder, name).stat() for name in (ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE)]
    except OSError:
        return []
    return [(each.st_ino, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for each in files]
