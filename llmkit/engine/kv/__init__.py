"""The host's accounting of the KV cache: blocks, cache groups, the prefix cache and tiers."""
