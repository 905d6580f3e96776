"""Some tests need what a laptop may lack, and what `make test-cluster` and CI must have."""

import os

import pytest


def skip_unless_required(reason):
    (pytest.fail if os.environ.get("LLMKIT_TEST_CLUSTER") else pytest.skip)(reason)
