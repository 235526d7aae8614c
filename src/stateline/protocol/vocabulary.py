"""What the engine must know of a tokenizer to follow a grammar."""

from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class Vocabulary:
    """Plain data, so it can cross processes."""

    tokenizer_json: str = field(repr=False)
    size: int
    eos_token_ids: tuple[int, ...]
