"""Routes the engine's outputs to their requests, and counts what has finished."""

import time
from typing import NamedTuple

from stateline.console import logger
from stateline.errors import GenerationError, InvalidArgumentError, StatelineError
from stateline.frontend.request_state import RequestState
from stateline.outputs import Counter, Gauge, Metric, Vector
from stateline.protocol.engine_messages import EngineOutput, EngineStats


class RequestListener:
    """Is told of each request's progress, as metrics and traces are."""

    def on_tokens(self, request: RequestState, count: int, gaps: list[float]) -> None:
        """One of its choices has new tokens. `gaps` are the seconds between their steps."""

    def on_first_token(self, request: RequestState) -> None:
        """Its prompt has been computed."""

    def on_ended(self, request: RequestState) -> None:
        """It has finished, failed or been aborted."""


class ChoiceUpdate(NamedTuple):
    """A choice that has new tokens, or has failed."""

    request: RequestState
    choice: int
    error: StatelineError | None


class ProcessedOutputs(NamedTuple):
    updates: list[ChoiceUpdate]
    finished: int  # requests
    to_abort: list[int]  # sequences that a stop string ended, which the engine still runs


class OutputProcessor:
    """Knows every open request, offline and in the server alike."""

    def __init__(self) -> None:
        self.open: dict[int, RequestState] = {}  # by the ids of their unfinished sequences
        self.listeners: list[RequestListener] = []
        self._last_token_times: dict[int, float] = {}  # by sequence, for the listeners
        self._successes = self._prompt_tokens = self._generation_tokens = 0

    def add(self, requests: list[RequestState]) -> None:
        self.open |= {id_: request for request in requests for id_ in request.sequence_ids}

    def remove(
        self, requests: list[RequestState], error: StatelineError | None = None
    ) -> list[int]:
        """Forget the requests. Return their unfinished sequences, for the engine to abort."""
        unfinished = []
        for request in requests:
            if ids := [id_ for id_ in request.sequence_ids if id_ in self.open]:
                for sequence_id in ids:
                    self._close(sequence_id)
                request.error = request.error or error
                for listener in self.listeners:
                    listener.on_ended(request)
                unfinished += ids
        return unfinished

    def process(self, outputs: list[EngineOutput]) -> ProcessedOutputs:
        """Add each output to its request's result."""
        updates, finished, to_abort, now = [], 0, [], time.time()
        for new in outputs:
            if not (request := self.open.get(new.sequence_id)):
                continue  # it was aborted while this output was on its way
            result, choice = request.output, new.sequence_id - request.sequence_ids.start
            is_first = result.metrics.first_token_time is None
            if request.add_output(choice, new, now):
                to_abort.append(new.sequence_id)
            if new.finish_reason or new.token_ids:
                updates.append(ChoiceUpdate(request, choice, _noted_error(request, new)))
            if self.listeners and new.token_ids:
                self._report_tokens(request, new, is_first, now)
            if result.outputs[choice].finish_reason:
                self._close(new.sequence_id)
            if result.finished:
                self._count_finished(request)
                finished += 1
        return ProcessedOutputs(updates, finished, to_abort)

    def metrics(self, model_name: str, stats: EngineStats) -> list[Metric]:
        """Return the totals and the engine's `stats`, under vLLM's names."""
        readings = [
            (Gauge, "num_requests_running", stats.running),
            (Gauge, "num_requests_waiting", stats.waiting),
            (Gauge, "kv_cache_usage_perc", stats.arena_usage),
            (Counter, "prompt_tokens", self._prompt_tokens),
            (Counter, "generation_tokens", self._generation_tokens),
            (Counter, "request_success", self._successes),
            (Counter, "num_preemptions", stats.preemptions),
            (Counter, "prefix_cache_queries", stats.prefix_cache_queries),
            (Counter, "prefix_cache_hits", stats.prefix_cache_hits),
            (Counter, "external_prefix_cache_queries", stats.external_prefix_cache_queries),
            (Counter, "external_prefix_cache_hits", stats.external_prefix_cache_hits),
            (Counter, "spec_decode_num_drafts", stats.spec_decode_num_drafts),
            (Counter, "spec_decode_num_draft_tokens", stats.spec_decode_num_draft_tokens),
            (Counter, "spec_decode_num_accepted_tokens", stats.spec_decode_num_accepted_tokens),
        ]
        labels = {"model_name": model_name}
        metrics = [kind(f"vllm:{name}", value, dict(labels)) for kind, name, value in readings]
        if accepted := stats.spec_decode_num_accepted_tokens_per_pos:
            name = "vllm:spec_decode_num_accepted_tokens_per_pos"
            metrics.append(Vector(name, sum(accepted), labels, accepted))
        return metrics

    def _close(self, sequence_id: int) -> None:
        del self.open[sequence_id]
        self._last_token_times.pop(sequence_id, None)

    def _report_tokens(
        self, request: RequestState, new: EngineOutput, is_first: bool, now: float
    ) -> None:
        last = self._last_token_times.get(new.sequence_id)
        self._last_token_times[new.sequence_id] = now
        # Joined outputs share the wait evenly. Those that came with the first token had none.
        gaps = [0.0] * (new.steps - 1) if last is None else [(now - last) / new.steps] * new.steps
        for listener in self.listeners:
            listener.on_tokens(request, len(new.token_ids), gaps)
            if is_first:
                listener.on_first_token(request)

    def _count_finished(self, request: RequestState) -> None:
        self._prompt_tokens += request.num_prompt_tokens
        self._generation_tokens += request.output.metrics.num_generation_tokens
        self._successes += request.error is None
        for listener in self.listeners:
            listener.on_ended(request)


def _noted_error(request: RequestState, new: EngineOutput) -> StatelineError | None:
    """Return the output's error, if any. A request's first one is kept, and logged."""
    if not new.error:
        return None
    error = (InvalidArgumentError if new.is_callers_fault else GenerationError)(new.error)
    if not request.error:
        request.error = error
        if new.is_callers_fault:  # the message quotes the grammar
            logger.warning("Request %r failed on its own grammar.", request.output.request_id)
        else:
            logger.error("Request %r failed: %r", request.output.request_id, new.error)
    return error
