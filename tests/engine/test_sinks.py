"""A callback that raises while output is emitted fails only its own request."""

import pytest

from llmkit.engine.request import Request
from llmkit.errors import EngineError, UnavailableError
from tests.support.rig import JOBS, Rig, Stream


@pytest.fixture(scope="module")
def rig(tiny_model):
    with Rig(tiny_model, spare_workers=False) as running:
        yield running


def submit_failing(rig, fails):
    """Submit a request whose sink raises for each output for which `fails` is true."""
    stream = Stream("failing")

    def sink(output):
        if fails(output):
            raise ValueError("private text")
        stream.outputs.append(output)

    rig.engine.submit([Request(stream.id, *JOBS[0])], sink)
    return stream


@pytest.mark.parametrize("field", ["token_id", "finish_reason"])
def test_its_own_request_gets_an_error_and_the_others_go_on(rig, undisturbed, field, caplog):
    failing = submit_failing(rig, lambda output: getattr(output, field) is not None)
    assert rig.run(JOBS) == undisturbed()
    assert type(failing.error) is EngineError and "private" not in str(failing.error)
    assert len(failing.outputs) == (1 if field == "token_id" else JOBS[0][1].max_tokens)
    assert not rig.new_incidents() and "ValueError: private text" in caplog.text


def test_a_sink_that_always_raises_is_removed(rig, undisturbed):
    submit_failing(rig, lambda output: True)
    assert rig.run(JOBS[3:]) == undisturbed()[3:]
    assert not rig.new_incidents() and not rig.engine.stats().running


def test_the_others_are_still_told_of_a_shutdown(tiny_model):
    with Rig(tiny_model, spare_workers=False) as rig:
        other = Stream("other")

        submit_failing(rig, lambda output: output.error)
        rig.engine.submit([Request(other.id, *JOBS[0])], other.outputs.append)

    assert isinstance(other.error, UnavailableError)
