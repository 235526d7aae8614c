"""LLM inference for recurrent, hybrid and attention models, with vLLM's interface."""

from typing import TYPE_CHECKING

from stateline.errors import (
    InvalidArgumentError,
    ModelLoadError,
    NotEnoughMemoryError,
    StatelineError,
    UnsupportedArgumentError,
)
from stateline.outputs import CompletionOutput, Logprob, RequestMetrics, RequestOutput
from stateline.plugins import register_model
from stateline.sampling_params import SamplingParams

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "CompletionOutput",
    "InvalidArgumentError",
    "Logprob",
    "ModelLoadError",
    "NotEnoughMemoryError",
    "RequestMetrics",
    "RequestOutput",
    "SamplingParams",
    "StatelineError",
    "UnsupportedArgumentError",
    "register_model",
]

if TYPE_CHECKING:
    from stateline.llm import LLM
else:

    def __getattr__(name: str) -> object:
        # LLM brings in torch, which takes seconds; the scheduler and `--help` do without.
        if name == "LLM":
            from stateline.llm import LLM

            return LLM
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
