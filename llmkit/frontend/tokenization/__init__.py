"""Loads a model's tokenizer, and turns tokens back into text."""
