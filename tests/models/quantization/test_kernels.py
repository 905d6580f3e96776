"""Matmuls with quantized weights, in every kernel back end."""

from itertools import product

import gguf
import pytest
import torch

from llmkit.checkpoint.gguf.names import QUANTIZED_BITS
from llmkit.kernels.codes import Codes, Coding
from llmkit.kernels.cpu import CpuKernels
from llmkit.kernels.operands import Batch
from llmkit.kernels.reference import ReferenceKernels
from llmkit.kernels.reference.linear import widen
from llmkit.models.loader.gguf_blocks import coding_of

full = pytest.mark.full
TYPES = ["int4", "int8", "fp8", "fp4"]
GGUF_TYPES = [name.lower() for name in QUANTIZED_BITS if name != "MXFP4"]  # which runs as "fp4"


@pytest.fixture(scope="module")
def triton_in(pytestconfig):
    pytest.importorskip("triton")
    from llmkit.kernels.triton import TritonKernels

    device = torch.device("cuda:0" if pytestconfig.getoption("--gpu") else "cpu")
    return lambda dtype=torch.float32, **options: TritonKernels(device, dtype, **options)


def random_matrix(kernels, outputs, inputs, coding, bias=None):
    """Return a matrix that holds every code, and its weights, computed without `Codes.decode`."""
    torch.manual_seed(outputs)
    own, places = coding.format, torch.arange(inputs) + coding.lead
    values = torch.randint(2**own.bits, (outputs, inputs)).byte()
    shape, group_of = (outputs, coding.group_count(inputs)), places // coding.group
    numbers = values.double() - {"q4_0": 8, "q5_0": 16, "q6_k": 32}.get(coding.type, 0)
    if coding.type == "fp4":
        numbers = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]).double()[values.int() % 8]
        numbers[values > 7] *= -1
    elif coding.type == "fp8":
        values[values % 128 == 127] = 0  # NaN
        exponent, fraction = (values >> 3 & 15).double(), (values & 7).double() / 8
        numbers = (fraction + (exponent > 0)) * 2 ** (exponent.clamp(min=1) - 7)
        numbers[values > 127] *= -1
    elif coding.type.startswith("iq4"):
        numbers = torch.tensor(gguf.quants.IQ4_NL.kvalues).double()[values.int()]
    elif own.bits == 8:
        numbers -= 256 * (values > 127)
    zeros = own.zeros and torch.randint(2**own.bits, shape).to(own.zeros)
    numbers -= 0 if zeros is None else zeros[:, group_of]

    def tables(dtype, factor_dtype, size):
        """Random entries of about this size, their factors, and the product for each weight."""
        entries = (torch.rand(shape) + 0.5) * size
        if not factor_dtype:
            return entries.to(dtype), None, entries.to(dtype).double()[:, group_of]
        factors = torch.rand(outputs, coding.factor_count(inputs)) + 0.5
        if dtype == torch.int8:
            entries, factors = torch.randint(-128, 128, shape), factors * size / 100
        entries, factors = entries.to(dtype), factors.to(factor_dtype)
        of_inputs = factors.double()[:, places // (coding.super_group or 2**30)]
        return entries, factors, entries[:, group_of] * of_inputs

    scales, factors, of_weights = tables(
        own.scales, own.factors, 1 / numbers.abs().max() / inputs**0.5
    )
    mins, min_factors, least = (
        tables(own.mins, own.min_factors, inputs**-0.5) if own.mins else (None, None, 0)
    )
    codes = Codes(values, scales, zeros, factors, mins, min_factors)
    matrix = kernels.new_quantized(outputs, inputs, coding, bias)
    for part in (slice(outputs // 3, outputs), slice(0, outputs // 3)):
        own_part = Codes(*(None if each is None else each[part] for each in codes))
        kernels.write_codes(matrix, part.start, own_part)
    return matrix, numbers * of_weights - least


def multiply(kernels, x, matrix):
    guarded = torch.full((len(x) + 1, matrix.outputs), 7.0, dtype=x.dtype, device=kernels.device)
    kernels.linear(x.to(kernels.device, copy=True), matrix, guarded[:-1])
    assert (guarded[-1] == 7).all(), "the kernel wrote past its output"
    return guarded[:-1].cpu()


@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs", "group", "lead"),
    [(100, 150, 1001, 128, 77), (16, 64, 576, 64, 0), (7, 5, 3, 1, 0), (9, 50, 700, 2000, 650)],
)
def test_cpu_and_reference(kind, rows, outputs, inputs, group, lead):
    cpu, reference = CpuKernels(threads=2), ReferenceKernels(torch.device("cpu"))
    x, bias, coding = torch.randn(rows, inputs), torch.randn(outputs), Coding(kind, group, lead)
    plain, weight = random_matrix(reference, outputs, inputs, coding, bias)
    matrix, _ = random_matrix(cpu, outputs, inputs, coding, bias)

    together = multiply(cpu, x, matrix)

    exact = (x.double() @ weight.T + bias).float()
    for got in (together, multiply(reference, x, plain)):
        torch.testing.assert_close(got, exact, atol=2e-5, rtol=1e-5)
    for size in range(1, 8):
        assert torch.equal(torch.cat([multiply(cpu, p, matrix) for p in x.split(size)]), together)
    assert torch.equal(cpu.unpack(matrix), plain.data)


@pytest.fixture(scope="module")
def cpu():
    return CpuKernels(threads=2)


def coding_for(kind, group, lead, **more):
    """A GGUF type has its own groups."""
    if kind not in GGUF_TYPES:
        return Coding(kind, group, lead, **more)
    own = coding_of(kind.upper())
    return own._replace(lead=lead % (own.super_group or own.group), **more)


@pytest.mark.parametrize("kind", ["int4", "int8", "int8_zeros", *GGUF_TYPES])
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs", "group", "lead"),
    [(100, 150, 1001, 128, 77), (16, 64, 576, 32, 0), (9, 50, 1700, 96, 0), (7, 5, 3, 2000, 650)],
)
def test_cpu_integer_products(cpu, kind, rows, outputs, inputs, group, lead):
    x, bias = torch.randn(rows, inputs) * torch.logspace(-3, 1, inputs), torch.randn(outputs)
    x[0] = 0
    coding = coding_for(kind, group, lead, rounds_inputs=True)
    matrix, weight = random_matrix(cpu, outputs, inputs, coding, bias)

    together = multiply(cpu, x, matrix)

    rounded, plain = cpu.for_reference(x, matrix)
    # With 8-bit levels, the largest code may stand for the sum of two neighbours.
    has_bytes = coding.format.bits == 8 or kind.startswith("iq4")
    largest = max(x.abs().max(), has_bytes * (x[:, 1:] + x[:, :-1]).abs().max())
    assert 0 < (rounded - x).abs().max() <= largest / 253
    exact = (rounded.double() @ weight.T + bias).float()
    for got in (together, multiply(ReferenceKernels(x.device), rounded, plain)):
        torch.testing.assert_close(got, exact, atol=2e-5, rtol=1e-5)
    for size in range(1, 9):
        assert torch.equal(torch.cat([multiply(cpu, p, matrix) for p in x.split(size)]), together)


@pytest.mark.parametrize("kind", ["int4", "int8", "int8_zeros", *GGUF_TYPES])
def test_cpu_integer_sums_of_extreme_codes_do_not_saturate(cpu, kind):
    coding = coding_for(kind, 64, 0, rounds_inputs=True)
    own, matrix = coding.format, cpu.new_quantized(4, 64, coding, None)
    half = 2 ** (own.bits - 1)
    values = torch.tensor([0, half - 1, half, 2 * half - 1]).byte()[:, None].repeat(1, 64)
    one, zero = torch.ones(4, 1), torch.zeros(4, 1)
    codes = Codes(values, one, zero, one, zero, zero)
    cpu.write_codes(matrix, 0, codes)
    x = torch.tensor([(127.0, 0), (0, 127), (127, -127), (127, 127), (64, 63)]).repeat(1, 32)
    x = torch.cat([x, -x])

    rounded, plain = cpu.for_reference(x, matrix)
    exact = rounded.double() @ widen(plain, slice(None)).double().T
    for got in (
        multiply(cpu, x, matrix),
        torch.cat([multiply(cpu, row, matrix) for row in x.split(1)]),
    ):
        torch.testing.assert_close(got.double(), exact, atol=0.1, rtol=1e-6)


@pytest.mark.parametrize("kind", ["int8_zeros", *GGUF_TYPES])
@pytest.mark.parametrize(("rows", "inputs", "lead"), [(100, 1001, 77), (7, 1600, 0), (1, 3, 250)])
def test_cpu_without_rounding_gives_the_bits_of_dense_weights(cpu, kind, rows, inputs, lead):
    x, bias, coding = torch.randn(rows, inputs), torch.randn(37), coding_for(kind, 256, lead)
    matrix, weight = random_matrix(cpu, 37, inputs, coding, bias)
    plain, _ = random_matrix(ReferenceKernels(x.device), 37, inputs, coding, bias)

    assert torch.equal(cpu.unpack(matrix), plain.data)
    assert torch.equal(widen(plain, slice(None)), weight.float())
    assert torch.equal(multiply(cpu, x, matrix), multiply(cpu, x, cpu.pack(weight.float(), bias)))


@pytest.mark.parametrize("kind", GGUF_TYPES)
def test_the_host_knows_the_bits_of_each_gguf_type(cpu, kind):
    matrix = cpu.new_quantized(32, 512, coding_of(kind.upper()), None)
    size = sum(each.nbytes for each in (matrix.data, *matrix.groups.tables) if each is not None)
    assert 8 * size == 32 * 512 * QUANTIZED_BITS[kind.upper()]


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_cpu_rounding_keeps_a_bad_input_in_its_own_row(cpu, bad):
    matrix, _ = random_matrix(cpu, 8, 70, Coding("int4", 32, rounds_inputs=True))
    x = torch.randn(3, 70)
    x[0, 5] = x[1, 69] = bad
    assert multiply(cpu, x, matrix).isfinite().tolist() == [[False] * 8] * 2 + [[True] * 8]


@pytest.mark.parametrize(
    ("kind", "dtype", "inputs", "group", "lead"),
    [
        ("int4", torch.float16, 128, 32, 0),
        ("int4", torch.float32, 45, 16, 5),
        ("fp8", torch.float16, 96, 128, 96),
        ("int8", torch.float32, 40, 32, 0),
        ("int8_zeros", torch.float16, 72, 32, 0),
        ("fp4", torch.bfloat16, 176, 16, 0),
        pytest.param("fp4", torch.bfloat16, 320, 32, 0, marks=full),
        pytest.param("fp4", torch.float16, 64, 16, 0, marks=full),
        ("int4", torch.float16, 600, 128, 0),  # in several parts
        pytest.param("int4", torch.bfloat16, 70, 1000, 500, marks=full),
        *(pytest.param(kind, torch.bfloat16, 200, 128, 64, marks=full) for kind in TYPES),
    ],
    ids=str,
)
def test_triton(triton_in, kind, dtype, inputs, group, lead):
    kernels, x, bias = triton_in(dtype), torch.randn(18, inputs).to(dtype), torch.randn(37)
    matrix, weight = random_matrix(kernels, 37, inputs, Coding(kind, group, lead), bias)

    together = multiply(kernels, x, matrix)

    tolerance = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}[dtype]
    exact = x.double() @ weight.T + bias
    torch.testing.assert_close(together.double(), exact, atol=tolerance, rtol=tolerance)
    assert torch.equal(multiply(kernels, x[-1:], matrix), together[-1:])


