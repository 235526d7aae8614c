"""One prompt on its way through the engine: its sequences go in, and their updates come back."""

import time
from collections.abc import Iterator

from stateline.frontend.detokenizer import Detokenizer, special_tokens_in_stops
from stateline.frontend.prompts import Prompt
from stateline.frontend.tokenization.token_bytes import token_bytes, token_text
from stateline.frontend.tokenization.tokenizer import Tokenizer
from stateline.outputs import CompletionOutput, Logprob, RequestMetrics, RequestOutput
from stateline.protocol.engine_messages import EngineOutput, EngineRequest
from stateline.protocol.worker_messages import TokenLogprobs
from stateline.sampling_params import SamplingParams

# With an update for every token, a large batch of a small model would wait for the host.
_UNWATCHED_INTERVAL = 16


class RequestState:
    """Builds `output` from the updates of the prompt's `n` sequences."""

    def __init__(
        self, request_id: str, prompt: Prompt, params: SamplingParams, tokenizer: Tokenizer | None
    ) -> None:
        self._params = params
        self._prompt = prompt
        self._tokenizer = tokenizer = tokenizer if params.detokenize else None
        stop_tokens = special_tokens_in_stops(tokenizer, params) if tokenizer else {}
        self._detokenizers = [
            Detokenizer(tokenizer, params, prompt, stop_tokens) if tokenizer else None
            for _ in range(params.n)
        ]
        self._unfinished = params.n
        unscored: list[dict[int, Logprob] | None] = [None] * prompt.first_scored
        self.output = RequestOutput(
            request_id=request_id,
            prompt=prompt.text,
            prompt_token_ids=prompt.token_ids,
            prompt_logprobs=None if params.prompt_logprobs is None else unscored,
            outputs=[
                CompletionOutput(index, logprobs=None if params.logprobs is None else [])
                for index in range(params.n)
            ],
            metrics=RequestMetrics(arrival_time=time.time()),
            encoder_prompt=prompt.source.text if prompt.source else None,
            encoder_prompt_token_ids=prompt.source.token_ids if prompt.source else None,
        )

    def requests(
        self, ids: Iterator[int], eos_token_ids: frozenset[int], *, watched: bool
    ) -> list[EngineRequest]:
        """A job is `watched` if its output is read before it has finished."""
        prompt = self._prompt
        # The choices of an evaluation share all before the first position that they have scored.
        boundaries = (*prompt.boundaries, prompt.first_scored - 1)
        return [
            EngineRequest(
                next(ids),
                prompt.token_ids,
                self._params,
                eos_token_ids,
                choice,
                prompt.encoder_inputs,
                prompt.cache_salt,
                boundaries,
                prompt.first_scored,
                1 if watched or self._params.stop else _UNWATCHED_INTERVAL,
            )
            for choice in range(self._params.n)
        ]

    def absorb(self, choice: int, update: EngineOutput, now: float) -> bool:
        """Take in an update. Return whether a stop string ended its sequence, which the engine
        doesn't know until it is told to abort it."""
        self._note_times(update, now)
        if choice == 0:
            self.output.num_cached_tokens = update.cached_tokens
        if update.prompt_logprobs and self.output.prompt_logprobs is not None:
            self.output.prompt_logprobs += map(self._logprobs, update.prompt_logprobs)

        completion = self.output.outputs[choice]
        kept, stop = self._detokenize(choice, update)
        completion.token_ids += update.token_ids[:kept]
        if completion.logprobs is not None:
            scores = update.logprobs[:kept]
            completion.logprobs += map(self._logprobs, scores)
            so_far = completion.cumulative_logprob or 0.0
            completion.cumulative_logprob = so_far + sum(each.logprob for each in scores)

        if stop is not None:
            completion.finish_reason, completion.stop_reason = "stop", stop
        else:
            completion.finish_reason = update.finish_reason
            completion.stop_reason = update.error or update.stop_token_id
        if completion.finish_reason is not None:
            self._finish(choice, now)
        return stop is not None

    def settled_text(self, choice: int = 0) -> str:
        """Return the text so far that no later token can take back, for streaming."""
        completion, detokenizer = self.output.outputs[choice], self._detokenizers[choice]
        if detokenizer is None or completion.finished():
            return completion.text
        return detokenizer.settled_text()

    def reasoning_tokens(self, choice: int) -> int:
        """The tokens so far of a choice's think block, if its prompt has a `think_block`."""
        detokenizer = self._detokenizers[choice]
        return detokenizer.reasoning_tokens if detokenizer else 0

    def token_bytes(self, token_id: int) -> bytes | None:
        return token_bytes(self._tokenizer, token_id) if self._tokenizer else None

    def _detokenize(self, choice: int, update: EngineOutput) -> tuple[int, str | None]:
        """Return how many of the update's tokens count, and the stop string that they complete."""
        detokenizer = self._detokenizers[choice]
        if detokenizer is None:
            return len(update.token_ids), None
        shown = update.token_ids
        if update.finish_reason == "stop" and not self._params.include_stop_str_in_output:
            shown = shown[:-1]  # a stop token is left out of the text, as a stop string is
        if shown and (stopped := detokenizer.add(shown)):
            return stopped
        return len(update.token_ids), detokenizer.flush() if update.finish_reason else None

    def _logprobs(self, scores: TokenLogprobs) -> dict[int, Logprob]:
        def entry(token_id: int, logprob: float, rank: int) -> Logprob:
            text = None if self._tokenizer is None else token_text(self._tokenizer, token_id)
            return Logprob(logprob, rank, text)

        # Clients take the first key for the token that was chosen. A tie leaves its rank alone.
        entries = {scores.token_id: entry(scores.token_id, scores.logprob, scores.rank)}
        ranks = scores.top_ranks or range(1, len(scores.top_token_ids) + 1)
        others = zip(scores.top_token_ids, scores.top_logprobs, ranks, strict=True)
        for token_id, logprob, rank in others:
            entries.setdefault(token_id, entry(token_id, logprob, rank))
        return entries

    def _note_times(self, update: EngineOutput, now: float) -> None:
        metrics = self.output.metrics
        if metrics.first_scheduled_time is None and update.first_scheduled_time:
            metrics.first_scheduled_time = update.first_scheduled_time
            metrics.time_in_queue = update.first_scheduled_time - metrics.arrival_time
        if update.token_ids:
            metrics.last_token_time = now
            if metrics.first_token_time is None:
                metrics.first_token_time = now

    def _finish(self, choice: int, now: float) -> None:
        if (detokenizer := self._detokenizers[choice]) is not None:
            self.output.outputs[choice].text = detokenizer.text
        self._unfinished -= 1
        if not self._unfinished:
            self.output.finished = True
            self.output.metrics.finished_time = now
