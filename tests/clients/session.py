"""Runs one client against a scripted server. Start it in a namespace that has only loopback.

    python -m tests.clients.session TINY_MODEL FOLDER PROGRAM CLIENT [whole|streamed|embed]

Each client gets an empty environment, but for its set-up, and a home folder of its own.
"""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np

from tests.clients.embedders import TEXTS
from tests.clients.scripted_agent import ANSWER, RESULT, serve_agent
from tests.support.servers import serve

TURNS = 10
CODEX_CONFIG = """
model = "agent"
model_provider = "llmkit"

[model_providers.llmkit]
name = "llmkit"
base_url = "{url}/v1"
env_key = "LLMKIT_API_KEY"
"""


def run_client(command, folder, **variables):
    environment = {"PATH": "/usr/bin:/bin", "HOME": str(folder / "home"), **variables}
    return subprocess.run(
        command,
        cwd=folder / "work",
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=300,
    )


def expect_answer(command, folder, server, **variables):
    done = run_client(command, folder, **variables)
    assert done.stdout.strip() == ANSWER, done.stdout + done.stderr + server.log[-3000:]


def library(tiny_model, folder, python, *arguments):
    with serve_agent(folder / "model", tiny_model, "weather", {"city": "Oslo"}) as server:
        variables = {"OPENAI_BASE_URL": f"{server.url}/v1", "ANTHROPIC_BASE_URL": server.url}
        variables |= dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), "secret")
        command = [python, Path(__file__).with_name("libraries.py"), *arguments]
        expect_answer(command, folder, server, **variables, OPENAI_AGENTS_DISABLE_TRACING="1")
        assert server.metrics()["vllm:request_success_total stop"] == 2  # so nothing was retried


def embedder(model, folder, python, client):
    flags = ("--served-model-name", "embedder", "--api-key", "secret", "--no-spare-workers")
    with serve(model, *flags, "--inject-fault", "segfault:step=0") as server:
        command = [python, Path(__file__).with_name("embedders.py"), client, f"{server.url}/v1"]
        done = run_client(command, folder)
        assert done.returncode == 0, done.stderr + server.log[-3000:]
        server.http.headers["authorization"] = "Bearer secret"
        assert len(server.http.get("/status").json()["incidents"]) == 1, server.log
        data = server.http.post("/v1/embeddings", json={"input": TEXTS}).json()["data"]
        assert np.array_equal(json.loads(done.stdout), [each["embedding"] for each in data])


def converse(server, ask):
    """Asks ten times. A turn is two requests, whose prompts differ only by the call's result."""
    shares, before = [], (0, 0)
    for turn in range(TURNS):
        ask(turn, f"Question {turn}: what does note.txt say?")
        metrics = server.metrics()
        assert metrics["vllm:request_success_total stop"] == 2 * (turn + 1), server.log
        totals = (metrics["vllm:prompt_tokens_total"], metrics["vllm:prompt_tokens_cached_total"])
        prompts, cached = (now - then for now, then in zip(totals, before, strict=True))
        before = totals
        # All that the turn computed is charged to one prompt, but for the very first prompt.
        shares.append(1 - (prompts - cached) / (prompts / 2) + (turn == 0))
    print(f"The least share from the cache: {min(shares):.1%}, of {prompts / 2:.0f} tokens at last")
    assert min(shares) >= 0.9, shares


def codex(tiny_model, folder, program):
    with serve_agent(
        folder / "model", tiny_model, "exec_command", {"cmd": "cat note.txt"}
    ) as server:
        (settings := folder / "home" / ".codex").mkdir()
        (settings / "config.toml").write_text(CODEX_CONFIG.format(url=server.url))

        def ask(turn, question):
            command = [program, "exec", "--skip-git-repo-check", *["resume", "--last"] * bool(turn)]
            expect_answer([*command, question], folder, server, LLMKIT_API_KEY="secret")

        converse(server, ask)


def claude(tiny_model, folder, program):
    with serve_agent(folder / "model", tiny_model, "Bash", {"command": "cat note.txt"}) as server:
        variables = {"ANTHROPIC_BASE_URL": server.url, "ANTHROPIC_API_KEY": "secret"}

        def ask(turn, question):
            command = [program, *["--continue"] * bool(turn), "--print", question]
            expect_answer(command, folder, server, **variables, ANTHROPIC_MODEL="agent")

        converse(server, ask)


def main(tiny_model, folder, program, client, *mode):
    folder = Path(folder)
    for name in ("home", "work"):
        (folder / name).mkdir()
    (folder / "work" / "note.txt").write_text(RESULT)
    if mode == ("embed",):
        embedder(tiny_model, folder, program, client)
    elif mode:
        library(tiny_model, folder, program, client, *mode)
    else:
        {"codex": codex, "claude": claude}[client](tiny_model, folder, program)


if __name__ == "__main__":
    main(*sys.argv[1:])
