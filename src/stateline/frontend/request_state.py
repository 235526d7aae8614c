"""A request in the frontend: a prompt, its `n` choices, and their results so far."""

import time
from collections.abc import Mapping

from stateline.errors import InvalidArgumentError, StatelineError
from stateline.frontend.detokenizer import Detokenizer, special_tokens_in_stops
from stateline.frontend.prompts import Prompt
from stateline.frontend.tokenization.tokenizer import Tokenizer
from stateline.inputs import LoRARequest
from stateline.outputs import CompletionOutput, Logprob, RequestMetrics, RequestOutput
from stateline.protocol.adapters import Adapter
from stateline.protocol.engine_messages import EngineOutput
from stateline.protocol.worker_messages import TokenLogprobs
from stateline.sampling_params import SamplingParams


class RequestState:
    """Accumulates the engine's outputs for one request into `output`, detokenising as it goes."""

    def __init__(
        self,
        request_id: str,
        prompt: Prompt,
        params: SamplingParams,
        tokenizer: Tokenizer | None,
        priority: int = 0,
    ) -> None:
        self.params = params
        self.priority = priority
        self.data_parallel_rank: int | None = None  # the replica that the caller asks for
        self.replica = 0  # the one that it was sent to
        self.prompt = prompt
        self.adapter: Adapter | None = None
        self.sequence_ids = range(0)  # one for each choice, once it is submitted
        self.trace_headers: Mapping[str, str] = {}  # which name its span's parent
        self.error: StatelineError | None = None  # why it failed, if it did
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
        )
        if encoder := prompt.encoder_prompt:
            self.output.encoder_prompt = encoder.text
            self.output.encoder_prompt_token_ids = encoder.token_ids

    @property
    def num_prompt_tokens(self) -> int:
        return len(self.output.prompt_token_ids) + len(self.output.encoder_prompt_token_ids or ())

    def finish_reasons(self) -> list[str]:
        """Say how each choice ended, for operators. A caller's own fault is only an abort."""
        is_ours = self.error and not isinstance(self.error, InvalidArgumentError)
        cut_short = "error" if is_ours else "abort"
        reasons = (choice.finish_reason for choice in self.output.outputs)
        return [reason if reason in ("stop", "length") else cut_short for reason in reasons]

    def use_adapter(self, named: LoRARequest, adapter: Adapter) -> None:
        self.output.lora_request, self.adapter = named, adapter

    def add_output(self, choice: int, new: EngineOutput, now: float) -> bool:
        """Append new tokens to a choice. Return True if a stop string ended it.

        The engine sees no text, so the caller must then abort that sequence.
        """
        self._note_times(new, now)
        if new.replica is not None:
            self.replica = new.replica
        if choice == 0 and new.first_scheduled_time:  # an abort doesn't know the count
            self.output.num_cached_tokens = new.num_cached_tokens
        if new.prompt_logprobs and self.output.prompt_logprobs is not None:
            self.output.prompt_logprobs += map(self._logprobs, new.prompt_logprobs)

        completion = self.output.outputs[choice]
        kept, stop = self._detokenize(choice, new)
        completion.token_ids += new.token_ids[:kept]
        self.output.metrics.num_generation_tokens += kept
        if completion.logprobs is not None:
            logprobs = new.logprobs[:kept]
            completion.logprobs += map(self._logprobs, logprobs)
            so_far = completion.cumulative_logprob or 0.0
            completion.cumulative_logprob = so_far + sum(each.logprob for each in logprobs)

        if stop is not None:
            completion.finish_reason, completion.stop_reason = "stop", stop
        else:
            completion.finish_reason = new.finish_reason
            completion.stop_reason = new.error or new.stop_token_id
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
        """Count the tokens so far in a choice's think block. It is 0 without a reasoning parser."""
        detokenizer = self._detokenizers[choice]
        return detokenizer.reasoning_tokens if detokenizer else 0

    def token_bytes(self, token_id: int) -> bytes | None:
        return self._tokenizer.token_bytes(token_id) if self._tokenizer else None

    def _detokenize(self, choice: int, new: EngineOutput) -> tuple[int, str | None]:
        """Return how many of the new tokens count, and the stop string that they complete."""
        detokenizer = self._detokenizers[choice]
        if detokenizer is None:
            return len(new.token_ids), None
        shown = new.token_ids
        if new.finish_reason == "stop" and not self.params.include_stop_str_in_output:
            shown = shown[:-1]  # a stop token is left out of the text, as a stop string is
        if shown and (stopped := detokenizer.add(shown)):
            return stopped
        return len(new.token_ids), detokenizer.flush() if new.finish_reason else None

    def _logprobs(self, position: TokenLogprobs) -> dict[int, Logprob]:
        """Convert one position's logprobs to the dict that `RequestOutput` holds."""

        def entry(token_id: int, logprob: float, rank: int) -> Logprob:
            text = self._tokenizer.escaped_token_text(token_id) if self._tokenizer else None
            return Logprob(logprob, rank, text)

        # Clients take the first key for the token that was chosen. A tie leaves its rank alone.
        entries = {position.token_id: entry(position.token_id, position.logprob, position.rank)}
        ranks = position.top_ranks or range(1, len(position.top_token_ids) + 1)
        others = zip(position.top_token_ids, position.top_logprobs, ranks, strict=True)
        for token_id, logprob, rank in others:
            entries.setdefault(token_id, entry(token_id, logprob, rank))
        return entries

    def _note_times(self, new: EngineOutput, now: float) -> None:
        metrics = self.output.metrics
        if metrics.first_scheduled_time is None and new.first_scheduled_time:
            metrics.first_scheduled_time = new.first_scheduled_time
            metrics.time_in_queue = new.first_scheduled_time - metrics.arrival_time
        if new.token_ids:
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
