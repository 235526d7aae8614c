"""The streaming interface, for programs that use asyncio."""

import asyncio
import os
import uuid
from collections.abc import AsyncGenerator, Callable
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

from stateline.config import checks
from stateline.config.arguments import check_arguments
from stateline.entrypoints.async_engine import AsyncEngine
from stateline.errors import InvalidArgumentError
from stateline.frontend.prompts import PromptArgument, tokenize_prompts
from stateline.frontend.request_state import RequestState
from stateline.frontend.tokenization.tokenizer import require_tokenizer
from stateline.outputs import Metric, RequestOutput
from stateline.protocol.worker_messages import ModelFacts
from stateline.sampling_params import SamplingParams


class AsyncLLM:
    """Loads a model in a process of its own, and streams outputs to one event loop's tasks.

    It takes `LLM`'s arguments, and blocks until the model is ready.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        tokenizer: str | os.PathLike[str] | None = None,
        **arguments: Any,
    ) -> None:
        self._engine = AsyncEngine(check_arguments(model, {"tokenizer": tokenizer, **arguments}))
        self._aborts: dict[str, Callable[[], None]] = {}  # of the open requests, by id

    @property
    def facts(self) -> ModelFacts:
        """What was chosen at start-up: the device, the dtypes and the limits."""
        return self._engine.facts

    async def generate(
        self,
        prompt: PromptArgument,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yield the output so far whenever it grows. Closing the generator stops the work."""
        name = uuid.uuid4().hex if request_id is None else checks.text("request_id", request_id)
        if name in self._aborts:
            raise InvalidArgumentError(f"The request {name!r} is still running. Use another id.")
        aborted_early = asyncio.Event()  # while the prompt is being tokenised
        self._aborts[name] = aborted_early.set
        try:
            request = await asyncio.to_thread(self._prepare, prompt, sampling_params)
            request.output.request_id = name
            if aborted_early.is_set():
                yield _copy_output(request)
                return
            with self._engine.running([request]) as stream:
                self._aborts[name] = partial(self._engine.abort, stream)
                async for _ in stream:
                    yield _copy_output(request)
        finally:
            del self._aborts[name]

    async def abort(self, request_id: str) -> None:
        """End a request's stream, if it is running. Its last output isn't `finished`."""
        if abort := self._aborts.get(request_id):
            abort()

    async def check_health(self) -> None:
        """Raise `EngineDeadError` if the engine's process has ended, or it has lost a rank."""
        self._engine.listen()
        self._engine.check_health()

    async def reset_prefix_cache(self) -> None:
        """Forget every prefix and image, except those that running requests hold."""
        self._engine.reset_prefix_cache()

    def get_tokenizer(self) -> Any:
        """Return the model's transformers tokenizer."""
        return require_tokenizer(self._engine.tokenizer, "get_tokenizer()").pretrained

    def get_metrics(self) -> list[Metric]:
        """Return counters and gauges under vLLM's names."""
        return self._engine.metrics()

    def shutdown(self) -> None:
        """End the engine's process. Open requests raise `EngineDeadError`."""
        self._engine.close()

    def __enter__(self) -> "AsyncLLM":
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def _prepare(self, prompt: PromptArgument, params: SamplingParams | None) -> RequestState:
        prompts = tokenize_prompts([prompt], self._engine.tokenizer)
        return self._engine.inputs.process(prompts, params)[0]


def _copy_output(request: RequestState) -> RequestOutput:
    """Return a copy of the output so far, since the original goes on growing."""
    output = request.output
    choices = [
        replace(
            choice,
            text=request.settled_text(choice.index),
            token_ids=copy(choice.token_ids),
            logprobs=copy(choice.logprobs),
        )
        for choice in output.outputs
    ]
    return replace(output, outputs=choices, metrics=copy(output.metrics))
