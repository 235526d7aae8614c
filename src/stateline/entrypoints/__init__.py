"""The ways in: `LLM`, `AsyncLLM` and the HTTP server. Each joins the frontend to an engine."""
