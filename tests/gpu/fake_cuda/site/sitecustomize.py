"""Installs the fake CUDA in a worker process that has this folder on its PYTHONPATH."""

import sys

if "llmkit.engine.worker" in sys.orig_argv:
    from tests.gpu.fake_cuda import fake_gpus

    _for_the_life_of_the_process = fake_gpus()
    _for_the_life_of_the_process.__enter__()
