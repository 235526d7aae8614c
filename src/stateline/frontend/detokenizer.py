"""Turns a sequence's tokens into text as they arrive, and watches the text for stop strings."""

from stateline.frontend.tokenizer import Tokenizer
from stateline.sampling_params import SamplingParams


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer, params: SamplingParams) -> None:
        self.text = ""
        self._tokenizer = tokenizer
        self._params = params
        self._stream = tokenizer.decode_stream(skip_special_tokens=params.skip_special_tokens)
        self._pending: list[int] = []  # tokens that have given no text yet
        self._token_count = 0
        self._settled = 0

    def add(self, token_ids: list[int]) -> tuple[int, str] | None:
        """Append the tokens' text. If a stop string is completed, cut there, and return it with
        the number of tokens that it took."""
        in_runs = self._tokenizer.is_byte_level and not self._params.stop
        for count, token_id in enumerate(token_ids, start=1):
            # Runs that all end inside a character would each decode the whole backlog again.
            if in_runs and not self._pending:
                self._read(token_ids[count - 1 :])
                break
            if (stop := self._read([token_id])) is not None:
                return count, stop
        return None

    def flush(self) -> str | None:
        """Append the pending tokens, with U+FFFD for unfinished bytes. Return any stop string."""
        skip = self._params.skip_special_tokens
        return self._append(self._tokenizer.decode(self._pending, skip_special_tokens=skip))

    def settled_text(self) -> str:
        """Return the text, less an end that a later token could turn into a stop string."""
        if self._params.include_stop_str_in_output:
            return self.text
        # What was settled stays so, which keeps the work for a token small however long a stop is.
        longest = max(map(len, self._params.stop), default=0)
        self._settled = max(self._settled, len(self.text) - longest)
        while self._settled < len(self.text):
            end = self.text[self._settled :]
            if any(len(stop) > len(end) and stop.startswith(end) for stop in self._params.stop):
                break
            self._settled += 1
        return self.text[: self._settled]

    def _read(self, token_ids: list[int]) -> str | None:
        self._token_count += len(token_ids)
        self._pending += token_ids
        try:
            piece = self._stream.step(self._tokenizer.backend, token_ids)
        except Exception as error:  # tokenizers has no class for it
            if "Invalid prefix" not in str(error):
                raise
            # SentencePiece decodes a run of byte tokens as one, so a stray byte spoils characters
            # that the stream has already given. They stay, and a new stream starts after them.
            self._stream = self._tokenizer.decode_stream(
                skip_special_tokens=self._params.skip_special_tokens
            )
            return self.flush()
        return self._append(piece) if piece else None

    def _append(self, piece: str) -> str | None:
        self._pending.clear()
        searched = len(self.text)
        self.text += piece
        if not self._params.stop or self._token_count <= self._params.min_tokens:
            return None

        matches = []
        for stop in self._params.stop:
            start = self.text.find(stop, max(0, searched - len(stop) + 1))
            if start >= 0:
                matches.append((start + len(stop), start, stop))
        if not matches:
            return None
        # The first to be completed wins, so the cut doesn't depend on where tokens end.
        end, start, stop = min(matches)
        self.text = self.text[: end if self._params.include_stop_str_in_output else start]
        return stop
