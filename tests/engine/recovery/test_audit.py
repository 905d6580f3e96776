"""Audits find wrong numbers that cause no crash, and say which run and device were wrong."""

import re
from signal import SIGKILL

import pytest

from llmkit.cli import main
from llmkit.engine.launcher import WorkerLauncher
from llmkit.errors import ConfigError
from tests.support.families import build_family
from tests.support.rig import JOBS, Rig, job
from tests.support.servers import serve, wait_until

ONE = job(list(range(10, 50)), max_tokens=10, temperature=1.0, seed=1, logprobs=0)
full = pytest.mark.full


def auditing(model, **options):
    return Rig(model, **{"audit_rate": 1, "spare_workers": False} | options)


def results(rig, count):
    rig.until(lambda: rig.engine.auditor.results.total() == count)
    return {name: number for name, number in rig.engine.auditor.results.items() if number}


def test_sound_runs_agree_even_through_a_kill(tiny_model, undisturbed):
    with auditing(tiny_model) as rig:
        assert rig.run(JOBS) == undisturbed()
        rig.signal(0, SIGKILL)  # the last audits are still open
        assert results(rig, 4) == {"equal": 4}
        assert [incident.kind for incident in rig.new_incidents()] == ["crash"]
        assert rig.counters.prompt_tokens == sum(len(prompt) for prompt, _ in JOBS)

        rig.decode_a_little(streams := rig.submit(JOBS[:1]))
        rig.engine.abort(streams[0].id)
        assert results(rig, 5) == {"equal": 5}


@full
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_5_moe", {}),
        ("qwen2", {"pipeline_parallel_size": 2}),
        ("llama", {"tensor_parallel_size": 2, "speculative_config": {"method": "ngram"}}),
    ],
    ids=str,
)
def test_sound_runs_agree_in_other_layouts(tmp_path, family, options):
    with auditing(build_family(tmp_path, family)[1], **options) as rig:
        for _ in range(2):
            rig.run(JOBS, "salt")
        assert results(rig, 8) == {"equal": 8}


def test_a_flipped_bit_is_found_dumped_and_not_left_in_the_prefix_cache(tiny_model, capsys):
    with auditing(tiny_model, inject_fault="bit-flip:step=0") as rig:
        wrong = rig.finish(streams := rig.submit([ONE], "salt"))
        assert results(rig, 1) == {"different": 1}
        (incident,) = rig.new_incidents()
        assert rig.manifest(incident)["incident"]["request_ids"] == [streams[0].id]
        assert rig.run([ONE], "salt") == rig.run([ONE]) != wrong
    assert incident.kind == "diverged"
    assert re.search(r"39 on.* client's result was wrong. Check cpu of rank 0 on", incident.cause)
    main(["replay", incident.dump, "--inject-fault", "none"])
    assert "diverged" in capsys.readouterr().out.lower()


@full
def test_a_wrong_audit_is_outvoted(tiny_model):
    with auditing(tiny_model, inject_fault="bit-flip:step=10") as rig:
        rig.run([ONE])
        assert results(rig, 1) == {"different": 1}
        (incident,) = rig.new_incidents()
    assert "the audit was wrong, and the client's result was right" in incident.cause


@full
def test_an_audit_runs_on_another_replica(tiny_model):
    with auditing(tiny_model, data_parallel_size=2) as rig:
        rig.run([ONE])
        assert results(rig, 1) == {"equal": 1}
        assert [len(each.recorder.history) for each in rig.engine.replicas] == [10, 1]


@full
def test_a_request_that_ran_on_two_kinds_of_hardware_is_skipped(tiny_model, monkeypatch):
    with auditing(tiny_model) as rig:
        rig.decode_a_little(streams := rig.submit(JOBS[:1]))
        monkeypatch.setattr(WorkerLauncher, "hash_root", b"other hardware")
        rig.signal(0, SIGKILL)
        rig.finish(streams)
        assert results(rig, 1) == {"skipped": 1}


def test_damaged_weights_are_found_and_loaded_again(tiny_model):
    with auditing(tiny_model, inject_fault="bit-flip:step=0,at=weights", spare_workers=True) as rig:
        wrong = rig.run([ONE], "salt")
        assert results(rig, 1) == {"different": 1}
        damage, mismatch = rig.new_incidents()
        assert rig.run([ONE], "salt") != wrong
        assert results(rig, 2) == {"different": 1, "equal": 1}
    assert "weights in the memory of cpu have changed" in damage.cause
    assert "the client's result was wrong" in mismatch.cause


@full
def test_audits_are_refused_without_batch_invariance(tiny_model):
    with pytest.raises(ConfigError, match="Drop --audit-rate"):
        auditing(tiny_model, deterministic=False).__enter__()


@full
def test_a_server_audits_its_share_and_counts_it(tiny_model):
    flags = ("--audit-rate", 0.5, "--num-gpu-blocks-override", 512, "--no-spare-workers")
    with serve(tiny_model, *flags) as server:
        server.client.completions.create(model="", prompt=[[5, 6]] * 200, max_tokens=2)
        wait_until(lambda: server.metrics()["llmkit:audits_total equal"] > 50, "the audits")
        server.wait_until_idle()
        metrics = server.metrics()
        server.stop()
        assert re.search(r"Audits: \d+ equal, 0 different, 0 skipped", server.log)
    assert metrics["llmkit:audits_total equal"] < 150
    assert metrics["vllm:generation_tokens_total"] <= metrics["vllm:prompt_tokens_total"] == 400
