"""KV blocks in host memory, on disk and in Redis."""
