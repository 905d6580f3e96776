"""Splits what a model writes into its reasoning, its answer and its tool calls.

A parser is a generator that is written as if it had the whole text. Its `TextCursor` suspends it
whenever it needs text that has not arrived. So streams and whole replies run the same code, and the
result does not depend on how the text was split.
"""
