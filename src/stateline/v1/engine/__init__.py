"""vLLM's place for `AsyncLLM`."""
