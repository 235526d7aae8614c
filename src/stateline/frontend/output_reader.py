"""Makes the results that `AsyncLLM` yields. They are copies, since the output goes on growing."""

from copy import copy
from dataclasses import replace

from stateline.frontend.request_state import RequestState
from stateline.outputs import CompletionOutput, RequestOutput
from stateline.sampling_params import RequestOutputKind


class OutputReader:
    """Reads one request's output, whole or as deltas, as its `output_kind` says."""

    def __init__(self, request: RequestState) -> None:
        self._request = request
        self._kind = request.params.output_kind
        self._last: list[CompletionOutput] = []  # each choice in full, as of the last delta

    @property
    def is_due(self) -> bool:
        return self._request.output.finished or self._kind is not RequestOutputKind.FINAL_ONLY

    def read(self, *, is_aborted: bool) -> RequestOutput:
        output = self._request.output
        choices = [self._copy(choice, is_aborted) for choice in output.outputs]
        result = replace(output, outputs=choices, metrics=copy(output.metrics))
        result.finished |= is_aborted
        if self._kind is RequestOutputKind.DELTA:
            if self._last:
                result.prompt_logprobs = None
            last = self._last or [CompletionOutput(choice.index) for choice in choices]
            deltas = map(_since, last, choices)
            result.outputs = [delta for delta in deltas if delta]
            self._last = choices
        return result

    def _copy(self, choice: CompletionOutput, is_aborted: bool) -> CompletionOutput:
        return replace(
            choice,
            text=self._request.settled_text(choice.index),
            token_ids=copy(choice.token_ids),
            logprobs=copy(choice.logprobs),
            finish_reason=choice.finish_reason or ("abort" if is_aborted else None),
        )


def _since(before: CompletionOutput, now: CompletionOutput) -> CompletionOutput | None:
    """Return what a choice has gained, or None if that is nothing."""
    seen = len(before.token_ids)
    if seen == len(now.token_ids) and before.finish_reason == now.finish_reason:
        return None
    return replace(
        now,
        text=now.text[len(before.text) :],
        token_ids=now.token_ids[seen:],
        logprobs=now.logprobs and now.logprobs[seen:],
    )
