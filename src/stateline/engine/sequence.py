"""One request's progress."""

import math

from stateline.cache.pages import Holding
from stateline.engine.messages import Request, Update
from stateline.plan import Admission, Chunk


class Sequence:
    """Its counts run ahead of its tokens: they include the steps that are still in flight."""

    def __init__(self, request: Request, seed: int, max_model_len: int | None) -> None:
        params = request.params
        self.request = request
        self.seed = seed
        self.token_ids = list(request.prompt)
        self.encoded_length = sum(given.length for given in request.encoder_inputs)
        self.max_length = min(
            len(request.prompt) + (params.max_tokens or math.inf), max_model_len or math.inf
        )
        # Nothing can follow the end of a grammar.
        ignores_eos = params.ignore_eos and params.structured_outputs is None
        self.eos_token_ids = frozenset() if ignores_eos else request.eos_token_ids
        self.stop_token_ids = self.eos_token_ids.union(params.stop_token_ids)
        scores_prompt = params.prompt_logprobs is not None and request.choice == 0
        self.next_to_score = 1 if scores_prompt else len(request.prompt)
        self.first_scheduled_time = 0.0
        self.finished = False
        self.steps_in_flight = 0
        self.holding = Holding()
        self.row = -1
        self.length = len(self.token_ids)  # known tokens, counting those being sampled
        self.computed = 0
        self.kv_pages_sent = 0
        self.decoding = False  # whether the worker's row holds the next token to compute

    def admit(self, row: int, holding: Holding, now: float) -> Admission:
        self.row, self.holding = row, holding
        self.computed = self.kv_pages_sent = 0
        self.decoding = False
        self.first_scheduled_time = self.first_scheduled_time or now
        return Admission(
            row,
            self.holding.state,
            self.request.params,
            self.seed,
            list(self.token_ids),
            len(self.request.prompt),
            self.stop_token_ids,
            holding.cross,
            self.request.encoder_inputs,
        )

    def take_chunk(self, budget: int) -> Chunk:
        start, end = self.computed, min(self.length, self.computed + budget)
        # Position p is scored from the output at p - 1, and once, even after a preemption.
        targets = self.request.prompt[self.next_to_score : end + 1]
        first_scored = self.next_to_score - 1 - start
        self.next_to_score += len(targets)
        self.computed = end
        self.decoding = end == self.length
        self.length += self.decoding
        tokens = self.token_ids[start:end]
        return Chunk(self.row, start, tokens, self.decoding, targets, first_scored)

    def take_decode(self) -> int:
        self.computed += 1
        self.length += 1
        return self.row

    def append(self, token_id: int, update: Update) -> None:
        """Add a sampled token, and say in `update` if it ends the sequence."""
        self.token_ids.append(token_id)
        update.token_ids.append(token_id)
        if token_id in self.stop_token_ids:
            update.finish_reason = "stop"
            update.stop_token_id = None if token_id in self.eos_token_ids else token_id
        elif len(self.token_ids) >= self.max_length:
            update.finish_reason = "length"
