"""A sequence: one of a request's `n` choices, as the scheduler tracks it."""

from copy import copy
from functools import cached_property

from stateline.cache.host_tier import HostLoad
from stateline.cache.manager import CacheManager, SequencePages
from stateline.cache.page_pool import CachedEncoderOutput
from stateline.cache.radix_tree import Keys, RadixNode
from stateline.cache.snapshot_policy import PrefixHashes, SnapshotPoint
from stateline.engine.cache_keys import prompt_keys
from stateline.protocol.engine_messages import EngineOutput, EngineRequest
from stateline.protocol.worker_messages import MAX_LENGTH, NewSequence, PrefillChunk, TokenLogprobs


class Sequence:
    """One choice's tokens, its pages, and how far the device has come with it.

    It is admitted when it gets a row and its pages, and starts when its first chunk is scheduled.
    A preemption sends it back to waiting, with its tokens.
    """

    def __init__(
        self, request: EngineRequest, choice: int, seed: int, max_model_len: int | None
    ) -> None:
        params, prompt = request.params, request.prompt
        self.request = request
        self.choice = choice
        self.id = request.sequence_ids[choice]
        self.seed = seed
        self.token_ids = prompt  # shared with the other choices, until it starts
        self.encoder_length = sum(given.length for given in request.encoder_inputs)
        self.max_length = min(
            len(prompt) + (params.max_tokens or MAX_LENGTH), max_model_len or MAX_LENGTH
        )
        ignores_eos = params.ignore_eos and params.structured_outputs is None  # EOS ends a grammar
        self.eos_token_ids = frozenset() if ignores_eos else request.eos_token_ids
        self.stop_token_ids = self.eos_token_ids.union(params.stop_token_ids)
        self.final_length: int | None = None  # set when it finishes; the device may be further
        self.steps_in_flight = 0
        self.pending_samples = 0  # how many of those steps sample a token for it
        self.adapter_slot = 0  # while it runs with an adapter
        self.failed = False  # its memory may hold a NaN
        self.retrying = False  # after a NaN, without the prefix cache

        # Prompt log-probabilities: the next position to schedule, and the next to report.
        scores_prompt = params.prompt_logprobs is not None and choice == 0
        self._next_to_score = request.first_scored if scores_prompt else len(prompt)
        self._next_to_report = self._next_to_score

        # Tokens are reported in batches, unless log-probabilities or a grammar need each at once.
        batched = params.logprobs is None and not params.is_constrained
        self._output_interval = request.output_interval if batched else 1
        self._reported_length = len(prompt)
        self.next_output_length = len(prompt) + 1
        self.first_scheduled_time = 0.0

        self.num_cached_tokens = 0  # the length of its first hit
        self.matched: RadixNode | None = None  # where its last lookup ended, and the next starts
        self._keys: Keys = []
        self.admit(-1, SequencePages(), 0)

    def admit(self, row: int, pages: SequencePages, position: int) -> None:
        """Take a row and pages, and forget all that held for an earlier admission."""
        self.row, self.pages = row, pages
        self.num_prefilled_tokens = position  # by prefill chunks, counting those in flight
        self.num_loaded_tokens = 0  # those of them that came from the host tier
        self.kv_pages_sent = 0  # to the worker's page table
        self.state_pages_sent = len(pages.state)  # as it starts; a window adds more later
        self.started = False
        self.decoding = False  # whether the worker's row holds the next token to compute
        self.draft_token_ids: list[int] = []  # from a pipeline's last stage, for its next step
        self.awaited_snapshot: SnapshotPoint | None = None  # another sequence's, to start from
        self.awaited_load: HostLoad | None = None  # another sequence's, from the host tier
        self.snapshot_points: list[SnapshotPoint] = []  # those that it has yet to reach
        self.last_snapshot = 0
        self.next_answer_snapshot = MAX_LENGTH  # the length at which that is due
        self.answer_snapshots: list[int] = []  # the positions of those that it keeps
        self._last_step_start = 0

    def leave_scheduler(self) -> None:
        """Forget its pages and its place in the prefix cache, which are about to be dropped."""
        self.matched = None
        self.admit(-1, SequencePages(), 0)

    @property
    def keys(self) -> Keys:
        """The prefix cache's key for each position."""
        self._keys = self._keys or prompt_keys(self.request)
        self._keys += self.token_ids[len(self._keys) :]
        return self._keys

    @cached_property
    def prefix_hashes(self) -> PrefixHashes:
        return PrefixHashes(self.keys[: len(self.request.prompt)])

    @property
    def tokens_to_prefill(self) -> int:
        return len(self.token_ids) - self.num_prefilled_tokens

    @property
    def max_cached_tokens(self) -> int:
        """The longest hit that it can use. Logits aren't cached, so the token before the first
        one to be sampled or scored must be computed."""
        unscored = self._next_to_score < len(self.request.prompt)
        return (self._next_to_score if unscored else len(self.token_ids)) - 1

    @property
    def final_position(self) -> int:
        """The position at which to cache its state, once no step is in flight.

        That is its end, unless the device has gone past it by more than one step: only the last
        step's tokens can be rolled back.
        """
        if not self.decoding:
            return self.num_prefilled_tokens
        end = (self.final_length or len(self.token_ids)) - 1
        return max(end, self._last_step_start, self.num_prefilled_tokens)

    def move_to_deepest_hit(self, cache: CacheManager) -> None:
        """Before it starts, take up what has been cached since its admission."""
        hit = cache.lookup(self.keys, self.max_cached_tokens, self.pages.prefix)
        if hit.position > self.num_prefilled_tokens:
            cache.move_to_hit(self.pages, hit)
            self.num_prefilled_tokens = hit.position

    def start(self, encoder_outputs: list[CachedEncoderOutput], now: float) -> NewSequence:
        """Return what the worker must know before the first chunk."""
        self.started, self.token_ids = True, list(self.token_ids)
        if not self.first_scheduled_time:
            self.first_scheduled_time, self.num_cached_tokens = now, self.num_prefilled_tokens
        return NewSequence(
            self.row,
            self.pages.state,
            self.request.params,
            self.seed,
            list(self.token_ids),
            len(self.request.prompt),
            self.stop_token_ids,
            self.pages.cross,
            self.request.encoder_inputs,
            encoder_outputs,
            self.num_prefilled_tokens,
            self.max_length,
        )

    def next_chunk(self, budget: int) -> PrefillChunk:
        """Schedule up to `budget` more tokens of prefill."""
        start = self.num_prefilled_tokens
        end = min(len(self.token_ids), start + budget)
        if self.snapshot_points and self.pages.state:  # a state can be rolled back by one token
            end = min(end, self.snapshot_points[0].position + 1)
        # Position p is scored from the logits at p - 1, and only once, even after a preemption.
        targets = self.request.prompt[self._next_to_score : end + 1]
        first_logits_index = self._next_to_score - 1 - start
        self._next_to_score += len(targets)
        self.num_prefilled_tokens = end
        self.decoding = end == len(self.token_ids)
        self.pending_samples += self.decoding
        tokens = self.token_ids[start:end]
        return PrefillChunk(self.row, start, tokens, self.decoding, targets, first_logits_index)

    def append(self, token_ids: list[int]) -> None:
        """Add a step's sampled tokens. Those past the end count too, since the state has them."""
        self.pending_samples -= 1
        self._last_step_start = len(self.token_ids) - 1
        self.token_ids += token_ids

    def copy_for_retry(self) -> "Sequence":
        """Return a copy that resumes from the last good token, while this one's steps finish."""
        again = copy(self)
        again.token_ids, again._keys, again.matched = list(self.token_ids), [], None
        again._next_to_score = self._next_to_report
        again.steps_in_flight = again.pending_samples = 0
        again.failed, again.retrying = False, True
        again.admit(-1, SequencePages(), 0)
        return again

    def take_output(self, prompt_logprobs: list[TokenLogprobs]) -> EngineOutput:
        """Return what it has gained since its last output."""
        self._next_to_report += len(prompt_logprobs)
        if token_ids := self.token_ids[self._reported_length :]:
            self._reported_length = length = len(self.token_ids)
            # The id spreads the outputs of sequences that began together over different steps.
            wait = self._output_interval - (length + self.id) % self._output_interval
            self.next_output_length = min(length + wait, self.max_length)
        output = EngineOutput(self.id, token_ids, [], prompt_logprobs, self.first_scheduled_time)
        output.num_cached_tokens = self.num_cached_tokens
        return output

    def check_stop(self, output: EngineOutput) -> None:
        """Finish at the output's first stop token or at the length limit, and cut it there."""
        before = len(self.token_ids) - len(output.token_ids)
        for count, token_id in enumerate(output.token_ids, 1):
            if token_id in self.stop_token_ids:
                output.finish_reason = "stop"
                output.stop_token_id = None if token_id in self.eos_token_ids else token_id
            elif before + count >= self.max_length:
                output.finish_reason = "length"
            if output.finish_reason:
                output.token_ids, self.final_length = output.token_ids[:count], before + count
                return
