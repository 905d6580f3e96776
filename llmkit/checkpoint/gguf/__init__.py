"""Reads a GGUF file's configuration, tokenizer and list of tensors, without torch."""
