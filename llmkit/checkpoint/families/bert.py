"""BERT. Its classifier reads the output of the pooler, which is a dense layer with a tanh."""

from llmkit.checkpoint.encoders import encoder_family

FAMILY = encoder_family(
    "bert", "Bert", tensor_prefix="bert", classifier=("pooler.dense", "classifier")
)
