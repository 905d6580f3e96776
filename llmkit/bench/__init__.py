"""The benchmarks. `offline` and `kernels` run llmkit's own code; the rest work with any server."""
