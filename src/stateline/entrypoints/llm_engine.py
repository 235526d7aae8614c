"""The offline engine, which `LLM` and the commands step until a batch is done."""

import gc
import threading
from collections.abc import Callable
from typing import Any

from stateline.config.arguments import Settings
from stateline.engine.client.core_client import InprocClient
from stateline.entrypoints.base_engine import BaseEngine
from stateline.errors import EngineUnavailableError, UnsupportedArgumentError
from stateline.executor.base import Executor
from stateline.frontend.request_state import RequestState
from stateline.protocol.engine_messages import EngineStatus
from stateline.protocol.worker_messages import ModelFacts


class LLMEngine(BaseEngine[InprocClient]):
    """An engine in this process. It has no reference cycle, so dropping it frees the device."""

    def __init__(self, settings: Settings) -> None:
        if settings.engine.data_parallel_size > 1:
            raise UnsupportedArgumentError(
                "data_parallel_size must be 1 for an engine in this process. For replicas, use "
                "`stateline serve`, `stateline run-batch` or AsyncLLM."
            )
        super().__init__(settings, InprocClient())
        self._lock = threading.Lock()

    @property
    def model_executor(self) -> Executor:
        """vLLM's name, through which trainers reach `driver_worker`."""
        return self.client.core.executor

    @property
    def model_config(self) -> ModelFacts:
        """vLLM's name, from which trainers read `max_model_len`."""
        return self.facts

    def run(
        self,
        requests: list[RequestState],
        *,
        on_finished: Callable[[int], None] | None = None,
        on_step: Callable[[], None] | None = None,
    ) -> None:
        """Fill in every request's output. `on_finished` is told how many a step completed."""
        with self._lock:
            if not (status := self._status()).can_generate:
                raise EngineUnavailableError(
                    status.refusal or "The engine is paused. Call wake_up."
                )
            try:
                self.submit(requests, streamed=on_step is not None)
                while self.client.has_work:
                    finished = self.step()
                    if on_finished and finished:
                        on_finished(finished)
                    if on_step:
                        on_step()
            except BaseException:  # Ctrl-C too, which can strike in the middle of a step
                self._reset()
                raise

    def step(self) -> int:
        """Run one step, and return how many requests it finished."""
        # The garbage collector would promote the step's short-lived objects, and so bring on full
        # collections, each of which walks all of torch while the device waits.
        was_enabled = gc.isenabled()
        try:
            gc.disable()
            return self._process(self.client.step()).finished
        finally:
            if was_enabled:
                gc.enable()

    def reset_prefix_cache(self) -> None:
        with self._lock:
            self.client.reset_prefix_cache()

    def reset_encoder_cache(self) -> None:
        """Trainers call this too. An encoder's outputs are in the prefix cache."""
        self.reset_prefix_cache()

    def call(self, method: str, *args: object) -> list[Any]:
        """Call a method of the engine, between two batches."""
        with self._lock:
            self._status()
            return self.client.call(method, *args)

    def is_sleeping(self) -> bool:
        with self._lock:
            return self._status().is_sleeping

    def _status(self) -> EngineStatus:
        if self.client.has_work:  # a second Ctrl-C cut the last run's reset short
            self._reset()
        return EngineStatus.worst_of(self.client.call("status"))

    def _reset(self) -> None:
        self.outputs.open.clear()
        self.client.core.reset()
