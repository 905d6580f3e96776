"""Pipeline stages give exactly the logits of one worker, and fail and replay as one worker does."""

import signal

import pytest

from llmkit.checkpoint import open_checkpoint
from llmkit.checkpoint.footprint import parameter_count, token_bytes
from llmkit.checkpoint.sharding import shard_of
from llmkit.cli import main
from llmkit.config.engine import ModelConfig
from llmkit.engine.limits import Limits
from llmkit.engine.request import Request, TokenParams
from llmkit.errors import ConfigError
from tests.support.crashes import FAULTY_TOKEN, record_dump
from tests.support.families import build_family
from tests.support.rig import HANG_AFTER, JOBS, MARKERS, Rig, marked
from tests.support.simulation import Simulation

TWO = {"pipeline_parallel_size": 2, "spare_workers": False}


def test_two_stages_equal_one_through_a_kill(tiny_model, undisturbed):
    with Rig(tiny_model, max_num_batched_tokens=97, **TWO) as rig:
        rig.decode_a_little(streams := rig.submit(JOBS))
        rig.signal(0, signal.SIGKILL)
        assert rig.finish(streams) == undisturbed()
        assert [(each.kind, each.rank) for each in rig.new_incidents()] == [("crash", 0)]


@pytest.mark.parametrize("stages", [2, 3])
def test_each_stage_has_an_inflight_step_with_an_equal_share_of_requests(stages):
    sizes = {"num_blocks": 99, "block_size": 4, "max_model_len": 40, "max_seqs": 12}
    world = Simulation(Limits(**sizes, max_tokens=99, max_span=99, stages=stages), depth=stages)
    for index in range(12):
        world.outputs[str(index)] = []
        world.supervisor.add(Request(str(index), [1, 2], TokenParams(max_tokens=20)), 0)
    world.supervisor.pump(0)
    while len(world.steps) < 20:
        world.turn()
    assert [inflight.size.seqs for inflight in world.scheduler.inflight_steps] == [
        12 // stages
    ] * stages


def test_a_long_prompt_leaves_the_decodes_their_share():
    sizes = {"num_blocks": 999, "block_size": 4, "max_model_len": 999, "max_seqs": 2}
    world = Simulation(Limits(**sizes, max_tokens=99, max_span=8, stages=2))
    world.add(Request("long", [1] * 900, TokenParams(max_tokens=1)))
    world.add(Request("short", [2], TokenParams(max_tokens=99)))
    while len(world.steps) < 60:
        world.turn()
    assert len(world.outputs["short"]) > 25


def test_a_stage_holds_only_its_part(tiny_model):
    spec = open_checkpoint(ModelConfig(model=str(tiny_model))).spec
    for measure in (parameter_count, token_bytes):
        parts = [measure(spec, shard_of(spec, rank, 1, 2)) for rank in range(2)]
        assert parts == [measure(spec, shard_of(spec, 0, 1)) // 2] * 2


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"pipeline_parallel_size": 3}, "at most 2"),
        (TWO | {"inject_fault": "hang:rank=1,layer=0"}, "rank 1 has the layers from 1 to 1"),
        (TWO | {"spec_model": "the model"}, "needs one stage"),
    ],
)
def test_impossible_layouts_are_refused(tiny_model, options, said):
    options = {name: str(tiny_model) if v == "the model" else v for name, v in options.items()}
    with pytest.raises(ConfigError, match=said), Rig(tiny_model, **options):
        pass


@pytest.mark.full
@pytest.mark.parametrize("family", ["qwen2", "glm4_moe", "qwen3_5_moe"])
def test_stages_of_sharded_families(tmp_path, family):
    _, model = build_family(tmp_path, family)
    with Rig(model, tensor_parallel_size=2, spare_workers=False) as rig:
        wanted = rig.run(JOBS)
    with Rig(model, tensor_parallel_size=2, **TWO) as rig:
        assert rig.run(JOBS) == wanted


@pytest.mark.full
@pytest.mark.parametrize(("kind", "rank"), [("hang", 0), ("hang", 1), ("raise", 0), ("raise", 1)])
def test_the_failing_stage_is_named_and_the_faulty_request_is_isolated(
    tiny_model, undisturbed, kind, rank
):
    fault = f"{kind}:token={MARKERS[0]},rank={rank}"
    with Rig(tiny_model, inject_fault=fault, step_timeout=HANG_AFTER, **TWO) as rig:
        rig.decode_a_little(streams := rig.submit(JOBS[:2]))
        (faulty,) = rig.submit([marked(MARKERS[0])])
        assert rig.finish([*streams, faulty])[:2] == undisturbed()[:2]
        assert "makes the worker fail" in str(faulty.error)
        assert {incident.rank for incident in rig.new_incidents()} == {rank}


@pytest.mark.full
def test_a_dump_replays_on_two_stages_and_on_one(tiny_model, tmp_path, capsys):
    fault = f"segfault:token={FAULTY_TOKEN},rank=1"
    dump = str(record_dump(tiny_model, tmp_path, size=8, inject_fault=fault, **TWO))
    assert main(["replay", dump, "--trace"]) == 1
    assert "rank 1 died of SIGSEGV" in capsys.readouterr().out
    assert main(["replay", dump, "-pp", "1"]) == 2
    assert "or --inject-fault none" in capsys.readouterr().err
    assert main(["replay", dump, "-pp", "1", "--inject-fault", "none", "--json"]) == 0
    assert '"checksums_compared": 0' not in capsys.readouterr().out
