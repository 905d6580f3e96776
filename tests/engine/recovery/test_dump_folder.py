import errno
import os

import pytest

from llmkit.checkpoint.spec import Checkpoint
from llmkit.config.engine import DumpConfig
from llmkit.engine.recovery.dumps import folder as folder_module
from llmkit.engine.recovery.dumps.folder import DumpFolder
from llmkit.engine.recovery.dumps.format import Arrays, Dump, Manifest
from llmkit.engine.recovery.incident import Cause, Incident
from tests.engine.test_sizing import spec


def dump(number, signature):
    cause = Cause(kind="crash", rank=0, text=signature, signature=signature)
    manifest = Manifest(
        incident=Incident(id=f"20260101-000000-{number:06x}", time=0, cause=cause),
        config={},
        versions={},
        checkpoint=Checkpoint(folder="/m", spec=spec(), weights={}, eos_token_ids=()),
        ranks=[],
    )
    return Dump(manifest, Arrays())


def kept_after(path, causes, **limits):
    folder = DumpFolder(DumpConfig(dump_dir=str(path), **limits))
    for number, cause in enumerate(causes):
        saved = folder.save(dump(number, cause))
        if saved.exists():
            os.utime(saved, (number, number))
    return sorted(int(file.name[16:22], 16) for file in path.glob("2026*"))


@pytest.mark.parametrize(
    ("causes", "kept"), [("abbbbb", [0, 1, 5]), ("aaaab", [0, 3, 4]), ("abcd", [1, 2, 3])]
)
def test_the_first_dump_of_each_cause_outlives_its_repeats(tmp_path, causes, kept):
    (tmp_path / "minimal.llmdump").write_text("the user's own")
    assert kept_after(tmp_path, causes, max_dumps=3) == kept
    assert (tmp_path / "minimal.llmdump").exists()


def test_the_cap_on_bytes(tmp_path):
    size = DumpFolder(DumpConfig(dump_dir=str(tmp_path / "one"))).save(dump(0, "a")).stat().st_size
    assert kept_after(tmp_path / "many", "aaaaa", max_dump_bytes=int(size * 2.5)) == [0, 4]
    with pytest.raises(OSError, match="--max-dump-bytes"):
        kept_after(tmp_path / "none", "a", max_dump_bytes=10)


def test_a_full_disk_leaves_no_part_of_a_dump(tmp_path, monkeypatch):
    def write_half(dump, file):
        file.write(b"PK")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(folder_module, "write_dump", write_half)
    with pytest.raises(OSError, match="No space"):
        kept_after(tmp_path, "a")
    assert not list(tmp_path.iterdir())
