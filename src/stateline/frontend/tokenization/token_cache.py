"""Remembers the tokens of recent texts.

An agent sends its whole history with each turn, and encoding that would take most of the server's
time. A long text is encoded in windows at fixed offsets, so a longer one repeats all but the last.
"""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Hashable
from threading import Lock

from stateline.frontend.tokenization.windows import OVERLAP, Encode

MAX_TOKENS = 2**23  # of 4 bytes each
_ENTRY_TOKENS = 512  # an entry's key and bookkeeping count as this many


class TokenCache:
    """A least-recently-used cache of texts' tokens, which threads may share."""

    def __init__(self) -> None:
        self._entries = OrderedDict[Hashable, "array[int]"]()
        self._tokens = 0
        self._lock = Lock()

    def encode(self, encode: Encode, scope: Hashable, text: str) -> list[int]:
        """Return `encode(text)`. Only calls with the same `scope` share what is remembered."""
        if len(text) < OVERLAP:
            return encode(text)
        key = scope, hashlib.sha256(text.encode()).digest()
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
                return self._entries[key].tolist()
        token_ids = encode(text)
        with self._lock:
            if key not in self._entries:  # or another thread has just added it
                self._entries[key] = array("I", token_ids)
                self._tokens += len(token_ids) + _ENTRY_TOKENS
            while self._tokens > MAX_TOKENS:
                self._tokens -= len(self._entries.popitem(last=False)[1]) + _ENTRY_TOKENS
        return token_ids
