"""The engine takes token ids and generates token ids. Only its `worker` package imports torch."""
