"""LLM inference for recurrent, hybrid and attention models, with vLLM's interface."""

from typing import TYPE_CHECKING

from stateline.config.plugins import register_model
from stateline.config.structured_outputs import StructuredOutputsParams
from stateline.errors import (
    ContextLengthError,
    EngineDeadError,
    GenerationError,
    InvalidArgumentError,
    ModelLoadError,
    NotEnoughMemoryError,
    StatelineError,
    UnsupportedArgumentError,
)
from stateline.outputs import CompletionOutput, Logprob, RequestMetrics, RequestOutput
from stateline.sampling_params import SamplingParams

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "AsyncLLM",
    "CompletionOutput",
    "ContextLengthError",
    "EngineDeadError",
    "GenerationError",
    "InvalidArgumentError",
    "Logprob",
    "ModelLoadError",
    "NotEnoughMemoryError",
    "RequestMetrics",
    "RequestOutput",
    "SamplingParams",
    "StatelineError",
    "StructuredOutputsParams",
    "UnsupportedArgumentError",
    "register_model",
]

if TYPE_CHECKING:
    from stateline.entrypoints.async_llm import AsyncLLM
    from stateline.entrypoints.llm import LLM
else:

    def __getattr__(name: str) -> object:
        # LLM brings in torch, which takes seconds; the scheduler and `--help` do without.
        if name == "LLM":
            from stateline.entrypoints.llm import LLM

            return LLM
        if name == "AsyncLLM":
            from stateline.entrypoints.async_llm import AsyncLLM

            return AsyncLLM
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
