"""The streaming interface, for programs that use asyncio."""

import asyncio
import os
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from stateline.config import checks
from stateline.config.arguments import check_arguments
from stateline.config.checks import Fixed
from stateline.entrypoints.async_engine import AsyncEngine
from stateline.entrypoints.async_rollouts import AsyncRollouts
from stateline.errors import InvalidArgumentError
from stateline.frontend.output_reader import OutputReader
from stateline.frontend.prompts import PromptArgument, read_tokenization_kwargs, tokenize_prompts
from stateline.frontend.request_state import RequestState
from stateline.frontend.tokenization.tokenizer import require_tokenizer
from stateline.inputs import LoRARequest
from stateline.outputs import Metric, RequestOutput
from stateline.protocol.worker_messages import ModelFacts
from stateline.sampling_params import SamplingParams
from stateline.utils import random_uuid

if TYPE_CHECKING:
    from stateline.engine.arg_utils import EngineArgs


class AsyncLLM(AsyncRollouts):
    """Loads a model in a process of its own, and streams outputs to one event loop's tasks.

    It takes `LLM`'s arguments, and blocks until the model is ready.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        tokenizer: str | os.PathLike[str] | None = None,
        **arguments: Any,
    ) -> None:
        super().__init__(AsyncEngine(check_arguments(model, {"tokenizer": tokenizer, **arguments})))
        self._aborts: dict[str, list[Callable[[], None]]] = {}  # what ends each open request

    @classmethod
    def from_engine_args(cls, engine_args: "EngineArgs", **others: object) -> Self:
        fixed = {
            "start_engine_loop": Fixed((False, True), "it takes True or False"),
            "stat_loggers": Fixed((None, []), "metrics come from get_metrics()"),
        }
        checks.other_arguments("from_engine_args", others, fixed, ["usage_context"])
        return cls(**vars(engine_args))

    @property
    def facts(self) -> ModelFacts:
        """What was chosen at start-up: the device, the dtypes and the limits."""
        return self._engine.facts

    async def generate(
        self,
        prompt: PromptArgument,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
        data_parallel_rank: int | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        trace_headers: Mapping[str, str] | None = None,
        **others: object,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yield results as the output grows. Closing the generator stops the work.

        The parameters' `output_kind` says what each result holds.
        """
        checks.other_arguments("generate", others, {})
        name = random_uuid() if request_id is None else checks.text("request_id", request_id)
        if name in self._aborts:
            raise InvalidArgumentError(f"The request {name!r} is still running. Use another id.")
        aborted = asyncio.Event()
        self._aborts[name] = [aborted.set]
        try:
            request = await asyncio.to_thread(
                self._prepare, prompt, sampling_params, priority, tokenization_kwargs
            )
            if lora_request is not None:
                adapters = self._engine.inputs.adapters
                await asyncio.to_thread(adapters.assign, [request], lora_request)
            request.output.request_id = name
            self._engine.pin([request], "data_parallel_rank", data_parallel_rank)
            request.trace_headers = _texts("trace_headers", trace_headers or {})
            reader = OutputReader(request)
            if aborted.is_set():  # while the prompt was being tokenised
                yield reader.read(is_aborted=True)
                return
            with self._engine.running([request]) as stream:
                self._aborts[name].append(partial(self._engine.abort, stream))
                async for _ in stream:
                    if aborted.is_set() or reader.is_due:
                        yield reader.read(is_aborted=aborted.is_set())
        finally:
            del self._aborts[name]

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """End a request, or several. What hadn't finished gets `finish_reason="abort"`."""
        for name in [request_id] if isinstance(request_id, str) else request_id:
            for step in self._aborts.get(name, ()):
                step()

    async def check_health(self) -> None:
        """Raise `EngineDeadError` if the engine's process has ended, or it has lost a rank."""
        self._engine.listen()
        self._engine.check_health()

    async def reset_prefix_cache(
        self, reset_running_requests: bool = False, reset_connector: bool = False
    ) -> bool:
        """Forget every prefix and image, in the host tier too. Return True.

        Running requests keep theirs, unless `reset_running_requests` has them computed again.
        """
        self._engine.reset_prefix_cache()
        if checks.flag("reset_running_requests", reset_running_requests):
            await self._engine.call("recompute_all")
        return True

    async def add_lora(self, lora_request: LoRARequest) -> bool:
        """Read and check an adapter ahead of its first request. Return True."""
        await asyncio.to_thread(self._engine.inputs.adapters.add, lora_request)
        return True

    async def remove_lora(self, lora_id: int) -> bool:
        """Drop an adapter from host memory. Return whether it was there. Open requests go on."""
        return self._engine.inputs.adapters.remove(checks.integer("lora_id", lora_id))

    async def list_loras(self) -> set[int]:
        """Return the ids of the adapters in host memory, which a request may have added too."""
        return self._engine.inputs.adapters.ids()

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

    def _prepare(
        self, prompt: PromptArgument, params: object, priority: int, tokenization_kwargs: object
    ) -> RequestState:
        encoding = read_tokenization_kwargs(tokenization_kwargs, self.facts.max_model_len)
        prompts = tokenize_prompts(
            [prompt],
            self._engine.tokenizer,
            add_special_tokens=encoding.add_special_tokens,
            truncation=encoding.truncation,
        )
        return self._engine.inputs.process(prompts, params, priority)[0]


def _texts(name: str, given: object) -> dict[str, str]:
    return {key: checks.text(name, value) for key, value in checks.mapping(name, given).items()}
