"""Tensors are read as the safetensors library reads them, at a cost linear in their number."""

import math
import random
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import llmkit
from benchmarks.loading import write_checkpoint
from llmkit.checkpoint.shapes import SHAPES
from llmkit.checkpoint.sharding import Axis, shard_of
from llmkit.checkpoint.spec import Checkpoint
from llmkit.errors import ModelError
from llmkit.kernels.reference import ReferenceKernels
from llmkit.models import load_model
from llmkit.models.loader import source as source_module
from llmkit.models.loader.source import SafetensorsSource
from tests.checkpoint.opening import opened

DTYPES = (
    torch.bfloat16,
    torch.float16,
    torch.float32,
    torch.float8_e4m3fn,
    torch.int32,
    torch.int64,
)
FOUR = Axis.whole(4)


def source_of(folder):
    weights = {path.name: "" for path in sorted(folder.iterdir())}
    spec = SHAPES["llama-3.1-8b"]
    return SafetensorsSource(
        Checkpoint(folder=str(folder), spec=spec, weights=weights, eos_token_ids=()), {}
    )


def load(folder, rank=0, ranks=1):
    checkpoint, kernels = opened(folder), ReferenceKernels(torch.device("cpu"))
    return load_model(checkpoint, kernels, shard_of(checkpoint.spec, rank, ranks))


@pytest.mark.parametrize("padding", [0, 1, 2, 4])
def test_any_part_of_any_tensor_is_what_the_library_reads(tmp_path, padding):
    """Padding the header leaves the tensors unaligned, as some writers do."""
    draw, path = random.Random(padding), tmp_path / "file"
    shapes = [[draw.randint(1, 40) for _ in range(draw.randint(1, 3))] for _ in range(30)]
    tensors = {
        f"w{index}": (torch.arange(math.prod(shape)) % 97).view(shape).to(draw.choice(DTYPES))
        for index, shape in enumerate(shapes)
    }
    save_file(tensors, path, metadata={"format": "pt", "shape": "no tensor's"})
    wanted, data = {name: w.clone() for name, w in load_file(path).items()}, path.read_bytes()
    length = int.from_bytes(data[:8], "little")
    header = data[8 : 8 + length] + b" " * padding
    path.write_bytes(len(header).to_bytes(8, "little") + header + data[8 + length :])

    source = source_of(tmp_path)
    for name, whole in wanted.items():
        axes = [Axis(size, range(*sorted(draw.sample(range(size + 1), 2)))) for size in whole.shape]
        got = source.read(name, *axes)
        assert (got.dtype, got.data_ptr() % got.itemsize) == (whole.dtype, 0)
        assert torch.equal(got.double(), whole[tuple(axis.part for axis in axes)].double())
    source.finish()


def test_a_header_is_parsed_once_for_all_its_tensors(tmp_path, monkeypatch):
    write_checkpoint(tmp_path, layers=2, experts=4, shards=3)
    parsed, read_header = [], source_module.read_header
    monkeypatch.setattr(
        source_module, "read_header", lambda path: parsed.append(path) or read_header(path)
    )
    load(tmp_path)
    assert parsed == sorted(tmp_path.glob("*.safetensors"))


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("grown", ["layers", "experts"])
def test_the_work_grows_linearly_with_the_tensors(tmp_path, grown, ranks):
    """It counts the lines that llmkit runs, on the host and in the last rank."""
    package = str(Path(llmkit.__file__).parent)

    def lines(size):
        write_checkpoint(tmp_path / str(size), **{"layers": 2, "experts": 2, grown: size})
        count, previous = 0, sys.gettrace()

        def trace(frame, event, argument):
            nonlocal count
            count += event == "line"
            return trace if frame.f_code.co_filename.startswith(package) else None

        sys.settrace(trace)
        try:
            load(tmp_path / str(size), ranks - 1, ranks)
        finally:
            sys.settrace(previous)
        return count

    lines(2)  # does what happens only once
    small, middle, large = lines(4), lines(12), lines(20)
    assert 0 < large - middle == pytest.approx(middle - small, rel=0.002)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_file_stays_mapped_after_a_read_or_a_load(tmp_path):
    def is_mapped():
        return str(tmp_path) in Path("/proc/self/maps").read_text()

    save_file({"w": torch.ones(4)}, tmp_path / "file")
    source = source_of(tmp_path)
    tensor = source.read("w", FOUR)
    assert is_mapped()
    del tensor
    assert not is_mapped()
    write_checkpoint(tmp_path / "model", layers=1, experts=2)
    model = load(tmp_path / "model")
    assert model.layers and not is_mapped()


def test_skipping_a_module_leaves_others_that_start_alike(tmp_path):
    save_file({f"experts.{n}.weight": torch.ones(4) for n in (1, 10)}, tmp_path / "file")
    source = source_of(tmp_path)
    source.skip_name("experts.1")
    with pytest.raises(ModelError, match=r"has 1 weights .* 'experts\.10\.weight'"):
        source.finish()


def test_a_weight_in_two_files_must_be_the_same_in_both(tmp_path):
    for index in range(2):
        save_file({"same": torch.ones(4), "w": torch.ones(4) * index}, tmp_path / f"file{index}")
    source = source_of(tmp_path)
    assert source.read("same", FOUR).tolist() == [1] * 4
    with pytest.raises(ModelError, match=r"'w' is in both .*file0 and .*file1"):
        source.read("w", FOUR)


def test_a_file_that_changes_during_the_load_is_named(tmp_path):
    save_file({"w": torch.ones(4)}, path := tmp_path / "file")
    source = source_of(tmp_path)
    save_file({"a": torch.zeros(4), "w": torch.ones(4)}, path)
    with pytest.raises(ModelError, match="file changed while it was loaded"):
        source.read("w", FOUR)
    path.unlink()
    with pytest.raises(ModelError, match="file cannot be read"):
        source.read("w", FOUR)


def test_a_worker_refuses_a_file_that_was_cut_after_the_host_checked_it(tmp_path):
    save_file({"w": torch.ones(4)}, path := tmp_path / "file")
    whole = path.read_bytes()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(ModelError, match="file is truncated or damaged"):
            source_of(tmp_path)
