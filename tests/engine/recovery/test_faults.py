"""Faults injected into real workers: which rank is named, and which requests fail."""

import re

import pytest

from llmkit.errors import EngineError, UnavailableError
from tests.support.rig import HANG_AFTER, JOBS, MARKERS, Rig, marked

SEGFAULT, RAISE, HANG, DEADLOCK, NAN, LEFT, RIGHT = MARKERS[:7]


def fail_once(rig, marker, expected):
    """Return the incident of a marked request, which is aborted so that it fails only once."""
    trigger, *others = rig.submit([marked(marker), *JOBS])
    rig.until(rig.has_new_incident)
    rig.engine.abort(trigger.id)
    assert rig.finish(others) == expected
    (incident,) = rig.new_incidents()
    return incident, [rank["report"] for rank in rig.manifest(incident)["ranks"]]


def check_only_the_marked_request_fails(rig, marker, expected):
    streams = rig.submit([*JOBS[:2], marked(marker), *JOBS[2:]])
    faulty = streams.pop(2)
    assert rig.finish([faulty, *streams])[1:] == expected
    incidents = rig.new_incidents()
    assert type(faulty.error) is EngineError
    assert faulty.error.incident_id in [incident.id for incident in incidents]
    assert faulty.error.incident_id in str(faulty.error)
    return faulty, incidents


class TestOneRank:
    @pytest.fixture(scope="class")
    @staticmethod
    def rig(tiny_model):
        faults = f"segfault:token={SEGFAULT},layer=1;nan:token={NAN};raise:token={LEFT}+{RIGHT}"
        with Rig(tiny_model, inject_fault=faults) as rig:
            yield rig

    def test_non_finite_values_fail_only_their_request(self, rig, undisturbed):
        pids = rig.pids
        faulty, (incident,) = check_only_the_marked_request_fails(rig, NAN, undisturbed())
        assert incident.kind == "non-finite"
        assert rig.pids == pids
        manifest = rig.manifest(incident)
        assert manifest["incident"]["request_ids"] == [faulty.id]
        assert faulty.id in [request["id"] for request in manifest["requests"]]
        assert rig.run(JOBS) == undisturbed()  # in blocks that now hold NaN

    def test_a_faulty_request_fails_alone(self, rig, undisturbed, caplog):
        _, incidents = check_only_the_marked_request_fails(rig, SEGFAULT, undisturbed())
        assert {i.cause for i in incidents} == {"rank 0 died of SIGSEGV (forward at layer 1)"}
        (rank,) = rig.manifest(incidents[0])["ranks"]
        assert "Segmentation fault" in rank["report"]["stack"]
        assert "faults.py" in rank["report"]["stack"]
        assert [bool(incident.conclusion) for incident in incidents] == [False, True]
        about_it = [line for line in caplog.messages if incidents[1].id in line]
        assert about_it[-1].endswith("fails alone. Its content is now refused.")
        assert "Repeated incidents" not in caplog.text

        pids, (retry,) = rig.pids, rig.submit([marked(SEGFAULT)])
        rig.finish([retry])
        assert (retry.error.incident_id, rig.pids) == (incidents[1].id, pids)

    @pytest.mark.full
    def test_a_faulty_pair_runs_apart(self, rig, undisturbed, caplog):
        pair = [marked(LEFT), marked(RIGHT)]
        alone = [rig.run([each])[0] for each in pair]
        assert rig.run([pair[0], JOBS[0], pair[1]]) == [alone[0], undisturbed()[0], alone[1]]
        assert rig.new_incidents()
        assert "fail only together" in caplog.text


