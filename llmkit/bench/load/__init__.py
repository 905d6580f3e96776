"""The load generator: sends requests on schedule and times their streamed responses."""
