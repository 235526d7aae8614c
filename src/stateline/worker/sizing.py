"""What fits in a given amount of memory. Arithmetic only: nothing here touches a device."""

from dataclasses import dataclass

from stateline.cache.layout import Layout
from stateline.config import EngineConfig
from stateline.errors import InvalidArgumentError, NotEnoughMemoryError

SHORTEST_USEFUL_LENGTH = 16
_DEFAULT_LIMITS = {"cuda": (1024, 16384), "cpu": (256, 1024)}  # sequences, and tokens a step


@dataclass(frozen=True)
class Limits:
    max_num_seqs: int
    max_num_batched_tokens: int
    max_model_len: int | None


def requested_limits(config: EngineConfig, model_length: int | None, device_type: str) -> Limits:
    if config.max_model_len and model_length and config.max_model_len > model_length:
        raise InvalidArgumentError(
            f"max_model_len={config.max_model_len} is more than the {model_length} positions in "
            "the model's config. Lower it, or raise max_position_embeddings through hf_overrides."
        )
    sequences, tokens = _DEFAULT_LIMITS[device_type]
    return Limits(
        config.max_num_seqs or sequences,
        config.max_num_batched_tokens or tokens,
        config.max_model_len or model_length,
    )


def fit(config: EngineConfig, limits: Limits, layout: Layout, room: int) -> tuple[int, Limits]:
    """The arena's pages, given `room` bytes, and the limits cut to what those pages hold."""
    length = limits.max_model_len
    pages = max(room, 0) // layout.page_bytes
    if config.kv_cache_memory_bytes is None:  # take no more than could ever be used
        pages = min(pages, limits.max_num_seqs * layout.sequence_pages(length or 0))

    required = config.max_model_len or min(SHORTEST_USEFUL_LENGTH, length or SHORTEST_USEFUL_LENGTH)
    if layout.sequence_pages(required) > pages:
        needed = layout.sequence_pages(required) * layout.page_bytes
        raise NotEnoughMemoryError(
            f"One sequence of {required:,} tokens needs {readable(needed)}, but the arena has "
            f"{readable(max(room, 0))}. {_remedy(config, layout, pages)}"
        )
    if length and layout.page_tokens:
        length = min(length, _longest(layout, pages))
    sequences = min(limits.max_num_seqs, pages // layout.sequence_pages(1))
    return pages, Limits(sequences, limits.max_num_batched_tokens, length)


def readable(size: float) -> str:
    unit, scale = next(
        (unit, scale)
        for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10))
        if size >= scale or unit == "KiB"
    )
    return f"{size / scale:,.2f} {unit}"


def _longest(layout: Layout, pages: int) -> int:
    return (pages - layout.state_pages) * layout.page_tokens


def _remedy(config: EngineConfig, layout: Layout, pages: int) -> str:
    more = "free some memory, raise gpu_memory_utilization or lower max_num_batched_tokens"
    if config.kv_cache_memory_bytes is not None:
        more = "raise kv_cache_memory_bytes"
    if (longest := _longest(layout, pages)) > 0:
        return f"Lower max_model_len to {longest:,}, or {more}."
    return f"To make room, {more}."
