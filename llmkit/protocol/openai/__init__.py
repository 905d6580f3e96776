"""The OpenAI API with vLLM's extensions. The server and batch files both use it."""
