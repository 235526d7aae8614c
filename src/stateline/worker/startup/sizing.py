"""What fits in a given amount of memory. Arithmetic only: nothing here touches a device."""

from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import chain

import torch

from stateline.cache.layout import Layout, lay_out_stages
from stateline.cache.specs import MemorySpec, Precision, TileSpec, head_sizes
from stateline.config.engine import CACHE_BYTES, EngineConfig
from stateline.errors import InvalidArgumentError, NotEnoughMemoryError
from stateline.models import Model

SHORTEST_USEFUL_LENGTH = 16
GRAPH_RESERVE = 512 * 2**20  # graphs hold the arena's address, so they come after it is sized
_DEFAULT_LIMITS = {"cuda": (1024, 16384), "cpu": (256, 1024)}  # sequences, and tokens a step
# A prompt needs room for one more token, positions are 32-bit, and a grid has at most 65,535 rows.
_RANGES = {
    "max_model_len": (2, 2**31 - 1),
    "max_num_seqs": (1, 2**14),
    "max_num_batched_tokens": (1, 2**20),
}


@dataclass(frozen=True)
class Limits:
    """The engine's size limits: first as requested, and then as cut to fit the arena."""

    max_num_seqs: int
    max_num_batched_tokens: int
    max_model_len: int | None
    max_encoder_inputs: int = 0
    encoder_length: int = 0  # of the largest input
    inline_images: bool = False  # whether inputs take the place of a prompt's tokens

    @property
    def most_tokens(self) -> int:
        """The most tokens that one step can have."""
        budget = self.max_num_batched_tokens
        return min(budget, self.max_num_seqs * (self.max_model_len or budget))

    @property
    def max_encoded(self) -> int:
        encoded = self.max_encoder_inputs * self.encoder_length
        return min(encoded, self.max_model_len or encoded) if self.inline_images else encoded


def requested_limits(
    config: EngineConfig, model: Model, draft: Model | None, device_type: str
) -> Limits:
    """The user's limits, checked, with defaults from the model and the device."""
    model_length, encoder = model.max_length, model.decoder.encoder
    if config.max_model_len and model_length and config.max_model_len > model_length:
        raise InvalidArgumentError(
            f"max_model_len={config.max_model_len} is more than the {model_length} positions in "
            "the model's config. Lower it, or raise max_position_embeddings through hf_overrides."
        )
    for name, (least, most) in _RANGES.items():
        if not least <= (getattr(config, name) or least) <= most:
            raise InvalidArgumentError(f"{name} must be from {least:,} to {most:,}.")
    sequences, tokens = _DEFAULT_LIMITS[device_type]
    limits = Limits(
        config.max_num_seqs or sequences,
        config.max_num_batched_tokens or tokens,
        # A model without KV has no limit, but then its draft's KV needs one.
        config.max_model_len or model_length or (draft.max_length if draft else None),
    )
    if encoder is None:
        return limits
    inputs = config.max_images
    if inputs is None or encoder.max_inputs == 1:  # an encoder can't do without its only input
        inputs = encoder.max_inputs
    length, inline = encoder.largest_input().length, model.decoder.inlines_images
    return replace(limits, max_encoder_inputs=inputs, encoder_length=length, inline_images=inline)


def stage_layouts(
    config: EngineConfig, model: Model, draft: Model | None, dtypes: Mapping[Precision, torch.dtype]
) -> list[Layout]:
    """The layout of each pipeline stage's pages."""
    stages = model.memory_by_stage()
    if draft:  # it keeps in step with its target, so the two share every page
        stages[0] += draft.decoder.memory_specs()
    for spec in chain(*stages):
        _require_usable_dtype(config, spec)
    return lay_out_stages(stages, itemsizes_of(dtypes), config.drafts)


def itemsizes_of(dtypes: Mapping[Precision, torch.dtype]) -> dict[Precision, int]:
    return {precision: dtype.itemsize for precision, dtype in dtypes.items()}