@pytest.mark.parametrize("inputs", [200, pytest.param(640, marks=full)])
def test_triton_with_fp8_tensor_cores(triton_in, inputs):
    from llmkit.kernels.triton.launch import Hardware

    kernels = triton_in(torch.float16)
    if kernels.device.type == "cpu":
        kernels = triton_in(torch.float16, hardware=Hardware(capability=89))
    if kernels.hardware.capability < 89:
        pytest.skip("this GPU has no FP8 tensor cores")
    matrix, weight = random_matrix(kernels, 37, inputs, Coding("fp8", 128))
    x = (torch.randn(40, inputs) * torch.logspace(-2, 2, 40)[:, None]).half()
    x[0] = 0

    together = multiply(kernels, x, matrix)

    rounded = kernels.for_reference(x.to(kernels.device), matrix)[0].cpu()
    for given, tolerance in ((rounded, 2e-3), (x, 5e-2)):
        exact = given.double() @ weight.T
        assert ((together - exact).norm(dim=1) <= tolerance * exact.norm(dim=1)).all()
    assert not torch.equal(rounded, x)
    assert torch.equal(multiply(kernels, x[-1:], matrix), together[-1:])


@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (16, 128), (37, 301)])
def test_triton_unpacks_4_bit_panels_to_the_reference_layout(triton_in, outputs, inputs):
    kernels, reference, coding = (
        triton_in(),
        ReferenceKernels(torch.device("cpu")),
        Coding("int4", 32),
    )
    ours, theirs = (random_matrix(k, outputs, inputs, coding)[0] for k in (kernels, reference))
    assert torch.equal(kernels.unpack(ours).cpu(), theirs.data)


