"""These tests run under Triton's interpreter, and with `--gpu` on a real device."""

import gc
import subprocess
import sys

import pytest
import torch

from llmkit.kernels.reference import ReferenceKernels
from tests.gpu.compiler_process import OLDEST_TRITON
from tests.gpu.fake_cuda import fake_gpus
from tests.support.checkpoints import build_checkpoint


@pytest.fixture(scope="session")
def device(pytestconfig):
    pytest.importorskip("triton")
    return torch.device("cuda:0" if pytestconfig.getoption("--gpu") else "cpu")


@pytest.fixture(scope="session")
def triton_in(device):
    """A function that makes new Triton kernels for a dtype."""
    from llmkit.kernels.triton import TritonKernels

    return lambda dtype=torch.float32, **options: TritonKernels(device, dtype, **options)


@pytest.fixture(scope="session")
def reference(device):
    return ReferenceKernels(device)


@pytest.fixture
def gpus(device):
    """Fake GPUs, for the duration of one test."""
    if device.type == "cuda":
        pytest.skip("the fake CUDA needs Triton's interpreter")
    with fake_gpus() as gpus:
        yield gpus
        gc.collect()  # a shared region calls the driver when it is freed


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A model even smaller than usual: the interpreter takes 0.1 s for a tile of attention."""
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 3, "num_key_value_heads": 1}
    return build_checkpoint(tmp_path_factory.mktemp("tinier"), hidden_size=60, **sizes)


@pytest.fixture(scope="session")
def oldest_triton(tmp_path_factory):
    folder = tmp_path_factory.mktemp("triton")
    install = ["install", "-q", "--no-deps", "--target", folder, f"triton=={OLDEST_TRITON}.*"]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    return str(folder)