class TestTwoRanks:
    @pytest.fixture(scope="class")
    @staticmethod
    def rig(tiny_model):
        faults = [
            f"segfault:token={SEGFAULT},rank=1",
            f"raise:token={RAISE},rank=1",
            f"hang:token={HANG},rank=1,layer=1",
            f"nan:token={NAN},rank=1",
            *(f"hang:token={DEADLOCK},rank={rank},at=collective" for rank in (0, 1)),
        ]
        options = {"tensor_parallel_size": 2, "step_timeout": HANG_AFTER}
        with Rig(tiny_model, inject_fault=";".join(faults), **options) as rig:
            yield rig

    @pytest.mark.full
    def test_non_finite_values_on_one_rank(self, rig, undisturbed):
        _, (incident,) = check_only_the_marked_request_fails(rig, NAN, undisturbed(2))
        assert (incident.kind, incident.rank) == ("non-finite", None)

    def test_an_exception_is_the_cause(self, rig, undisturbed):
        incident, reports = fail_once(rig, RAISE, undisturbed(2))
        assert (incident.kind, incident.rank) == ("crash", 1)
        assert "rank 1 raised InjectedFault (forward at layer 0)" in incident.cause
        assert "faults.py" in reports[1]["failure"]["traceback"]

    def test_the_late_rank_is_named(self, rig, undisturbed):
        incident, reports = fail_once(rig, HANG, undisturbed(2))
        assert (incident.kind, incident.rank) == ("hang", 1)
        assert "rank 1 hangs (forward at layer 1), and the others wait for it" in incident.cause
        assert "collectives.py" in reports[0]["stack"]
        assert "faults.py" in reports[1]["stack"]

    @pytest.mark.full
    def test_a_secondary_error_is_not_reported_as_the_cause(self, rig, undisturbed):
        incident, _ = fail_once(rig, SEGFAULT, undisturbed(2))
        assert incident.cause == "rank 1 died of SIGSEGV (forward at layer 0)"

    @pytest.mark.full
    def test_a_deadlock_names_no_rank(self, rig, undisturbed):
        incident, reports = fail_once(rig, DEADLOCK, undisturbed(2))
        assert (incident.kind, incident.rank) == ("hang", None)
        assert "cannot be told apart" in incident.cause
        assert all("faults.py" in report["stack"] for report in reports)


@pytest.mark.full
def test_crashes_that_no_request_explains_name_the_device(tiny_model, undisturbed, caplog):
    faults = ";".join(f"segfault:step={step}" for step in (20, 50, 80))
    with Rig(tiny_model, inject_fault=faults) as rig:
        assert rig.run(JOBS) == undisturbed()
    assert re.search(r"Repeated incidents on one device: .* cpu of rank 0", caplog.text)


@pytest.mark.full
def test_a_transient_nan_and_running_out_of_memory_fail_no_request(tiny_model, undisturbed, caplog):
    with Rig(tiny_model, inject_fault="nan:step=30;oom:rows=300") as rig:
        assert rig.run(JOBS) == undisturbed()
        out_of_memory, non_finite = rig.new_incidents()
    assert "MemoryError" in out_of_memory.cause
    assert non_finite.kind == "non-finite"
    assert "No request is blamed" in caplog.text


@pytest.mark.full
def test_a_crash_of_large_steps_fails_no_request(tiny_model, undisturbed, caplog):
    with Rig(tiny_model, inject_fault="segfault:rows=120") as rig:
        assert rig.run(JOBS) == undisturbed()
    assert "No request is blamed" in caplog.text


@pytest.mark.full
def test_past_the_blame_timeout_suspects_may_retry(tiny_model, undisturbed):
    # A spare worker could start, and clear one suspect, before the timeout is next checked.
    options = {"blame_timeout": 0.01, "spare_workers": False}
    with Rig(tiny_model, inject_fault=f"raise:token={RAISE}", **options) as rig:
        streams = rig.submit([marked(RAISE), JOBS[0]])
        rig.finish(streams)
        for stream in streams:
            assert isinstance(stream.error, UnavailableError)
            assert stream.error.incident_id in str(stream.error)
        assert rig.run(JOBS) == undisturbed()
