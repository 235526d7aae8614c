"""Switches speculation off while plain decoding gives more tokens a second."""

from stateline.protocol.worker_messages import ModelRunnerOutput

TRIAL_COST = 0.02  # the fraction of the time that may be lost in trying the slower mode again
_MAX_STEPS_BETWEEN_TRIALS = 64
_ACCEPTANCE_WEIGHT, _SLOWDOWN_WEIGHT = 0.25, 0.1  # of the newest step in a moving average


class AdaptiveSpeculation:
    """Times steps with and without drafts, and picks the faster mode.

    Times are kept for each power of two of the batch size, since drafts cost more in a large one.
    """

    def __init__(self, query_len: int) -> None:
        self.tokens_per_row = float(query_len)  # with drafts; optimistic, so that they get a try
        self.seconds: dict[tuple[int, bool], float] = {}  # by batch size and whether it drafted
        self._since_trial = 0

    def should_speculate(self, rows: int) -> bool:
        plain, drafting = (self.seconds.get((rows.bit_length(), mode)) for mode in (False, True))
        if plain is None or drafting is None:
            return plain is not None
        speed_up = self.tokens_per_row * plain / drafting
        # What one step in the slower mode loses, counted in steps of the faster.
        loss = 1 - 1 / speed_up if speed_up > 1 else drafting / plain - self.tokens_per_row
        self._since_trial += 1
        if self._since_trial > min(loss / TRIAL_COST, _MAX_STEPS_BETWEEN_TRIALS):
            self._since_trial = 0
            return speed_up <= 1
        return speed_up > 1

    def observe(self, result: ModelRunnerOutput) -> None:
        if rows := result.num_drafts:
            tokens = sum(len(result.token_ids[row]) for row in rows) / len(rows)
            self.tokens_per_row += _ACCEPTANCE_WEIGHT * (tokens - self.tokens_per_row)
        if (seconds := result.seconds) is not None:
            key = len(result.token_ids).bit_length(), bool(result.num_drafts)
            # Noise only ever slows a step, so a faster time counts at once and a slower gradually.
            known = self.seconds.get(key, seconds)
            self.seconds[key] = min(seconds, known + _SLOWDOWN_WEIGHT * (seconds - known))
