"""`Logprob`, where vLLM's programs import it from."""

from stateline.outputs import Logprob

__all__ = ["Logprob"]
