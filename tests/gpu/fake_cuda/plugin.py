"""Runs the tests that need a GPU on the fake CUDA, to find mistakes in those tests.

python -m pytest -p tests.gpu.fake_cuda.plugin --gpu tests/gpu/test_kernels.py
"""

import os

import pytest

from tests.gpu.fake_cuda import fake_gpus, worker_environment

os.environ |= worker_environment()


@pytest.hookimpl(wrapper=True)
def pytest_runtestloop():
    with fake_gpus():
        return (yield)
