import pytest

from llmkit.engine.messages import Failure
from llmkit.engine.recovery.diagnosis import diagnose, software_traceback
from llmkit.engine.recovery.incident import Exit, RankReport

SECONDARY = Failure(error="RuntimeError", message="Connection closed by peer", traceback="")


def rank(number, collectives=5, waits=True, **state):
    phase = "collective" if waits else "forward"
    return RankReport(
        rank=number, phase=phase, collectives=collectives, in_collective=waits, **state
    )


@pytest.mark.parametrize(
    ("exit", "outside"),
    [
        (Exit(signal="SIGSEGV"), False),
        (Exit(signal="SIGKILL"), True),
        (Exit(signal="SIGKILL", by_oom_killer=True), False),
        (Exit(code=3), False),
    ],
)
def test_an_exit_is_the_cause_even_if_a_secondary_error_came_first(exit, outside):
    cause = diagnose([rank(0, failure=SECONDARY), rank(1, exit=exit)])
    assert (cause.rank, cause.outside, cause.out_of_memory) == (1, outside, exit.by_oom_killer)


@pytest.mark.parametrize(
    ("reports", "named"),
    [
        ([rank(0), rank(1, 4, waits=False), rank(2)], 1),
        ([rank(0, 6), rank(1, 6), rank(2, 5)], 2),  # stuck in one that the others have left
        ([rank(0, waits=False, finished=True), rank(1, waits=False)], 1),
        ([rank(0), rank(1, stopped=True)], 1),
        ([rank(0), rank(1)], None),
        ([rank(0), rank(1, 4, waits=False), rank(2, 4, waits=False)], None),
    ],
)
def test_a_hang_names_the_rank_that_the_others_wait_for_or_none(reports, named):
    cause = diagnose(reports, 10)
    assert (cause.kind, cause.rank) == ("hang", named)
    assert ("cannot be told apart" in cause.text) == (named is None)


def raised(error, message, waits=False, **more):
    failure = Failure(error=error, message=message, traceback="frames\n", **more)
    return rank(0, waits=waits, failure=failure)


IMPORT_ERROR = 'Traceback (most recent call last):\n  File "x.py"\nImportError: no'


@pytest.mark.parametrize(
    ("report", "traceback"),
    [
        (raised("KeyError", "dtype"), "frames"),
        (raised("RuntimeError", "The size of tensor a (2) must match"), "frames"),
        (raised("TypeError", "CUDAGraph.replay() takes 1 positional argument"), "frames"),
        (raised("AttributeError", "no attribute 'ranks'", waits=True), "frames"),
        (raised("EngineError", "from the host's own checks", in_host=True), "frames"),
        (rank(0, exit=Exit(code=1), stderr=f"A warning\n{IMPORT_ERROR}\n"), IMPORT_ERROR),
        (raised("AcceleratorError", "CUDA error: uncorrectable ECC error encountered"), None),
        (raised("RuntimeError", "Triton Error [CUDA]: an illegal memory access"), None),
        (raised("RuntimeError", "Connection reset by peer", waits=True), None),
        (raised("DistBackendError", "NCCL communicator was aborted"), None),
        (raised("MemoryError", "", out_of_memory=True), None),
        (rank(0, exit=Exit(signal="SIGSEGV"), stderr=IMPORT_ERROR), None),
    ],
)
def test_python_errors_are_distinguished_from_possible_device_errors(report, traceback):
    assert software_traceback(diagnose([report]), [report]) == traceback


CUDA_ABORT = """terminate called after throwing an instance of 'c10::AcceleratorError'
  what():  CUDA error: an illegal memory access was encountered
Exception raised from record_stream at CachingHostAllocator.cpp:1 (most recent call first):
frame #0: c10::Error::Error"""


@pytest.mark.parametrize(
    ("exit", "stderr", "ending"),
    [
        (Exit(signal="SIGABRT"), CUDA_ABORT, "an illegal memory access was encountered"),
        (Exit(signal="SIGSEGV"), "An old warning", "died of SIGSEGV (collective)"),
        (Exit(signal="SIGKILL"), CUDA_ABORT, "by SIGKILL (collective)"),
        (Exit(code=2), "A warning\nThe reason\n", "status 2 (collective): The reason"),
    ],
)
def test_the_cause_of_an_exit_has_the_reason_from_stderr(exit, stderr, ending):
    assert diagnose([rank(0, exit=exit, stderr=stderr)]).text.endswith(ending)
