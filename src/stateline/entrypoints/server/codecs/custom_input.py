"""Streams a custom tool's input, which the model writes as the JSON `{"input": "..."}`."""

import json
import re

from stateline.frontend.chat.messages import parse_arguments

_OPENING = re.compile(r'\s*\{\s*"input"\s*:\s*"')
_LONGEST_OPENING = 64
# The start of a JSON string, up to its end or to an escape that is unfinished or wrong.
_WHOLE_CHARACTERS = re.compile(
    r"""(?:[^"\\]++ | \\["\\/bfnrt] | \\u(?![dD][89a-fA-F])[0-9a-fA-F]{4}
    | \\u[dD][89abAB][0-9a-fA-F]{2} \\u[dD][c-fC-F][0-9a-fA-F]{2})*+""",
    re.VERBOSE,
)
_UNFINISHED_ESCAPE = re.compile(r"(?:\\u\w{4})?(?:\\(?:u\w{0,3})?)?")


class CustomInputReader:
    """Takes a call's arguments in any pieces, and gives the text of its `input`."""

    def __init__(self) -> None:
        self._unread = ""
        self._has_opened = self._has_closed = False

    def feed(self, arguments: str) -> str:
        """Return the input's text that this piece settles."""
        self._unread += arguments
        if not self._has_opened and (opening := _OPENING.match(self._unread, 0, _LONGEST_OPENING)):
            self._has_opened, self._unread = True, self._unread[opening.end() :]
        pieces = []
        while self._has_opened and not self._has_closed:
            whole = _WHOLE_CHARACTERS.match(self._unread)
            assert whole
            pieces.append(json.loads(f'"{whole[0]}"', strict=False))
            self._unread = self._unread[whole.end() :]
            self._has_closed = self._unread.startswith('"')
            if self._has_closed or _UNFINISHED_ESCAPE.fullmatch(self._unread):
                break
            pieces.append("\\")  # JSON has no such escape, so the model meant a backslash
            self._unread = self._unread[1:]
        return "".join(pieces)

    def finish(self) -> str:
        """Return the rest. Arguments of another form give their one string, or else themselves."""
        if self._has_opened:
            return ""
        parsed = parse_arguments(self._unread)
        values = list(parsed.values()) if isinstance(parsed, dict) else []
        return values[0] if len(values) == 1 and isinstance(values[0], str) else self._unread
