"""The keys of the prefix cache. A key names everything that the cached pages were computed from.

Whatever else comes to affect a request's results belongs in `_scope`.
The weights aren't named: when one changes, `EngineCore` starts again with an empty cache.
"""

from collections.abc import Hashable
from typing import cast

from stateline.cache.radix_tree import Keys
from stateline.protocol.engine_messages import EngineRequest


def prompt_keys(request: EngineRequest) -> Keys:
    """Return the prompt's tokens, with its scope and each encoder input where they take effect."""
    marks = [(0, _scope(request))]
    marks += [(given.first_position, given.digest) for given in request.encoder_inputs]
    keys = cast(Keys, list(request.prompt))
    for position, mark in marks:
        keys[position] = keys[position], mark
    return keys


def encoder_keys(request: EngineRequest, position: int = 0) -> list[Hashable]:
    """Return the keys of the encoder's outputs that are needed from `position` on."""
    needed = (given for given in request.encoder_inputs if given.is_needed_from(position))
    return [(_scope(request), given.digest) for given in needed]


def _scope(request: EngineRequest) -> Hashable:
    """Return what two requests must agree on to share anything."""
    return request.cache_salt, request.adapter and request.adapter.digest
