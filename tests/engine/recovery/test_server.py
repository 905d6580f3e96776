"""A whole `llmkit serve` under signals: its streams, its dumps, and what it leaves behind."""

import os
import re
import resource
import stat
import threading
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from signal import SIGKILL, SIGSTOP

import psutil
import pytest

from llmkit.engine.recovery.dumps.format import ARRAYS_NAME, Arrays
from llmkit.engine.wire import MessageDecoder
from tests.support.rig import HANG_AFTER, PENALTIES, read_manifest
from tests.support.servers import PATIENCE, has_ended, launch, serve, wait_until
from tests.support.streams import read_stream

SMALL = ("--num-gpu-blocks-override", 512)
SECRETS = ("hf_given_as_a_flag", "hf_given_in_the_environment")
LONG = {"prompt": "the rain in spain", "max_tokens": 1500, "ignore_eos": True, "logprobs": 1}
SAMPLED = LONG | {"n": 4, "seed": 5, "temperature": 1.0} | PENALTIES


def status(server):
    return server.http.get("/status").json()


def ranks(server):
    return [psutil.Process(worker["pid"]) for worker in status(server)["workers"]]


def stream_through(server, disturb, body=SAMPLED):
    """Call `disturb` once tokens flow."""
    flowing = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(read_stream, server.url, body, lambda count: flowing.set())
        assert flowing.wait(PATIENCE)
        disturb()
        return reading.result()


def wait_for_end(processes):
    wait_until(lambda: all(map(has_ended, processes)), "the workers to end")


class TestOneServer:
    @pytest.fixture(scope="class")
    @staticmethod
    def server(tiny_model, tmp_path_factory):
        dumps = tmp_path_factory.mktemp("incidents") / "dumps"
        flags = ("--dump-dir", dumps, "--hf-token", SECRETS[0], "--step-timeout", HANG_AFTER)
        with serve(tiny_model, *SMALL, *flags, env=os.environ | {"HF_TOKEN": SECRETS[1]}) as server:
            server.dumps, server.expected = dumps, read_stream(server.url, SAMPLED)
            yield server
            assert "Traceback" not in server.log

    def test_a_pause_of_the_whole_server_is_no_hang(self, server):
        before = status(server)["incidents"]

        def pause():
            processes = [*server.processes(), psutil.Process(server.process.pid)]
            for process in processes:
                process.suspend()
            time.sleep(1.5 * HANG_AFTER)
            for process in reversed(processes):  # the host wakes first, to a silent worker
                process.resume()
                time.sleep(0.1)

        assert stream_through(server, pause) == server.expected
        assert status(server)["incidents"] == before

    def test_a_kill_leaves_equal_streams_one_line_and_one_dump(self, server):
        (worker,) = ranks(server)
        assert stream_through(server, worker.kill) == server.expected
        path = Path(wait_until(lambda: status(server)["incidents"][-1]["dump"], "the dump"))
        incident = status(server)["incidents"][-1]
        (line,) = [line for line in server.log.splitlines() if incident["id"] in line]
        assert incident["cause"] in line and str(path) in line
        assert list(server.dumps.iterdir()) == [path]
        assert stat.S_IMODE(path.stat().st_mode) == 0o600

        manifest = read_manifest(path)
        with zipfile.ZipFile(path) as archive:
            content = b"".join(map(archive.read, archive.namelist()))
            arrays = MessageDecoder(Arrays)(archive.read(ARRAYS_NAME))
        assert not any(secret.encode() in content for secret in SECRETS)
        assert manifest["config"]["recovery"]["step_timeout"] == HANG_AFTER
        assert {"llmkit", "torch", "python"} <= manifest["versions"].keys()
        assert re.fullmatch("[0-9a-f]{64}", manifest["checkpoint"]["weights"]["model.safetensors"])
        (rank,) = manifest["ranks"]
        assert (rank["report"]["pid"], rank["device"]["name"]) == (worker.pid, "cpu")
        assert rank["report"]["exit"]["signal"] == "SIGKILL"
        assert manifest["history"] and arrays.steps
        for choice, request in enumerate(manifest["requests"]):
            output = arrays.tokens[choice][request["prompt_len"] :].tolist()
            assert output == server.expected[choice]["ids"][: len(output)]
            assert len(arrays.checksums[choice]) == len(output)

    @pytest.mark.parametrize("trouble", ["full", pytest.param("gone", marks=pytest.mark.full)])
    def test_a_bad_disk_loses_only_the_dump(self, server, trouble, request):
        host, start = psutil.Process(server.process.pid), len(server.log)
        (worker,) = ranks(server)
        before = set(server.dumps.iterdir())
        if trouble == "full":  # no file may grow past the log's size and a little more
            limits = host.rlimit(resource.RLIMIT_FSIZE)
            host.rlimit(resource.RLIMIT_FSIZE, (start + 1500, limits[1]))
            request.addfinalizer(lambda: host.rlimit(resource.RLIMIT_FSIZE, limits))
        else:
            moved = server.dumps.rename(server.dumps.with_name("moved"))
            server.dumps.touch()
        assert stream_through(server, worker.kill) == server.expected
        server.wait_for_log(r"Incident .* No dump: ", start)
        if trouble == "gone":
            server.dumps.unlink()
            moved.rename(server.dumps)
        assert status(server)["incidents"][-1]["dump"] is None
        assert set(server.dumps.iterdir()) == before


