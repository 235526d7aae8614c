"""`AsyncLLM`, where vLLM's programs import it from."""

from stateline.entrypoints.async_llm import AsyncLLM

__all__ = ["AsyncLLM"]
