"""A program that was written against a release keeps working.

`released.txt` holds `current_surface` of every release. Lines are added to it, and never removed.
"""

from pathlib import Path

from tests.compatibility.surface import current_surface
from tests.support.servers import serve

RELEASED = set(Path(__file__).with_name("released.txt").read_text().splitlines())


def test_nothing_that_was_released_is_gone(tiny_model):
    flags = ("--enable-tokenizer-info-endpoint", "--num-gpu-blocks-override", 64)
    with serve(tiny_model, *flags, "--no-spare-workers") as server:
        assert sorted(RELEASED - current_surface(server)) == []
