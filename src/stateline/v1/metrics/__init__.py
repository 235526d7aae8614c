"""vLLM's place for the metrics' classes."""
