"""vLLM's places for `AsyncLLM` and the metrics' classes."""
