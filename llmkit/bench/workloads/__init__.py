"""The workloads: the prompts, output lengths and times that a benchmark sends."""
