"""Compiles kernels with Numba, and encodes each call's arguments as a flat C struct."""

import contextlib
import functools
import hashlib
import logging
import struct
import threading
import typing
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeVar

import numba
import numpy as np
from numba import types
from torch import Tensor

from llmkit.util.paths import cache_folder
from llmkit.util.progress_board import NO_LAYER

log = logging.getLogger(__name__)

F = TypeVar("F", bound=Callable[..., Any])

# The types of an argument struct's fields, beside int and float. Python passes a tensor for each,
# and the kernel sees a pointer.
FloatPointer = Annotated[Any, types.CPointer(types.float32)]
IntPointer = Annotated[Any, types.CPointer(types.int32)]
LongPointer = Annotated[Any, types.CPointer(types.int64)]
Address = Annotated[Any, types.int64]  # of weights or a cache, whose element type varies

# Casts for use in compiled code. Numba gives a bare constant its own type, and would compile the
# callee again for it.
int64 = typing.cast(Callable[[Any], int], np.int64)
float32 = typing.cast(Callable[[Any], float], np.float32)

_OPTIONS = {"error_model": "numpy", "_nrt": False}  # no exceptions, no allocation
_compiling = threading.Lock()  # Numba's cache folder is a global setting


def helper(function: F) -> F:
    """Compile a function that only other compiled functions call."""
    jit = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)
    return typing.cast(F, jit(function))


def inlined(function: F) -> F:
    """Declare a helper that Numba inlines, which avoids compiling its callees a second time."""
    return typing.cast(F, numba.njit(inline="always", **_OPTIONS)(function))


def always_inlined(function: F) -> F:
    """Declare a helper that LLVM inlines, and so specialises for any constant arguments."""
    jit = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True, **_OPTIONS)
    return typing.cast(F, jit(function))


def intrinsic(define: Callable[..., Any]) -> Callable[..., Any]:
    """Declare a function that is written in LLVM IR."""
    return typing.cast(Callable[..., Any], numba.extending.intrinsic(define))


@functools.cache
def source_digest() -> str:
    """Hash the kernels' sources, to name the folder of compiled code.

    Numba's own cache check misses an edit to a callee in another file.
    """
    here = Path(__file__).parent
    sources = [
        *sorted(here.glob("*.py")),
        here.parent / "codes.py",
        here.parent / "noise.py",
        here.parents[1] / "util" / "progress_board.py",
    ]
    content = b"".join(path.read_bytes() for path in sources) + numba.__version__.encode()
    return hashlib.sha256(content).hexdigest()[:16]


@functools.cache
def _cache_path() -> str | None:
    try:
        return str(cache_folder("kernels", source_digest()))
    except OSError as error:
        log.warning("Kernels are compiled at every start, as they cannot be kept: %s", error)
        return None


@contextlib.contextmanager
def _private_cache() -> Iterator[bool]:
    before, path = numba.config.CACHE_DIR, _cache_path()
    numba.config.CACHE_DIR = path or before
    try:
        yield path is not None
    finally:
        numba.config.CACHE_DIR = before


def compile_entry(function: Callable[..., None], *arguments: Any) -> Any:
    """Compile, or load from the cache, a C function that returns nothing."""
    signature = types.void(*arguments)
    with _compiling, _private_cache() as cache:
        try:
            return numba.cfunc(signature, cache=cache, **_OPTIONS)(function)
        except Exception:
            if not cache:
                raise
            # A damaged cache file or a full disk must only cost time, so compile again without the
            # cache. A real compilation error is raised again.
            return numba.cfunc(signature, **_OPTIONS)(function)


class Kernel:
    """A function of (pointer to its arguments, task index, scratch address), compiled on first use.

    The tasks of one call may run in any order.
    """

    common: typing.ClassVar[list["Kernel"]] = []

    def __init__(self, function: Callable[..., None], arguments: type) -> None:
        self._function, self._arguments = function, arguments
        self._layout = struct.Struct(_struct_format(arguments))

    @functools.cached_property
    def compiled(self) -> Any:
        pointer = types.CPointer(_numba_type(self._arguments))
        return compile_entry(self._function, pointer, types.int64, types.int64)

    def call(self, arguments: tuple[Any, ...], tasks: int, scratch_floats: int = 0) -> "Call":
        packed = self._layout.pack(*_flattened(arguments))
        return Call(self.compiled.address, packed, tasks, scratch_floats, arguments)


def _fields(kind: Any) -> list[Any]:
    """The types of a named tuple's fields, which may be named tuples too. Others have none."""
    is_tuple = isinstance(kind, type) and issubclass(kind, tuple)
    return list(typing.get_type_hints(kind, include_extras=True).values()) if is_tuple else []


def _struct_format(kind: Any) -> str:
    return "".join(map(_struct_format, _fields(kind))) or ("d" if kind is float else "q")


def _numba_type(kind: Any) -> Any:
    if fields := _fields(kind):
        return types.BaseTuple.from_types([_numba_type(field) for field in fields], kind)
    return {int: types.int64, float: types.float64}.get(kind) or kind.__metadata__[0]


def _flattened(arguments: tuple[Any, ...]) -> Iterator[Any]:
    for value in arguments:
        if isinstance(value, tuple):
            yield from _flattened(value)
        else:
            yield value.data_ptr() if isinstance(value, Tensor) else value


class Call(NamedTuple):
    """A kernel with its encoded arguments, ready to run on the thread pool."""

    address: int
    arguments: bytes
    tasks: int
    scratch_floats: int
    keep_alive: tuple[Any, ...]
    layer: int = NO_LAYER


def kernel(arguments: type, *, common: bool = True) -> Callable[[Callable[..., None]], Kernel]:
    """Declare a kernel that takes the named tuple `arguments`.

    Common kernels are compiled at start-up. The others are compiled at their first call, which is
    during the loading or warm-up of a model that needs them.
    """

    def declare(function: Callable[..., None]) -> Kernel:
        made = Kernel(function, arguments)
        if common:
            Kernel.common.append(made)
        return made

    return declare


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)
