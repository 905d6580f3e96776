"""A file is replaced whole, or not at all."""

import stat

import pytest

from llmkit.util.atomic import atomic_write


@pytest.mark.parametrize("durable", [False, True])
def test_the_file_is_replaced_only_at_the_end(tmp_path, durable):
    (path := tmp_path / "file").write_bytes(b"old")
    with atomic_write(path, mode=0o600, durable=durable) as file:
        file.write(b"new")
        file.flush()
        assert path.read_bytes() == b"old"
    assert path.read_bytes() == b"new" and stat.S_IMODE(path.stat().st_mode) == 0o600
    assert list(tmp_path.iterdir()) == [path]


def test_an_interrupt_keeps_the_old_file_and_leaves_no_other(tmp_path):
    (path := tmp_path / "file").write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), atomic_write(path) as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert path.read_bytes() == b"old" and list(tmp_path.iterdir()) == [path]
