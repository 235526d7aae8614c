"""Speculates only while that yields more tokens a second than plain decoding does."""

from stateline.protocol.worker_messages import ModelRunnerOutput

TRIAL_COST = 0.02  # the share of the time that trying the slower way may lose
_LONGEST_WAIT = 64  # steps between trials
_YIELD_WEIGHT, _SLOWDOWN_WEIGHT = 0.25, 0.1  # of the newest step in a running mean


class Backoff:
    """Costs are kept for each power of two of the batch, since a large one has no idle compute."""

    def __init__(self, width: int) -> None:
        self.tokens_per_row = float(width)  # of a speculative step; hopeful, to give it a chance
        self.seconds: dict[tuple[int, bool], float] = {}
        self._since_trial = 0

    def speculates(self, rows: int) -> bool:
        plain, wide = (self.seconds.get((rows.bit_length(), way)) for way in (False, True))
        if plain is None or wide is None:
            return plain is not None
        speed_up = self.tokens_per_row * plain / wide
        # In steps of the faster way, what one step of the slower way loses.
        loss = 1 - 1 / speed_up if speed_up > 1 else wide / plain - self.tokens_per_row
        self._since_trial += 1
        if self._since_trial > min(loss / TRIAL_COST, _LONGEST_WAIT):
            self._since_trial = 0
            return speed_up <= 1
        return speed_up > 1

    def observe(self, result: ModelRunnerOutput) -> None:
        if rows := result.drafted:
            tokens = sum(len(result.token_ids[row]) for row in rows) / len(rows)
            self.tokens_per_row += _YIELD_WEIGHT * (tokens - self.tokens_per_row)
        if (seconds := result.seconds) is not None:
            key = len(result.token_ids).bit_length(), bool(result.drafted)
            # A step can be held up, but never sped up, by something else.
            known = self.seconds.get(key, seconds)
            self.seconds[key] = min(seconds, known + _SLOWDOWN_WEIGHT * (seconds - known))
