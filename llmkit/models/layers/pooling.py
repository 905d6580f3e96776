"""The linear layers that follow a model's pooling: Dense modules, or a classification head."""

from typing import NamedTuple

from llmkit.checkpoint.sharding import Axis
from llmkit.checkpoint.spec import Activation, ModelSpec
from llmkit.kernels.operands import Matrix
from llmkit.models.loader.catalog import WeightLoader
from llmkit.models.loader.formats import OutputRows


class PoolingLayer(NamedTuple):
    """A matrix, and the function that follows it."""

    matrix: Matrix
    activation: Activation | None = None


def load_pooling_layers(weights: WeightLoader, spec: ModelSpec) -> list[PoolingLayer]:
    """Load the layers in order. They are small, so each rank has all of them."""
    assert spec.pooling
    pooling, inputs, layers = spec.pooling, Axis.whole(spec.hidden_size), []
    if pooling.label_tokens:
        table = "model.embed_tokens" if spec.tied_embeddings else "lm_head"
        rows = [OutputRows(table, Axis.one(spec.vocab_size, t)) for t in pooling.label_tokens]
        if pooling.contrasts_tokens:
            return [PoolingLayer(weights.difference(rows[1], rows[0], inputs))]
        return [PoolingLayer(weights.matrix(rows, inputs))]
    for dense in pooling.dense:
        outputs = Axis.whole(dense.outputs)
        matrix = weights.matrix([OutputRows(dense.name, outputs)], inputs, bias=dense.bias)
        layers.append(PoolingLayer(matrix, dense.activation))
        inputs = outputs
    return layers
