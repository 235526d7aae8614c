"""Incremental detokenisation: turns a sequence's tokens into text as they arrive."""

from tokenizers.decoders import DecodeStream

from stateline.frontend.prompts import Prompt
from stateline.frontend.stop_strings import StopStrings
from stateline.frontend.tokenization.tokenizer import Tokenizer
from stateline.grammar.think_block import ThinkTracker
from stateline.sampling_params import SamplingParams


def special_tokens_in_stops(tokenizer: Tokenizer, params: SamplingParams) -> dict[int, str]:
    """Return the skipped special tokens that occur in a stop string, by id.

    They are left out of the output's text, but must still be matched.
    """
    if not (params.stop and params.skip_special_tokens):
        return {}
    stops = "\0".join(params.stop)
    added = tokenizer.backend.get_added_tokens_decoder()
    return {id_: it.content for id_, it in added.items() if it.special and it.content in stops}


class Detokenizer:
    """Builds one sequence's text, and ends it at the first stop string outside its think block.

    `stop_tokens` is what `special_tokens_in_stops` returns.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        params: SamplingParams,
        prompt: Prompt,
        stop_tokens: dict[int, str],
    ) -> None:
        self.reasoning_tokens = 0  # those of the think block, with its tags
        self._tokenizer = tokenizer
        self._params = params
        self._stop_tokens = stop_tokens
        self._stops = StopStrings(params.stop, params.include_stop_str_in_output)
        block = prompt.think_block
        self._thinking = block and ThinkTracker(params, is_open=block == "open")
        # Drop the space with which SentencePiece begins a message, unless a grammar forced it.
        if prompt.opens_message and params.structured_outputs is None:
            self._stream = DecodeStream([], params.skip_special_tokens)
        else:
            self._stream = tokenizer.decode_stream(skip_special_tokens=params.skip_special_tokens)
        self._pending: list[int] = []  # tokens that have given no text yet
        self._token_count = 0

    @property
    def text(self) -> str:
        return self._stops.text

    def add(self, token_ids: list[int]) -> tuple[int, str] | None:
        """Append the tokens' text. At a stop string, return (tokens used, stop string)."""
        in_bulk = self._tokenizer.is_byte_level and not (self._params.stop or self._thinking)
        for count, token_id in enumerate(token_ids, start=1):
            # Go token by token inside a character, or each call would decode the backlog again.
            if in_bulk and not self._pending:
                self._decode(token_ids[count - 1 :])
                break
            if (stop := self._decode([token_id])) is not None:
                return count, stop
        return None

    def flush(self) -> str | None:
        """Append the pending tokens, with U+FFFD for unfinished bytes. Return any stop string."""
        skip = self._params.skip_special_tokens
        return self._append(self._tokenizer.decode(self._pending, skip_special_tokens=skip))

    def settled_text(self) -> str:
        """Return the text, less an end that a later token could turn into a stop string."""
        if self._thinking and not self._thinking.is_open:
            return ""  # this may yet turn out to be the answer, which hasn't been searched
        return self._stops.settled_text()

    def _decode(self, token_ids: list[int]) -> str | None:
        self._token_count += len(token_ids)
        if hidden := self._stop_tokens.get(token_ids[0]):
            self._stops.append(hidden, hidden=True)
            return self._find_stop()
        self._pending += token_ids
        try:
            piece = self._stream.step(self._tokenizer.backend, token_ids)
        except Exception as error:  # tokenizers has no class for it
            if "Invalid prefix" not in str(error):
                raise
            # SentencePiece decodes adjacent byte tokens as one, so a stray byte spoils characters
            # that the stream has already given. They stay, and a new stream starts after them.
            self._stream = self._tokenizer.decode_stream(
                skip_special_tokens=self._params.skip_special_tokens
            )
            return self.flush()
        return self._append(piece) if piece else None

    def _append(self, piece: str) -> str | None:
        self._pending.clear()
        self._stops.append(piece)
        if thinking := self._thinking:
            thinking.feed(piece)
            if thinking.is_open or thinking.answer_start:
                self.reasoning_tokens = self._token_count
            if thinking.answer_start is not None:
                self._stops.begin_at(thinking.answer_start)
                self._thinking = None
        return self._find_stop()

    def _find_stop(self) -> str | None:
        if not self._params.stop or self._thinking:
            return None
        return self._stops.cut(allowed=self._token_count > self._params.min_tokens)
