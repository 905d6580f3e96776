import os
from pathlib import Path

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
