"""Finishes a worker's vector on the host.

Each function takes the output of one input, so the bits of a result never depend on the batch.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from llmkit.checkpoint.spec import PoolingSpec
from llmkit.errors import RequestError
from llmkit.frontend.checks import invalid_value
from llmkit.frontend.pooling.params import PoolingParams

Vector = NDArray[np.float32]  # [size], or [tokens, size]
Finish = Callable[[Vector], Vector]
_Wide = NDArray[np.float64]

_MIN_NORM = 1e-12  # as in PyTorch, so that a vector of zeros stays one


def finisher(spec: PoolingSpec, params: PoolingParams) -> Finish:
    """Checks `params` against the model, and returns the function that applies them."""
    width = _width(spec, params.dimensions)
    activate = _ACTIVATIONS[spec.activation_for(params.use_activation)]
    return lambda vector: activate(vector[..., :width].astype(np.float64)).astype(np.float32)


def cosine(first: Vector, second: Vector) -> Vector:
    """Returns the cosine of two embeddings, as a vector of one value."""
    products = _normalize(first.astype(np.float64)) * _normalize(second.astype(np.float64))
    return np.array([products.sum()], np.float32)


def best_label(spec: PoolingSpec, values: Vector) -> str | None:
    return spec.labels[int(values.argmax())] if spec.labels else None


def _width(spec: PoolingSpec, dimensions: int | None) -> int:
    if dimensions is None:
        return spec.size
    if spec.task != "embed":
        raise RequestError("dimensions is for embeddings, and this is a classifier.", "dimensions")
    if dimensions == spec.size:
        return dimensions
    if spec.matryoshka_sizes is None:
        raise RequestError(
            f"dimensions must be {spec.size} or left out: this model does not declare that its "
            "embeddings may be shortened (is_matryoshka).",
            "dimensions",
        )
    if spec.matryoshka_sizes and dimensions not in spec.matryoshka_sizes:
        raise invalid_value("dimensions", f"one of {list(spec.matryoshka_sizes)}", dimensions)
    if dimensions > spec.size:
        raise invalid_value("dimensions", f"at most {spec.size}", dimensions)
    return dimensions


def _normalize(values: _Wide) -> _Wide:
    # Not `dot`, because BLAS may order a sum by the array's address.
    norms: _Wide = np.sqrt((values * values).sum(axis=-1, keepdims=True))
    return values / np.maximum(norms, _MIN_NORM)


def _sigmoid(values: _Wide) -> _Wide:
    return np.exp(-np.logaddexp(0.0, -values))  # this form cannot overflow


def _softmax(values: _Wide) -> _Wide:
    powers = np.exp(values - values.max(axis=-1, keepdims=True))
    shares: _Wide = powers / powers.sum(axis=-1, keepdims=True)
    return shares


_ACTIVATIONS: dict[str, Callable[[_Wide], _Wide]] = {
    "none": lambda values: values,
    "normalize": _normalize,
    "sigmoid": _sigmoid,
    "softmax": _softmax,
}
