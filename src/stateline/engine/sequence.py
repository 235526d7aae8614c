"""One request's progress."""

from copy import copy
from functools import cached_property
from typing import NamedTuple, cast

from stateline.cache.manager import Keys, SequencePages
from stateline.cache.page_pool import RadixNode
from stateline.cache.snapshot_policy import Prefixes
from stateline.protocol.engine_messages import EngineOutput, EngineRequest
from stateline.protocol.worker_messages import (
    CachedEncoderOutput,
    NewSequence,
    PrefillChunk,
    TokenLogprobs,
)

_LONGEST = 2**31 - 1  # positions are 32-bit


class Stop(NamedTuple):
    """A place for a checkpoint."""

    position: int
    prefix: int  # the hash of all that comes before


class Sequence:
    """It is admitted when it gets a row and its pages, and starts when it first computes."""

    def __init__(self, request: EngineRequest, seed: int, max_model_len: int | None) -> None:
        params, prompt = request.params, request.prompt
        self.request = request
        self.seed = seed
        self.token_ids = prompt  # shared with the other choices, until it starts
        self.encoded_length = sum(given.length for given in request.encoder_inputs)
        self.max_length = min(
            len(prompt) + (params.max_tokens or _LONGEST), max_model_len or _LONGEST
        )
        # Nothing can follow the end of a grammar.
        ignores_eos = params.ignore_eos and params.structured_outputs is None
        self.eos_token_ids = frozenset() if ignores_eos else request.eos_token_ids
        self.stop_token_ids = self.eos_token_ids.union(params.stop_token_ids)
        scores_prompt = params.prompt_logprobs is not None and request.choice == 0
        self.next_to_score = request.first_scored if scores_prompt else len(prompt)
        self._next_to_report = self.next_to_score
        # Log-probabilities aren't kept between steps, and a constraint must see each token at once.
        patient = params.logprobs is None and not params.is_constrained
        self._update_interval = request.update_interval if patient else 1
        self._reported = len(prompt)
        self.update_due = len(prompt) + 1  # at this length
        self.first_scheduled_time = 0.0
        self.cached_tokens = 0
        self._keys: Keys = []
        self.failed = False  # its memory may hold a NaN
        self.retrying = False  # after a NaN, without the cache
        self.matched: RadixNode | None = None  # the last cached run that is known to agree with it
        self.final_length: int | None = None  # once it has finished; the device may run on
        self.steps_in_flight = 0
        self.unseen = 0  # how many of those steps sample for it
        self.admit(-1, SequencePages(), 0)

    def admit(self, row: int, holding: SequencePages, position: int) -> None:
        self.row, self.holding = row, holding
        self.computed = position  # by chunks, counting those in flight
        self.kv_pages_sent = 0
        self.awaited: Stop | None = None  # another sequence's, to start from
        self.started = False
        self.stops: list[Stop] = []
        self.last_checkpoint = 0
        self.decoding = False  # whether the worker's row holds the next token to compute
        self._last_step_start = 0

    @property
    def keys(self) -> Keys:
        self._keys = self._keys or _keys_of(self.request)
        self._keys += self.token_ids[len(self._keys) :]
        return self._keys

    @cached_property
    def prefixes(self) -> Prefixes:
        return Prefixes(self.keys[: len(self.request.prompt)])

    @property
    def to_compute(self) -> int:
        return len(self.token_ids) - self.computed

    @property
    def reusable(self) -> int:
        """A position is scored or sampled from the output before it, which must be computed."""
        unscored = self.next_to_score < len(self.request.prompt)
        return (self.next_to_score if unscored else len(self.token_ids)) - 1

    @property
    def final_position(self) -> int:
        """With no step in flight, the position that its memory serves best. Only the last step's
        tokens can be taken back."""
        if not self.decoding:
            return self.computed
        wanted = (self.final_length or len(self.token_ids)) - 1
        return max(wanted, self._last_step_start, self.computed)

    def start(self, kept_inputs: list[CachedEncoderOutput], now: float) -> NewSequence:
        self.started, self.token_ids = True, list(self.token_ids)
        if not self.first_scheduled_time:
            self.first_scheduled_time, self.cached_tokens = now, self.computed
        return NewSequence(
            self.row,
            self.holding.state,
            self.request.params,
            self.seed,
            list(self.token_ids),
            len(self.request.prompt),
            self.stop_token_ids,
            self.holding.cross,
            self.request.encoder_inputs,
            kept_inputs,
            self.computed,
            self.max_length,
        )

    def take_chunk(self, budget: int) -> PrefillChunk:
        start, end = self.computed, min(len(self.token_ids), self.computed + budget)
        if self.stops and self.holding.state:  # a state can be taken back by one token only
            end = min(end, self.stops[0].position + 1)
        # Position p is scored from the output at p - 1, and once, even after a preemption.
        targets = self.request.prompt[self.next_to_score : end + 1]
        first_scored = self.next_to_score - 1 - start
        self.next_to_score += len(targets)
        self.computed = end
        self.decoding = end == len(self.token_ids)
        self.unseen += self.decoding
        tokens = self.token_ids[start:end]
        return PrefillChunk(self.row, start, tokens, self.decoding, targets, first_scored)

    def append(self, token_ids: list[int]) -> None:
        """Take in what a step sampled, even past the end: the memory has it too."""
        self.unseen -= 1
        self._last_step_start = len(self.token_ids) - 1
        self.token_ids += token_ids

    def retry(self) -> "Sequence":
        """A copy that waits to go on from its last good token, while this one's steps retire."""
        again = copy(self)
        again.token_ids, again._keys, again.matched = list(self.token_ids), [], None
        again.next_to_score, again.steps_in_flight, again.unseen = self._next_to_report, 0, 0
        again.failed, again.retrying = False, True
        again.admit(-1, SequencePages(), 0)
        return again

    def update(self, prompt_scores: list[TokenLogprobs]) -> EngineOutput:
        """What it has gained since its last update."""
        self._next_to_report += len(prompt_scores)
        token_ids, scheduled = self._take_unreported(), self.first_scheduled_time
        update = EngineOutput(self.request.id, token_ids, [], prompt_scores, scheduled)
        update.cached_tokens = self.cached_tokens
        return update

    def _take_unreported(self) -> list[int]:
        if token_ids := self.token_ids[self._reported :]:
            self._reported = length = len(self.token_ids)
            # Sequences that began together fall due in different steps.
            wait = self._update_interval - (length + self.request.id) % self._update_interval
            self.update_due = min(length + wait, self.max_length)
        return token_ids

    def end_at_stop(self, update: EngineOutput) -> None:
        """Cut the latest tokens, which `update` has, after one that ends the sequence."""
        before = len(self.token_ids) - len(update.token_ids)
        for count, token_id in enumerate(update.token_ids, 1):
            if token_id in self.stop_token_ids:
                update.finish_reason = "stop"
                update.stop_token_id = None if token_id in self.eos_token_ids else token_id
            elif before + count >= self.max_length:
                update.finish_reason = "length"
            if update.finish_reason:
                update.token_ids, self.final_length = update.token_ids[:count], before + count
                return


def _keys_of(request: EngineRequest) -> Keys:
    """The prompt's tokens, with its salt and each encoder input where they take effect."""
    marks: list[tuple[int, bytes | str]] = [
        (given.first_position, given.digest) for given in request.encoder_inputs
    ]
    if request.cache_salt is not None:
        marks.append((0, request.cache_salt))
    keys = cast(Keys, list(request.prompt))
    for position, mark in marks:
        keys[position] = keys[position], mark
    return keys
