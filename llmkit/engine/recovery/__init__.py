"""Detects a failure, finds its cause, decides how to continue, and writes its dump."""
