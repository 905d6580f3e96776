"""The host's accounting of the KV cache: blocks, the prefix cache, snapshots and tiers."""
