import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

shapes = st.tuples(st.integers(1, 30), st.integers(1, 70))


@given(shapes)
@example((100, 577))
def test_norms_match_the_reference(cpu, reference, shape):
    torch.manual_seed(0)
    x, update, weight = torch.randn(shape) * 30, torch.randn(shape), torch.randn(shape[1])
    results = []
    for kernels in (cpu, reference):
        residual, plain, added = x.clone(), torch.empty(shape), torch.empty(shape)
        kernels.rms_norm(residual, weight, 1e-5, plain)
        kernels.add_rms_norm(residual, update, weight, 1e-5, added)
        results.append((residual, plain, added))
    torch.testing.assert_close(*results)


@given(shapes, st.sampled_from([1, 10, 200]))
def test_silu_mul_matches_the_reference(cpu, reference, shape, spread):
    torch.manual_seed(0)
    x = torch.randn(shape[0], 2 * shape[1]) * spread
    got, wanted = torch.empty(shape), torch.empty(shape)
    cpu.silu_mul(x, got)
    reference.silu_mul(x, wanted)
    torch.testing.assert_close(got, wanted, rtol=1e-6, atol=1e-30)


@given(shapes, st.sampled_from([1, 10, 200]), st.sampled_from([None, 30.0]))
def test_other_activations_and_scale_match_the_reference(cpu, reference, shape, spread, cap):
    torch.manual_seed(0)
    x, results = torch.randn(shape[0], 2 * shape[1]) * spread, []
    for kernels in (cpu, reference):
        kernels.gelu_mul(*x.chunk(2, dim=1), gated := torch.empty(shape))
        kernels.scale(scaled := x.clone(), 0.3, cap)
        kernels.clamped_swiglu(x, 1.702, 7.0, clamped := torch.empty(shape))
        results.append((gated / spread, scaled, clamped))
    torch.testing.assert_close(*results)


def test_add_and_scatter_write_only_their_columns(kernels):
    x, y, out = torch.randn(3, 37), torch.randn(3, 37), torch.zeros(3, 120)
    kernels.add(x, y, out[:, 1:38])
    kernels.add(x, None, out[:, 40:77])
    kernels.scatter_columns(y, torch.arange(116, 79, -1).int(), out)
    gap = torch.zeros(3, 1)
    parts = [gap, x + y, gap, gap, x, *[gap] * 3, y.flip(1), *[gap] * 3]
    assert torch.equal(out, torch.cat(parts, dim=1))


def test_a_clamp_keeps_a_nan(kernels):
    x = torch.tensor([[torch.nan, 1.0], [1.0, torch.nan]])
    kernels.clamped_swiglu(x, 1.702, 7.0, out := torch.empty(2, 1))
    assert out.isnan().all()


def test_a_soft_cap_keeps_a_nan(kernels):
    kernels.scale(x := torch.tensor([[torch.nan, 1e30, -1e30]]), 1.0, 30.0)
    assert x[0, 0].isnan() and x[0, 1:].tolist() == [30, -30]


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_all_finite_finds_one_bad_value_anywhere(kernels, bad):
    x = torch.full((68, 67), -torch.finfo().max).fill_diagonal_(bad)
    out = torch.empty(68, dtype=torch.int32)
    kernels.all_finite(x, out)
    assert out.tolist() == [0] * 67 + [1]


def test_gather_rows(kernels):
    x, out = torch.randn(9, 13), torch.empty(3, 13)
    kernels.gather_rows(x, torch.tensor([8, 0, 8], dtype=torch.int32), out)
    assert torch.equal(out, x[[8, 0, 8]])