def _require_usable_dtype(config: EngineConfig, spec: MemorySpec) -> None:
    if isinstance(spec, TileSpec):
        refuses = spec.precision == "state" and not spec.allows_int8
        if refuses and config.mamba_ssm_cache_dtype == "int8":
            raise InvalidArgumentError(
                "mamba_ssm_cache_dtype='int8' is for Mamba-2 and Gated DeltaNet, but this model or "
                "its draft has another recurrent layer, such as Mamba-1. Use 'float16' or 'auto'."
            )
    elif config.kv_cache_dtype == "fp8" and (odd := [n for n in head_sizes(spec) if n % 2]):
        raise InvalidArgumentError(
            f"kv_cache_dtype='fp8' needs an even head size, not {odd[0]}. Use 'auto'."
        )


def host_pages(config: EngineConfig, layouts: list[Layout]) -> int:
    """The host tier's pages. Every rank has as many, of its own size, and they share the GiB."""
    if not config.kv_offloading_size:
        return 0
    page_bytes = config.tensor_parallel_size * sum(layout.page_bytes for layout in layouts)
    pages = int(min(config.kv_offloading_size, 2**30) * 2**30) // page_bytes
    if pages < (least := layouts[0].sequence_pages(1)):
        raise InvalidArgumentError(
            f"kv_offloading_size={config.kv_offloading_size:g} GiB can't hold the shortest prefix, "
            f"which takes {readable(least * page_bytes)}. Raise it, or leave it out."
        )
    return pages


def fit(config: EngineConfig, limits: Limits, layout: Layout, room: int) -> tuple[int, Limits]:
    """The arena's pages, given `room` bytes, and the limits cut to what those pages hold."""
    length, pages = limits.max_model_len, max(room, 0) // layout.page_bytes
    longest = layout.sequence_pages(length or 0)
    if config.kv_cache_memory_bytes is None:  # take no more than could ever be used
        spare = layout.grows  # admission leaves each running sequence a page to grow
        usable = limits.max_num_seqs * (longest + layout.cross_pages(limits.max_encoded) + spare)
        cached = max(usable, CACHE_BYTES // layout.page_bytes) * config.enable_prefix_caching
        pages = min(pages, usable + cached)

    # Any one request must fit alone. If its text and its images can't both, each gets half.
    inputs = limits.max_encoder_inputs
    if inputs and not limits.inline_images:
        share = pages - longest if config.max_model_len else max(pages - longest, pages // 2)
        inputs = min(inputs, max(share * layout.cross_page_tokens // limits.encoder_length, 1))

    def pages_for(tokens: int) -> int:
        encoded = inputs * limits.encoder_length  # one input may start in another's last page
        if limits.inline_images:  # any of the tokens may be an image's
            encoded = min(tokens, limits.max_encoded)
        return layout.sequence_pages(tokens) + layout.cross_pages(encoded)

    required = config.max_model_len or min(SHORTEST_USEFUL_LENGTH, length or SHORTEST_USEFUL_LENGTH)
    fitting = bisect_right(range(1, (length or required) + 1), pages, key=pages_for)
    if fitting < required:
        needed = pages_for(required) * layout.page_bytes
        raise NotEnoughMemoryError(
            f"One sequence of {required:,} tokens needs {readable(needed)}, but the arena has "
            f"{readable(max(room, 0))}. {_remedy(config, fitting)}"
        )
    length = length and fitting
    sequences = min(limits.max_num_seqs, pages // layout.sequence_pages(1))
    return pages, replace(
        limits, max_num_seqs=sequences, max_model_len=length, max_encoder_inputs=inputs
    )


def readable(size: float) -> str:
    for unit, scale in ("GiB", 2**30), ("MiB", 2**20):
        if size >= scale:
            return f"{size / scale:,.2f} {unit}"
    return f"{size / 2**10:,.2f} KiB"


def _remedy(config: EngineConfig, longest: int) -> str:
    more = "free some memory or, on a GPU, raise gpu_memory_utilization"
    if config.kv_cache_memory_bytes is not None:
        more = "raise kv_cache_memory_bytes"
    if longest:
        return f"Lower max_model_len to {longest:,}, or {more}."
    return f"To make room, {more}."
