import functools

import pytest

from tests.models.quantization.packers import quantize_checkpoint
from tests.support.families import build_family

# AWQ and GPTQ need multiples of eight outputs, and of a group's inputs.
SIZES = {
    "qwen2": {},
    "exaone": {},
    "glm4_moe": {"moe_intermediate_size": 48},
    "qwen3_5_moe": {},
}


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    return functools.cache(
        lambda family: build_family(
            tmp_path_factory.mktemp(family), family, **SIZES.get(family, {})
        )[1]
    )


@pytest.fixture(scope="session")
def quantized(tmp_path_factory, published):
    """The folders of a quantized model, and of its dequantized twin."""

    def build(family, format_name, **options):
        folder = tmp_path_factory.mktemp("quantized")
        return quantize_checkpoint(published(family), folder, format_name, **options)

    return functools.cache(build)
