"""The state of the fake GPUs: memory, streams, events and graph capture."""

import ctypes
import threading
import weakref
from contextlib import contextmanager

import torch

TOTAL_BYTES = 16 * 2**30
PINNED = "pinned"


class CudaMisuse(BaseException):
    """On a GPU this would be an error or a race. No `except Exception` in llmkit can hide it."""


def require(condition, complaint):
    if not condition:
        raise CudaMisuse(complaint)


def place_of(tensor):
    """A CUDA device, PINNED, or None for ordinary host memory."""
    return getattr(tensor.untyped_storage(), "fake_place", None)


def device_of(tensor):
    return place if isinstance(place := place_of(tensor), torch.device) else None


def tensor_at(holder, device):
    """What `torch.as_tensor` makes of an object with a `__cuda_array_interface__`."""
    interface = holder.__cuda_array_interface__
    (size,), (address, is_read_only) = interface["shape"], interface["data"]
    require(interface["typestr"] == "|u1" and not is_read_only, "PyTorch refuses this array")
    memory = (ctypes.c_char * size).from_address(address)
    memory.holder = holder
    tensor = torch.frombuffer(memory, dtype=torch.uint8)
    tensor.untyped_storage().fake_place = device
    return tensor


def map_tensors(function, value):
    if isinstance(value, torch.Tensor | _Address):
        return function(value)
    if isinstance(value, dict):
        return {key: map_tensors(function, each) for key, each in value.items()}
    if isinstance(value, list):
        return [map_tensors(function, each) for each in value]
    if isinstance(value, tuple) and not isinstance(value, torch.Size):
        return tuple(map_tensors(function, each) for each in value)
    return value


def tensors_in(value):
    found = []
    map_tensors(found.append, value)
    return found


class _Address:
    """A graph's reference to a tensor. Like a pointer, it does not keep the memory alive."""

    def __init__(self, tensor):
        self._storage, self._dtype = weakref.ref(tensor.untyped_storage()), tensor.dtype
        self._layout = (tensor.storage_offset(), tensor.shape, tensor.stride())

    def tensor(self):
        storage = self._storage()
        require(storage is not None, "a graph uses memory that was freed after its capture")
        return torch.empty(0, dtype=self._dtype, device="cpu").set_(storage, *self._layout)


class Queue:
    """A stream. Its work runs at once, but a copy completes only when the host waits for it."""

    def __init__(self):
        self.submitted = self.completed = 0
        self._endings = []

    def add(self, on_completion=None):
        self.submitted += 1
        if on_completion:
            self._endings.append((self.submitted, on_completion))

    def complete(self, position):
        self.completed = max(self.completed, position)
        while self._endings and self._endings[0][0] <= position:
            self._endings.pop(0)[1]()


class Capture:
    def __init__(self):
        self.calls, self.pool_memory = [], []


class _ThreadState(threading.local):
    device, queue, capture, bypassed = 0, None, None, False


class Gpus:
    def __init__(self, count, capability):
        self.count, self.capability = count, capability
        self.thread = _ThreadState()
        self.queues = [Queue() for _ in range(count)]  # each device's default stream comes first
        self.allocated, self.reserved = [0] * count, [0] * count
        self.external = [0] * count  # allocated from the driver, and not by PyTorch
        self.pinned_allocations = self.pinned_frees = self.replays = self.waits = 0
        self.lock = threading.RLock()  # Triton's interpreter is not thread-safe

    def resolve(self, device=None):
        device = torch.device("cuda", device) if isinstance(device, int) else device
        device = torch.device("cuda" if device is None else device)
        require(device.type == "cuda", f"expected a CUDA device, and got {device}")
        index = self.thread.device if device.index is None else device.index
        require(index < self.count, f"there is no {device}")
        return torch.device("cuda", index)

    @property
    def queue(self):
        return self.thread.queue or self.queues[self.thread.device]

    @contextmanager
    def bypass(self):
        """Within this context, tensors behave as the CPU tensors that they really are."""
        before, self.thread.bypassed = self.thread.bypassed, True
        try:
            yield
        finally:
            self.thread.bypassed = before

    def outside_capture(self, what):
        require(not self.thread.capture, f"{what} is not allowed during a graph capture")

    def wait(self, what, queue=None, position=None):
        self.outside_capture(what)
        self.waits += 1
        queue = queue or self.queue
        with self.bypass():
            queue.complete(queue.submitted if position is None else position)

    def synchronize(self, device=None):
        self.resolve(device)
        for queue in self.queues:
            self.wait("synchronize()", queue)

    def place(self, tensor, where):
        """Mark newly allocated memory as pinned, or as belonging to a device."""
        storage = tensor.untyped_storage()
        storage.fake_place = where
        if where == PINNED:
            self.outside_capture("allocating pinned memory")
            self.pinned_allocations += 1
            weakref.finalize(storage, self._free_pinned)
            return tensor
        self._count(where.index, storage.nbytes())
        weakref.finalize(storage, self._count, where.index, -storage.nbytes())
        if self.thread.capture:
            self.thread.capture.pool_memory.append(storage)
        return tensor

    def _free_pinned(self):
        self.pinned_frees += 1

    def _count(self, index, size):
        self.allocated[index] += size
        self.reserved[index] = max(self.reserved[index], self.allocated[index])

    def mem_get_info(self, device=None):
        index = self.resolve(device).index
        return TOTAL_BYTES - self.reserved[index] - self.external[index], TOTAL_BYTES

    def empty_cache(self):
        """Until this is called, PyTorch keeps freed memory for itself."""
        self.outside_capture("empty_cache()")
        self.reserved = list(self.allocated)

    def submit(self, function, *args, **kwargs):
        """Run device work now or, during a graph capture, only record it."""
        with self.bypass():
            if capture := self.thread.capture:
                capture.calls.append((function, map_tensors(_Address, (args, kwargs))))
                return
            with self.lock:
                function(*args, **kwargs)
            self.queue.add()

    def replay(self, capture):
        self.outside_capture("replaying a graph")
        self.replays += 1
        with self.bypass():
            for function, arguments in capture.calls:
                args, kwargs = map_tensors(_Address.tensor, arguments)
                self.submit(function, *args, **kwargs)
