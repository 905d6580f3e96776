"""Splits what a model writes into its reasoning, its answer and its tool calls.

A parser is a generator that reads as if it had the whole text, and that its `Reader` suspends
wherever the text so far cannot decide. So streams and whole replies run the same code, and where
the text was cut makes no difference.
"""
