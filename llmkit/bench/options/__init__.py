"""The options of the `llmkit bench` commands."""
