"""Embeddings, classes and scores: what a pooling model gives in place of generated text."""
