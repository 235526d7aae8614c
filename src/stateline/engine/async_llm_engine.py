"""`AsyncLLM`, under vLLM's older name and place. The engine itself never imports this."""

from stateline.entrypoints.async_llm import AsyncLLM as AsyncLLMEngine

__all__ = ["AsyncLLMEngine"]
