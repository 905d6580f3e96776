"""RoBERTa: a BERT whose positions start after the padding token's id."""

from llmkit.checkpoint.encoders import encoder_family

FAMILY = encoder_family(
    "roberta",
    "Roberta",
    tensor_prefix="roberta",
    classifier=("classifier.dense", "classifier.out_proj"),
    positions_follow_padding=True,
)
