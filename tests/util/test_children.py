import os
from pathlib import Path

import pytest

import llmkit
from llmkit.util.children import child_environment

SECRET = (
    "HF_TOKEN CITOKEN VLLM_API_KEY API_KEY_2 AWS_SECRET_ACCESS_KEY AWS_ACCESS_KEY_ID PGPASSWORD "
    "SSH_PRIVATE_KEY REDIS_PASS REDISCLI_AUTH hf_token"
)
NEEDED = "CUDA_VISIBLE_DEVICES NCCL_IB_PKEY TOKENIZERS_PARALLELISM OMP_NUM_THREADS RAY_AUTH_MODE"


def test_a_child_inherits_all_but_secrets(monkeypatch):
    names = {*SECRET.split(), *NEEDED.split()}
    for name in names:
        monkeypatch.setenv(name, "1")
    assert names & child_environment().keys() == set(NEEDED.split())


def test_a_child_finds_this_copy_of_llmkit_first(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", "elsewhere")
    home = Path(llmkit.__file__).parents[1]
    ahead = [] if home.name.endswith("-packages") else [str(home)]
    assert child_environment()["PYTHONPATH"].split(os.pathsep) == [*ahead, "elsewhere"]


@pytest.mark.parametrize(
    ("name", "value", "inherited"),
    [
        ("REDIS_URL", "redis://:hunter2@cache:6379", False),
        ("CACHE", "rediss://user:hunter2@cache/2", False),
        ("CACHE", "valkey://:hunter 2@cache", False),
        ("CACHE", "redis://:hun/ter2@cache", False),
        ("CACHE", "unix:///run/redis.sock?db=1&password=hunter2", False),
        ("CACHE", "rediss://cache?ssl_password=hunter2", False),
        ("EXTRA_ARGS", "--port 1 --kv-remote-url redis://:hunter2@cache", False),
        ("https_proxy", "http://user:hunter2@proxy:3128", False),
        ("LMCACHE_EXTRA_CONFIG", '{"password": "hunter2"}', False),
        ("REDIS_URL", "redis://cache:6379/2", True),
        ("HF_ENDPOINT", "https://mirror/models@main", True),
        ("LD_LIBRARY_PATH", "/secrets://opt/lib:/opt/python@3.11/lib", True),
    ],
)
def test_a_child_inherits_no_url_with_a_password(monkeypatch, name, value, inherited):
    monkeypatch.setenv(name, value)
    assert (name in child_environment()) == inherited
