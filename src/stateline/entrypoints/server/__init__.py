"""OpenAI's API over an engine in another process: through HTTP, or from a file of requests."""
