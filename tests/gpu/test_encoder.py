"""An encoder on the Triton kernels: padded steps, the self-test, and compilation for a GPU."""

import numpy as np
import pytest
import torch

from llmkit.engine.worker.selftest import replace_failing_kernels
from llmkit.kernels.reference import ReferenceKernels
from tests.gpu.compiler_process import run_compiler
from tests.support.encoders import build_classifier
from tests.support.inline import InlineModel
from tests.support.pooling import bits, pool_inline, pooling_job

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return build_classifier(tmp_path_factory.mktemp("classifier"), num_hidden_layers=1)


def test_an_encoder_is_right_and_invariant(triton_in, classifier):
    jobs = [pooling_job(3), pooling_job(9, second_segment=4), pooling_job(1)]
    wanted = pool_inline(InlineModel(classifier, ReferenceKernels(torch.device("cpu"))), jobs)
    inline = InlineModel(classifier, triton_in(torch.float16), dtype="float16")
    together = pool_inline(inline, jobs, max_tokens=64)
    np.testing.assert_allclose(together, wanted, atol=2e-2)
    assert bits(pool_inline(inline, *([job] for job in jobs), max_tokens=64)) == bits(together)


def test_the_self_test_replaces_only_a_wrong_kernel(triton_in, classifier):
    kernels = triton_in()
    model = InlineModel(classifier, kernels).model
    kernels.activate = lambda x, function: None
    replace_failing_kernels(model, kernels, 16, pieces=(6, 1))
    assert kernels.build_id().count("reference") == 1
    assert kernels.build_id().endswith("reference activate")


@pytest.mark.parametrize(("dtype", "capability"), [("float16", 90), ("float32", 89)])
def test_every_variant_compiles_before_serving(device, dtype, capability):
    variants = run_compiler("cross_compile_encoder", (dtype, capability), "")
    names = [variant["name"] for variant in variants]
    assert {*names} >= {"_add_rows", "_layer_norm", "_activate", "_pool"}
    assert names.count("_encoder_attention") == 1  # so its sums have one order in any batch
    for variant in variants:
        assert variant["shared_bytes"] <= 99 * 1024 or "linear" in variant["name"], variant
        assert variant["late_compiles"] == 0
        assert variant["awaits_inputs"] == (capability >= 90), variant
