"""`LoRARequest`, where vLLM's programs import it from."""

from stateline.inputs import LoRARequest

__all__ = ["LoRARequest"]
