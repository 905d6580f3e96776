"""Copies KV blocks and recurrent states to and from the device, concurrently with the steps.

The host never asks to copy an entry that an in-flight step writes, and no step reads an entry
before its copy has arrived. So copies need no ordering with steps. They run on their own thread
and, on a GPU, on their own stream.
"""

import contextlib
import socket
import threading
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from llmkit.engine.limits import Limits
from llmkit.engine.messages import CopyRequest
from llmkit.engine.wire import MessageDecoder, receive_frame, receive_into
from llmkit.engine.worker.staging import Fence
from llmkit.kernels.interface import Kernels
from llmkit.kernels.operands import States
from llmkit.models.caches import CacheTensors


class CacheEntries:
    """Reads and writes cache entries. Entry i is the bytes of every tensor at first index i."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = tensors
        self._sizes = [each.shape[1:].numel() * each.element_size() for each in tensors]
        self.entry_bytes = sum(self._sizes)

    def read(self, places: Tensor) -> Tensor:
        parts = [each.index_select(0, places).flatten(1) for each in self._tensors]
        return torch.cat([part.view(torch.uint8) for part in parts], dim=1)

    def write(self, places: Tensor, entries: Tensor) -> None:
        for each, part in zip(self._tensors, entries.split(self._sizes, dim=1), strict=True):
            each.index_copy_(0, places, part.view(each.dtype).unflatten(1, each.shape[1:]))


class KVCopier:
    """Serves the host's requests to copy KV blocks and state snapshots, on its own thread."""

    def __init__(
        self,
        kernels: Kernels,
        cache: CacheTensors,
        limits: Limits,
        on_import: Callable[[Sequence[int]], None],
    ) -> None:
        """`on_import` gets the ids of the blocks that are about to be overwritten."""
        self._device, self._on_import = kernels.device, on_import
        self._buffers: list[Tensor] = []  # the last is the largest
        self.blocks = CacheEntries(cache.block_views)
        recurrent = [each for each in cache.layers if isinstance(each, States)]
        states = [part for each in recurrent for part in each.tensors]
        self.states = CacheEntries([each[limits.first_snapshot :] for each in states])

    def start(self, connection: socket.socket, on_error: Callable[[Exception], None]) -> None:
        def run() -> None:
            try:
                with torch.inference_mode(), self._own_stream():
                    self._serve(connection)
            except ConnectionError:
                pass  # the host has closed the socket, but may still inspect this worker
            except Exception as error:
                on_error(error)

        threading.Thread(target=run, name="cache copies", daemon=True).start()

    def _own_stream(self) -> contextlib.AbstractContextManager[object]:
        if self._device.type != "cuda":
            return contextlib.nullcontext()
        torch.cuda.set_device(self._device)
        return torch.cuda.stream(torch.cuda.Stream())

    def _host_buffer(self, count: int, entry_bytes: int) -> Tensor:
        """Return memory for one copy. On a GPU it is pinned, and so is never freed."""
        size = count * entry_bytes
        if not self._buffers or len(self._buffers[-1]) < size:
            room, pinned = 1 << (size - 1).bit_length(), self._device.type == "cuda"
            self._buffers.append(torch.empty(room, dtype=torch.uint8, pin_memory=pinned))
        return self._buffers[-1][:size].view(count, entry_bytes)

    def _serve(self, connection: socket.socket) -> None:
        connection.setblocking(True)
        decode: MessageDecoder[CopyRequest] = MessageDecoder(CopyRequest)
        while True:
            command = decode(receive_frame(connection))
            if torch.get_num_threads() > 1:
                torch.set_num_threads(1)  # for this thread only, to leave the cores to the steps
            target = self.blocks if command.part == "block" else self.states
            places = torch.tensor(command.places, device=self._device)
            entries = self._host_buffer(len(places), target.entry_bytes)
            if not command.to_worker:
                entries.copy_(target.read(places), non_blocking=True)
                Fence(self._device).wait()
                connection.sendall(entries.numpy().data.cast("B"))
                continue
            receive_into(connection, entries.numpy().data.cast("B"))
            if command.part == "block":
                self._on_import(command.places)
            target.write(places, entries.to(self._device, non_blocking=True))
            Fence(self._device).wait()
            connection.sendall(b"\0")
