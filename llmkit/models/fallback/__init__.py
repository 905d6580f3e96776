"""Runs a model that has no native family with transformers' code, on llmkit's cache and kernels."""
