"""Brings a JSON schema's `pattern` within the regexes that llguidance has."""

import re

_PIECE = re.compile(r"\\.|\[(?:\\.|[^\]\\])*+\]?|\(\?<?[=!]|.", re.DOTALL)
_LOOK_AROUND = ("(?=", "(?!", "(?<=", "(?<!")


def without_look_around(pattern: str) -> str:
    """Leave out look-around and word boundaries. What matched before still matches."""
    kept, depth = [], 0
    for piece in _PIECE.findall(pattern):
        if depth or piece in _LOOK_AROUND:
            depth += _nesting(piece)
        elif piece not in (r"\b", r"\B"):
            kept.append(piece)
    return "".join(kept)


def as_whole_match(pattern: str) -> str:
    """Return a regex for the whole string. A pattern may match anywhere, unless it is anchored."""
    branches: list[list[str]] = [[]]
    depth = 0
    for piece in _PIECE.findall(without_look_around(pattern)):
        depth += _nesting(piece)
        if piece == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(piece)
    return "|".join(
        ("" if "^" in branch else "(?s:.*)")
        + "".join(piece for piece in branch if piece not in ("^", "$"))
        + ("" if "$" in branch else "(?s:.*)")
        for branch in branches
    )


def _nesting(piece: str) -> int:
    return piece.startswith("(") - (piece == ")")
