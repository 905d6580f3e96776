"""The choice of device, and the error when a GPU cannot be used."""

import logging

import pytest
import torch

from llmkit.config.engine import DeviceConfig
from llmkit.engine.padding import PaddingLog, pad, padded_sizes
from llmkit.engine.worker.device import choose_device, open_kernels
from llmkit.errors import ConfigError
from llmkit.util import nvidia
from llmkit.util.progress_board import ProgressBoard


@pytest.fixture
def unusable_gpu(tmp_path, monkeypatch):
    """Returns a function that sets the driver's version."""
    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr(nvidia, "_DEVICES", tmp_path)
    monkeypatch.setattr(nvidia, "_DRIVER", tmp_path / "version")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    line = "NVRM version: NVIDIA UNIX x86_64 Kernel Module  {}  Tue Mar 4 2025\nGCC version: 12.2.0"
    return lambda version: (tmp_path / "version").write_text(line.format(version))


@pytest.mark.parametrize(
    ("driver", "cuda", "remedy"),
    [
        ("580.65.06", None, "cu130 build"),
        ("570.124.06", "13.0", "cu128 build"),
        ("535.183.01", "13.0", "cu126 build"),
        ("470.256.02", "12.6", "Upgrade the driver"),
        ("580.65.06", "12.8", "They fit"),
    ],
)
def test_a_gpu_that_torch_cannot_use_stops_the_start(
    unusable_gpu, monkeypatch, driver, cuda, remedy
):
    unusable_gpu(driver)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    for device in ("auto", "cuda"):
        with pytest.raises(ConfigError, match=f"the driver is {driver}.*{remedy}.*--device cpu"):
            open_kernels(DeviceConfig(device=device), torch.float16, 0, 1, ProgressBoard())


def test_using_the_cpu_despite_a_gpu_needs_a_flag_or_warns(unusable_gpu, monkeypatch, caplog):
    assert choose_device(DeviceConfig(device="cpu")) == "cpu"
    assert choose_device(DeviceConfig(kernels="cpu")) == "cpu"
    assert not caplog.text
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert choose_device(DeviceConfig()) == "cpu"
    assert "hides every GPU" in caplog.text


def test_auto_picks_cuda(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert choose_device(DeviceConfig()) == "cuda"


def test_triton_on_a_cpu_needs_the_interpreter(device, monkeypatch):
    monkeypatch.setattr("llmkit.kernels.triton.interpreter.interpreting", lambda: False)
    with pytest.raises(ConfigError, match="TRITON_INTERPRET=1"):
        open_kernels(
            DeviceConfig(device="cpu", kernels="triton"), torch.float16, 0, 1, ProgressBoard()
        )


def test_padding_and_its_report(caplog):
    sizes = padded_sizes([1, 2, 4, 8, 16], 12)
    assert [pad(rows, sizes) for rows in (1, 3, 9, 12, 13)] == [1, 4, 12, 12, 13]
    with caplog.at_level(logging.INFO, "llmkit"):
        report = PaddingLog(sizes, now=0)
        for now, rows in enumerate([3, 3, 8, 40], start=7):
            report.count(rows, now)
        report.flush()
    wanted = "2 of 4 rows (25% padding), 1 of 8 rows (0% padding), 1 too large for a graph"
    assert caplog.messages == [f"CUDA graph steps: {wanted}"]