def test_without_determinism_codes_are_not_given_to_cublas(triton_in):
    kernels, x = triton_in(deterministic=False), torch.randn(2, 32)
    matrix, weight = random_matrix(kernels, 8, 32, Coding("int8", 32))
    torch.testing.assert_close(multiply(kernels, x, matrix), x @ weight.float().T)


@pytest.mark.parametrize("rounds_inputs", [False, True])
@pytest.mark.parametrize(
    ("name", "kind"), [("triton", "int8"), *product(["cpu", "reference"], ["int8", *GGUF_TYPES])]
)
def test_a_quantized_embedding(request, name, kind, rounds_inputs):
    if name == "triton":
        kernels = request.getfixturevalue("triton_in")()
    else:
        kernels = CpuKernels(threads=1) if name == "cpu" else ReferenceKernels(torch.device("cpu"))
    table, weight = random_matrix(
        kernels, 37, 70, coding_for(kind, 64, 0, rounds_inputs=rounds_inputs)
    )
    with torch.device(kernels.device):
        history, rows = torch.tensor([[10, 46, 9, 47]]).int(), torch.arange(4).int()
        out = torch.empty(4, 70)

    kernels.embed(table, 10, Batch(rows * 0, rows, rows, rows, history, rows), out)

    assert torch.equal(out.cpu(), torch.cat([weight[[0, 36]].float(), torch.zeros(2, 70)]))
