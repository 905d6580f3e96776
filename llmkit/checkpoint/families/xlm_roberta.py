"""XLM-RoBERTa: a RoBERTa with a multilingual vocabulary."""

from llmkit.checkpoint.encoders import encoder_family

FAMILY = encoder_family(
    "xlm-roberta",
    "XLMRoberta",
    tensor_prefix="roberta",
    classifier=("classifier.dense", "classifier.out_proj"),
    positions_follow_padding=True,
)
