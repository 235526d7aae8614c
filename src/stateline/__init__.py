"""LLM inference for recurrent, hybrid and attention models, with vLLM's interface."""

from importlib import import_module
from typing import TYPE_CHECKING

from stateline.config.plugins import register_model
from stateline.config.structured_outputs import StructuredOutputsParams
from stateline.errors import (
    ContextLengthError,
    EngineDeadError,
    EngineUnavailableError,
    GenerationError,
    InvalidArgumentError,
    ModelLoadError,
    NotEnoughMemoryError,
    StatelineError,
    UnsupportedArgumentError,
    WorkerCallError,
)
from stateline.inputs import PromptType, TextPrompt, TokensPrompt
from stateline.outputs import CompletionOutput, Logprob, RequestMetrics, RequestOutput
from stateline.sampling_params import SamplingParams

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "AsyncLLMEngine",
    "CompletionOutput",
    "ContextLengthError",
    "EngineArgs",
    "EngineDeadError",
    "EngineUnavailableError",
    "GenerationError",
    "InvalidArgumentError",
    "Logprob",
    "ModelLoadError",
    "NotEnoughMemoryError",
    "PromptType",
    "RequestMetrics",
    "RequestOutput",
    "SamplingParams",
    "StatelineError",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "UnsupportedArgumentError",
    "WorkerCallError",
    "register_model",
]

# LLM brings in torch, which takes seconds; the scheduler and `--help` do without.
_IMPORTED_LATE = {
    "AsyncEngineArgs": "engine.arg_utils",
    "AsyncLLM": "entrypoints.async_llm",
    "AsyncLLMEngine": "engine.async_llm_engine",
    "EngineArgs": "engine.arg_utils",
    "LLM": "entrypoints.llm",
}

if TYPE_CHECKING:
    from stateline.engine.arg_utils import AsyncEngineArgs, EngineArgs
    from stateline.engine.async_llm_engine import AsyncLLMEngine
    from stateline.entrypoints.async_llm import AsyncLLM
    from stateline.entrypoints.llm import LLM
else:

    def __getattr__(name: str) -> object:
        if name not in _IMPORTED_LATE:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_IMPORTED_LATE[name]}"), name)
