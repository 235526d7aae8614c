"""Writes logprobs in the shapes of OpenAI's completions and chat completions."""

import codecs
from collections.abc import Iterator
from itertools import islice

from stateline.entrypoints.server.codecs.openai_protocol import (
    ChatCompletionRequest,
    CompletionRequest,
)
from stateline.entrypoints.server.generation.events import PositionLogprobs
from stateline.entrypoints.server.json_input import JsonObject
from stateline.frontend.request_state import RequestState
from stateline.frontend.tokenization.tokenizer import Tokenizer
from stateline.outputs import Logprob

_FLOOR = -9999.0  # JSON has no infinity


def chat_logprobs(
    positions: list[PositionLogprobs], body: ChatCompletionRequest, request: RequestState
) -> JsonObject:
    def describe(token_id: int, entry: Logprob) -> JsonObject:
        data = request.token_bytes(token_id)
        return {
            "token": _token_name(token_id, entry.decoded_token, body.return_tokens_as_token_ids),
            "logprob": max(_FLOOR, entry.logprob),
            "bytes": None if data is None else list(data),
        }

    top_count = None if body.logprob_token_ids else body.top_logprobs
    content = []
    for position in positions:
        likeliest = sorted(position.items(), key=lambda item: item[1].rank)[:top_count]
        actual = describe(*next(iter(position.items())))
        content.append(actual | {"top_logprobs": [describe(*item) for item in likeliest]})
    return {"content": content}


class CompletionLogprobs:
    """Writes the `logprobs` of one choice of a completion, a few positions at a time."""

    def __init__(
        self, body: CompletionRequest, request: RequestState, tokenizer: Tokenizer | None
    ) -> None:
        self._request, self._tokenizer = request, tokenizer
        self._as_ids = body.return_tokens_as_token_ids
        self._hides_special_tokens = body.skip_special_tokens is not False
        self._prompt_text = (request.output.prompt or "") if body.echo else ""
        self._offset = _TextOffset(len(self._prompt_text))

    def write(self, positions: list[PositionLogprobs], *, with_prompt: bool) -> JsonObject:
        tokens: list[str] = []
        logprobs: list[float | None] = []
        tops: list[dict[str, float] | None] = []
        offsets = [self._output_offset(next(iter(position))) for position in positions]
        if with_prompt:
            output = self._request.output
            first_id = output.prompt_token_ids[0]
            first_text = self._tokenizer.escaped_token_text(first_id) if self._tokenizer else None
            # Nothing comes before the first token to score it.
            tokens = [_token_name(first_id, first_text, self._as_ids)]
            logprobs, tops = [None], [None]
            scored = list(filter(None, output.prompt_logprobs or ()))  # an abort may cut them short
            positions = scored + positions
            offsets = [*islice(self._prompt_offsets(), 1 + len(scored)), *offsets]
        for top in map(self._by_name, positions):
            token, logprob = next(iter(top.items()))
            tokens.append(token)
            logprobs.append(logprob)
            tops.append(top)
        return {
            "tokens": tokens,
            "token_logprobs": logprobs,
            "top_logprobs": tops,
            "text_offset": offsets,
        }

    def _by_name(self, position: PositionLogprobs) -> dict[str, float]:
        top: dict[str, float] = {}
        for token_id, entry in position.items():
            # Two tokens can have the same text, and neither may hide the other.
            as_id = self._as_ids or entry.decoded_token in top
            top[_token_name(token_id, entry.decoded_token, as_id)] = max(_FLOOR, entry.logprob)
        return top

    def _output_offset(self, token_id: int) -> int:
        is_hidden = self._hides_special_tokens and self._is_special(token_id)
        data = None if is_hidden else self._request.token_bytes(token_id)
        return self._offset.advance(data or b"")

    def _prompt_offsets(self) -> Iterator[int]:
        """Yield each token's offset in the text, which lacks a BOS or a space that was added."""
        text, offset = self._prompt_text, _TextOffset(0)
        for token_id in self._request.output.prompt_token_ids:
            data = self._request.token_bytes(token_id) or b""
            if not text.startswith(" ", offset.end):
                data = data.removeprefix(b" ")
            if self._is_special(token_id) and not text.startswith(data.decode(), offset.end):
                data = b""
            yield min(offset.advance(data), len(text))

    def _is_special(self, token_id: int) -> bool:
        return self._tokenizer is not None and not self._tokenizer.is_ordinary_text(token_id)


class _TextOffset:
    """Counts the characters of a text that comes as bytes, cut anywhere."""

    def __init__(self, start: int) -> None:
        self._whole = start
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    @property
    def end(self) -> int:
        """The number of characters so far, with one that is unfinished."""
        unfinished, _ = self._decoder.getstate()
        return self._whole + bool(unfinished)

    def advance(self, data: bytes) -> int:
        """Pass over these bytes. Return the offset of the character that the first is part of."""
        self._whole += len(self._decoder.decode(data[:1]))
        offset = self.end - 1 if data else self._whole
        self._whole += len(self._decoder.decode(data[1:]))
        return offset


def _token_name(token_id: int, text: str | None, as_id: bool) -> str:
    return f"token_id:{token_id}" if as_id or text is None else text
