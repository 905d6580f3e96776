"""A strict fake of CUDA, under which llmkit's GPU code runs on a CPU.

Tensors live in host memory but report that they are on a GPU, and Triton's interpreter runs the
kernels. Every call must fit the installed PyTorch's own signature. A use that would fail or race on
a GPU raises `CudaMisuse`. The fake does not model speed, rounding, or the order between streams.
"""

import contextlib
import functools
import inspect
import os
import threading
import types
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist

from tests.gpu.fake_cuda.api import cuda_api
from tests.gpu.fake_cuda.runtime import PINNED, Gpus, device_of, place_of, require, tensors_in
from tests.gpu.fake_cuda.tensors import CudaTensors

SHARED_BYTES = 227 * 2**10
_SELF_TEST_PIECES = (2, 1)  # the interpreter would take minutes for the real ones


def checked(real, fake):
    """Wrap `fake`, and the methods of a class, to refuse any arguments that `real` refuses."""
    signature = inspect.signature(real)
    if not inspect.isclass(fake):

        @functools.wraps(fake)
        def call(*args, **kwargs):
            signature.bind(*args, **kwargs)
            return fake(*args, **kwargs)

        return call

    def initialize(self, *args, **kwargs):
        signature.bind(*args, **kwargs)
        fake.__init__(self, *args, **kwargs)

    public = {name: each for name, each in vars(fake).items() if not name.startswith("_")}
    methods = {name: checked(getattr(real, name), each) for name, each in public.items()}
    return type(fake.__name__, (fake,), methods | {"__init__": initialize})


def _torch_patches(gpus, mode):
    for name, fake in cuda_api(gpus).items():
        yield patch.object(torch.cuda, name, checked(getattr(torch.cuda, name), fake))
    synchronize = checked(torch.accelerator.synchronize, gpus.synchronize)
    yield patch.object(torch.accelerator, "synchronize", synchronize)

    class Generator(torch.Generator):
        device = None

        def __new__(cls, device="cpu"):
            generator = super().__new__(cls)
            generator.device = torch.device(device)
            return generator

    yield patch.object(torch, "Generator", Generator)

    run = threading.Thread.run

    def run_in_mode(thread):  # a mode belongs to one thread
        with mode:
            run(thread)

    yield patch.object(threading.Thread, "run", run_in_mode)


def _triton_patches(gpus):
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime.interpreter import InterpretedFunction

    from llmkit.kernels.triton.interpreter import InterpretingLauncher, interpreting
    from llmkit.kernels.triton.launch import Hardware
    from llmkit.util.progress_board import ProgressBoard

    assert interpreting(), "the fake CUDA needs TRITON_INTERPRET=1"
    InterpretingLauncher(Hardware(), ProgressBoard())  # it patches the interpreter
    interpret, compiled = InterpretedFunction.run, set()

    def launch(kernel, *args, **options):
        """Run a kernel, and return a key that identifies its compiled variant."""
        with gpus.bypass():
            for tensor in tensors_in((args, options)):
                reachable = not tensor.numel() or place_of(tensor) in (gpus.resolve(), PINNED)
                require(reachable, f"{kernel.__name__} got a tensor that its device cannot reach")
            kinds = tuple(getattr(each, "dtype", each is None) for each in args)
        constants = tuple(value for name, value in options.items() if name.isupper())
        if (variant := (kernel, kinds, constants)) not in compiled:
            gpus.outside_capture(f"compiling {kernel.__name__}")
            compiled.add(variant)
        gpus.submit(functools.partial(run_quietly, kernel), *args, **options)
        return variant

    def run_quietly(kernel, *args, **options):
        with np.errstate(all="ignore"):  # a GPU does not warn of lanes that are masked away
            interpret(kernel, *args, **options)

    def get_device_properties(index, /):
        require(isinstance(index, int), "Triton's driver takes the index of a device")
        return {"max_shared_mem": SHARED_BYTES, "multiprocessor_count": 2}

    driver = types.SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        utils=types.SimpleNamespace(get_device_properties=get_device_properties),
    )
    yield patch.object(InterpretedFunction, "run", launch)
    yield patch.object(type(triton.runtime.driver), "active", driver)
    for module in ("llmkit.kernels.triton", "llmkit.kernels.triton.interpreter"):
        yield patch(f"{module}.interpreting", lambda: False)


def _nccl_patches(gpus):
    """Check NCCL's rules on each collective, and run it on Gloo."""
    from llmkit.kernels import collectives

    initialize = dist.init_process_group

    def init_process_group(backend, device_id=None, **options):
        if backend == "nccl":
            require(device_id == gpus.resolve(), "NCCL needs the rank's current device")
        initialize("gloo" if backend == "nccl" else backend, **options)

    def on_the_device(real):
        def collective(*args, **kwargs):
            with gpus.bypass():
                for tensor in tensors_in(args):
                    require(device_of(tensor) == gpus.resolve(), "NCCL needs the device's tensors")
                    require(tensor.is_contiguous(), "NCCL needs contiguous tensors")
            gpus.submit(real, *args, **kwargs)

        return checked(real, collective)

    yield patch.object(dist, "init_process_group", checked(initialize, init_process_group))
    for name in ("all_reduce", "all_to_all_single", "send", "recv"):
        yield patch.object(dist, name, on_the_device(getattr(dist, name)))
    yield patch.object(collectives, "_gather_into", on_the_device(collectives._gather_into))


def _driver_patches(gpus):
    from cuda.bindings import driver

    from tests.gpu.fake_cuda.driver import VirtualMemory

    memory = VirtualMemory(gpus)
    for name in filter(lambda name: name.startswith("cu"), vars(VirtualMemory)):
        yield patch.object(driver, name, checked(getattr(driver, name), getattr(memory, name)))


def _llmkit_patches():
    from llmkit.engine.worker import selftest, staging
    from llmkit.engine.worker.timing.clocks import CudaClock

    yield patch.object(selftest.replace_failing_kernels, "__defaults__", (_SELF_TEST_PIECES, None))
    yield patch.multiple(CudaClock, _BYTES=2**12, _SIDE=16)
    yield patch.object(staging, "_pinned", staging.PinnedBuffers())


@contextlib.contextmanager
def fake_gpus(count=4, capability=(9, 0)):
    gpus = Gpus(count, capability)
    mode = CudaTensors(gpus)
    patches = [*_triton_patches(gpus), *_nccl_patches(gpus), *_driver_patches(gpus)]
    patches += _llmkit_patches()
    with contextlib.ExitStack() as stack:
        for each in (*patches, *_torch_patches(gpus, mode), mode):
            stack.enter_context(each)
        yield gpus


def worker_environment():
    """Environment variables that make llmkit's worker processes use the fake CUDA too."""
    here = Path(__file__).parent
    paths = filter(None, [str(here / "site"), str(here.parents[2]), os.environ.get("PYTHONPATH")])
    return {"PYTHONPATH": os.pathsep.join(paths), "TRITON_INTERPRET": "1"}
