"""The values with which a vLLM command line asks for the default of a flag that llmkit has."""

# The flags that restrict access are left out. A script's unset variable must not open the server.
_OPTIONAL = (
    *("--host", "--root-path", "--disable-access-log-for-endpoints", "--served-model-name"),
    *("--revision", "--download-dir", "--tokenizer", "--chat-template", "--tool-call-parser"),
    *("--quantization", "--max-model-len", "--max-num-seqs", "--max-num-batched-tokens"),
    *("--block-size", "--gpu-memory-utilization", "--kv-cache-memory-bytes"),
    *("--num-gpu-blocks-override", "--kv-offloading-size", "--distributed-executor-backend"),
    *("--spec-method", "--spec-model", "--spec-tokens"),
    *("--lora-modules", "--lora-target-modules", "--max-cpu-loras"),
    *("--allowed-media-domains", "--allowed-local-media-path"),  # whose defaults allow nothing
)

UNSET_WORDS = frozenset(
    (
        *(f"{flag}=None" for flag in _OPTIONAL),
        *(f"--reasoning-parser={text}" for text in ("", "none", "None")),
        *(f"--hf-token={text}" for text in ("true", "True", "None")),  # true is the saved login
    )
)
