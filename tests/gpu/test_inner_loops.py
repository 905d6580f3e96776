"""The instructions in the inner loop of each hot kernel, compiled with no GPU."""

import json
import re
from pathlib import Path

import pytest

from tests.gpu.compiler_process import run_compiler

RECORDED = json.loads(Path(__file__).with_name("inner_loops.json").read_text())
# Triton 3.6 adds some 40 instructions of its own to a 4-bit step on these GPUs.
OVER_TWICE = {f"Triton 3.6.0, sm_{capability}" for capability in (80, 89, 90)}


@pytest.mark.full
@pytest.mark.parametrize("capability", [80, 89, 90, 100])
@pytest.mark.parametrize("oldest", [False, True], ids=["installed", "oldest"])
def test_no_inner_loop_has_grown(device, request, capability, oldest):
    """After a change that is worth its instructions, copy the new counts into the file."""
    path = request.getfixturevalue("oldest_triton") if oldest else ""
    ((target, loops),) = run_compiler("inner_loops", [capability], path)[0].items()
    if not (recorded := RECORDED.get(target)):
        pytest.skip(f"nothing is recorded for {target}")
    assert loops.keys() == recorded.keys()
    assert all(count <= recorded[name] for name, count in loops.items()), loops


def for_each_input(loops, kind):
    """The instructions of one type's loops for each input along K, by the rows of the tile."""
    tiles = ((re.fullmatch(rf"{kind} (\d+)x\d+x(\d+)", name), n) for name, n in loops.items())
    return {tile[1]: count / int(tile[2]) for tile, count in tiles if tile}


@pytest.mark.parametrize("target", sorted(RECORDED.keys() - OVER_TWICE))
def test_a_4_bit_step_takes_at_most_twice_the_instructions_of_a_bfloat16_step(target):
    dense, packed = (for_each_input(RECORDED[target], kind) for kind in ("bfloat16", "int4"))
    assert len(dense) == 3
    assert all(packed[rows] <= 2 * count for rows, count in dense.items()), (dense, packed)
