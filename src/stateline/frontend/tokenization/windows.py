"""Encodes a long text in overlapping windows.

A tokenizer needs about 100 bytes of memory for each byte that it is given, and can't be stopped
halfway. Windows bound that memory, and let the caller stop as soon as it has seen enough.
"""

from collections import deque
from collections.abc import Callable, Iterator
from itertools import chain

import tokenizers

Encode = Callable[[str], list[int]]

WINDOW = 3 * 2**14  # characters; a multiple of the lengths in which tokenizers group repetitions
OVERLAP = 1024  # characters at a window's edge, whose tokens may depend on the text beyond it
_LONGEST_REPETITION = 128  # characters in one token, such as many spaces


def encode_whole(backend: tokenizers.Tokenizer, text: str) -> list[int]:
    # Unlike `encode`, this releases the GIL.
    return backend.encode_batch_fast([text], add_special_tokens=False)[0].ids


def first_tokens(encode: Encode, text: str, count: int) -> tuple[list[int], bool]:
    """Return at least `count` of the text's first tokens, or all, and whether they are all."""
    token_ids: list[int] = []
    for piece in _pieces(encode, text, 0):
        token_ids += piece
        if len(token_ids) >= count and len(text) > WINDOW:
            return token_ids, False
    return token_ids, True


def last_tokens(encode: Encode, text: str, count: int) -> list[int]:
    """Return the text's last `count` tokens, without encoding much more of it than those."""
    span = WINDOW
    while True:
        start = max(len(text) - span, 0) // WINDOW * WINDOW
        # The first tokens after a cut aren't those of the whole text, so some are spare.
        token_ids = deque(chain.from_iterable(_pieces(encode, text, start)), count + OVERLAP)
        if start == 0 or len(token_ids) == token_ids.maxlen:
            return list(token_ids)[-count:]
        span *= 2


def _pieces(encode: Encode, text: str, start: int) -> Iterator[list[int]]:
    """Yield the tokens of `text[start:]`, a window's worth at a time."""
    end = start + WINDOW
    done = 0  # how many of this window's tokens have been yielded already
    while end < len(text):
        token_ids = encode(text[start:end])
        # The tokens at the window's end are left to the next one, which sees what follows them.
        settled = max(len(token_ids) - len(encode(text[end - OVERLAP : end])), done)
        yield token_ids[done:settled]
        if seam := _find_seam(encode, text, end, token_ids[settled:]):
            start, done = seam
            end += WINDOW
        else:  # the tokens depend on text that is further back, so this window must grow
            done, end = settled, end + (end - start)
    yield encode(text[start:])[done:]


def _find_seam(encode: Encode, text: str, end: int, tail: list[int]) -> tuple[int, int] | None:
    """Find where the next window can start, so that it tokenises the overlap as this one did.

    Return that start, and the number of tokens before `tail`, the overlap's last tokens. The first
    start that is tried serves for ordinary text. In a long repetition only some are in step.
    """
    latest = end - 2 * OVERLAP
    for start in range(latest, latest - _LONGEST_REPETITION, -1):
        token_ids = encode(text[start:end])
        if token_ids[-len(tail) :] == tail:
            return start, len(token_ids) - len(tail)
    return None
