"""The failed step is read in each format that vLLM has printed it in."""

import pytest
from msgspec.structs import astuple

from llmkit.replay.logs.step import read_step
from tests.replay.logs.samples import COLUMNS, STEP, death, say, scheduler_output, step

ONE_EACH = (
    "[CachedRequestData(req_id='cmpl-a-0', resumed_from_preemption=false, new_token_ids=[5], "
    "new_block_ids=[[]], num_computed_tokens=31), CachedRequestData(req_id='cmpl-b-0', "
    "resumed_from_preemption=false, new_token_ids=[6], new_block_ids=[[7]], "
    "num_computed_tokens=48)]"
)
LENGTHS_ONLY = (
    "CachedRequestData(req_ids=['cmpl-a-0', 'cmpl-b-0'],resumed_req_ids=set(),"
    "new_token_ids_lens=[],all_token_ids_lens={'cmpl-a-0': 32},new_block_ids=[None, ([7],)],"
    "num_computed_tokens=[31, 48],num_output_tokens=[4, 5])"
)


@pytest.mark.parametrize("cached", [ONE_EACH, COLUMNS, LENGTHS_ONLY], ids=["0.9", "0.10", "0.16"])
def test_the_format_of_each_vllm_version_is_read(read, cached):
    [crash] = read(step(9, cached) + death(9, "KeyError: 3"))
    assert (list(map(astuple, crash.requests)), crash.notes) == (STEP, [])


def test_a_step_on_a_line_of_its_own(read):
    log = say(None, 9, f"Dumping scheduler output for model execution:\n{scheduler_output()}")
    assert list(map(astuple, read(log)[0].requests)) == STEP


@pytest.mark.parametrize("joint", ["\n", "2026-05-06T17:00:00.123456789Z "])
def test_a_step_that_docker_split(read, joint):
    log = step(9).replace("[31, 48]", f"[31, 4{joint}8]")
    assert list(map(astuple, read(log)[0].requests)) == STEP


def test_a_step_cut_anywhere_says_so_and_has_no_wrong_context():
    text = scheduler_output()
    for length in range(text.index(", finished_req_ids")):
        requests, [note] = read_step(text[:length])
        assert "cut short" in note
        assert {(r.id, r.computed_tokens) for r in requests} <= {row[:2] for row in STEP}
        assert "estimates" in note or set(map(astuple, requests)) <= set(STEP)
