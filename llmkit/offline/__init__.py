"""Runs a file of requests through the same code as the API, and writes a resumable output file."""
