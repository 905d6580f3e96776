"""The fake CUDA refuses what a GPU would refuse."""

import ast
from pathlib import Path

import pytest
import torch

from tests.gpu.fake_cuda import checked
from tests.gpu.fake_cuda.runtime import CudaMisuse


def on_gpu():
    return torch.ones(4, device="cuda")


def pinned():
    return torch.zeros(4, pin_memory=True)


def capture(calls):
    from llmkit.kernels.triton.graphs import Graphs

    return Graphs().capture(calls)


def rewrite_during_an_upload():
    on_gpu().copy_(host := pinned(), non_blocking=True)
    host.fill_(1)
    torch.cuda.synchronize()


def replay_after_a_free():
    tensors = [on_gpu()]
    replay = capture(lambda: tensors[0].add_(1))
    tensors.clear()
    replay()


def time_without_timing():
    (event := torch.cuda.Event()).record()
    event.synchronize()
    event.elapsed_time(event)


def launch_on_host_memory():
    from llmkit.kernels.triton import TritonKernels

    TritonKernels(torch.device("cuda:0"), torch.float32).silu_mul(
        torch.ones(1, 2), on_gpu()[None, :1]
    )


MISUSES = {
    "mixes a CPU tensor": lambda: on_gpu() + torch.ones(4),
    "mixes the devices": lambda: on_gpu() + torch.ones(4, device="cuda:1"),
    "NumPy cannot read": lambda: on_gpu().numpy(),
    "indexes a CPU tensor": lambda: torch.ones(4)[on_gpu().long()],
    "generator is not for": lambda: on_gpu().uniform_(generator=torch.Generator()),
    "queried before it was recorded": lambda: torch.cuda.Event().query(),
    "enable_timing": time_without_timing,
    "item is not allowed": lambda: capture(on_gpu()[0].item),
    "synchronize.* is not allowed": lambda: capture(torch.cuda.synchronize),
    "host and the device is not allowed": lambda: capture(on_gpu().cpu),
    "pinned memory is not allowed": lambda: capture(pinned),
    "replayed before its capture": lambda: torch.cuda.CUDAGraph().replay(),
    "freed after its capture": replay_after_a_free,
    "rewritten while a copy": rewrite_during_an_upload,
    "cannot reach": launch_on_host_memory,
}


@pytest.mark.parametrize("said", MISUSES)
def test_a_misuse_is_refused(gpus, said):
    with pytest.raises(CudaMisuse, match=said):
        MISUSES[said]()


def test_a_download_arrives_only_when_the_host_has_waited(gpus):
    host = pinned().copy_(on_gpu(), non_blocking=True)
    (event := torch.cuda.Event()).record()
    assert not event.query()
    assert host.tolist() != [1] * 4
    event.synchronize()
    assert host.tolist() == [1] * 4


def test_a_capture_runs_nothing_and_a_replay_reads_new_values(gpus):
    x, total = on_gpu(), on_gpu()
    replay = capture(lambda: total.add_(x * 2))
    assert total.tolist() == [1] * 4
    x.fill_(3)
    replay()
    assert total.tolist() == [7] * 4


def test_names_and_arguments_are_checked_against_pytorch():
    with pytest.raises(TypeError, match="devise"):
        checked(torch.cuda.mem_get_info, lambda **_: None)(devise=0)
    with pytest.raises(AttributeError, match="recrod"):
        checked(torch.cuda.Event, type("Event", (), {"recrod": lambda self: None}))


def test_the_properties_are_those_that_pytorch_and_triton_declare(gpus):
    import triton

    stubs = (Path(torch.__file__).parent / "_C" / "__init__.pyi").read_text()
    declared = stubs[stubs.index("class _CudaDeviceProperties") :].partition("\n\n")[0]
    fields = {field.target.id for field in ast.parse(declared).body[0].body}
    assert set(vars(torch.cuda.get_device_properties(0))) <= fields
    source = (Path(triton.__file__).parent / "backends" / "nvidia" / "driver.c").read_text()
    assert all(
        f'"{key}"' in source for key in triton.runtime.driver.active.utils.get_device_properties(0)
    )
