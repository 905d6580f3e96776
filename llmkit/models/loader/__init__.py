"""Reads a checkpoint's tensors, and shards and packs them for a rank."""
