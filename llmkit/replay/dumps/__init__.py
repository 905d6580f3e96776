"""Explains, replays, minimizes and scrubs llmkit's dumps."""