@pytest.mark.full
def test_past_max_restarts_the_server_gives_up(tiny_model):
    with serve(tiny_model, *SMALL, "--inject-fault", "segfault", "--max-restarts", 0) as server:
        seen, (worker,) = server.processes(), status(server)["workers"]
        reply = server.http.post("/v1/completions", json={"prompt": "a"})
        assert server.process.wait(PATIENCE) != 0
        # The request is not at fault, and another server may take it.
        assert reply.status_code == 503
        error = reply.json()["error"]
        see = f"See incident {error['incident_id']}."
        assert error["message"] == f"The engine has stopped after a failure. {see}"
        found = re.search(r"--max-restarts.*SIGSEGV.* cpu of rank 0 on \S+, pid (\d+)", server.log)
        assert int(found[1]) == worker["pid"]
        assert all(map(has_ended, seen))


@pytest.mark.parametrize("size", [1, pytest.param(2, marks=pytest.mark.full)])
def test_a_killed_host_leaves_nothing(tiny_model, tmp_path, size):
    with serve(
        tiny_model, *SMALL, "-tp", size, env=os.environ | {"TMPDIR": str(tmp_path)}
    ) as server:
        workers = server.processes()
        assert len(workers) == 2 * size + 1  # with the standbys and the fork server
        # If they hold no named resource, they cannot leave one behind.
        for process in [*workers, psutil.Process(server.process.pid)]:
            held = [file.path for file in (*process.open_files(), *process.memory_maps())]
            assert not [
                path for path in held if path.startswith("/dev/shm") and Path(path).exists()
            ]
            assert not [each for each in process.net_connections("unix") if each.laddr]
        ranks(server)[-1].send_signal(SIGSTOP)
        server.process.kill()
        wait_for_end(workers)
    assert not list(tmp_path.iterdir())


def test_workers_die_with_a_host_that_is_killed_while_they_start(tiny_model):
    def imports_torch(worker):
        return any("libtorch" in mapped.path for mapped in worker.memory_maps())

    with launch(tiny_model, *SMALL) as server:
        workers = wait_until(server.processes, "the fork server")
        wait_until(lambda: imports_torch(workers[0]), "the imports")
        workers[0].suspend()  # now it cannot notice a closed socket
        server.process.kill()
        wait_for_end(workers)


@pytest.mark.full
@pytest.mark.parametrize("number", [SIGKILL, SIGSTOP])
def test_the_first_start_survives_a_signal(tiny_model, number):
    flags = ("--no-spare-workers", "--step-timeout", HANG_AFTER)
    with launch(tiny_model, *SMALL, *flags) as server:
        (worker,) = wait_until(server.processes, "the fork server")
        wait_until(lambda: "llmkit.engine.worker" in worker.cmdline(), "its program")
        worker.send_signal(number)
        server.wait_for_log("Serving ")
        server.wait_for_log("Incident ")
        assert not worker.is_running()
