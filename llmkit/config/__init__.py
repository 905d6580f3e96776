"""Declares llmkit's options, in one frozen struct for each group of related options."""
