"""Detects a failure, finds its cause, decides how to go on, and writes its dump."""
