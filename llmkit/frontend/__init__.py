"""Text in and text out. The HTTP routes, batch files, the command line and `LLM` all use it."""
