"""Turns a config's RoPE settings into frequencies."""

import math

from stateline.config.hf_config import Config, config_error
from stateline.layers.rope import Rope

# transformers 5 saves `rope_parameters`. Published files have `rope_scaling` and `rope_theta`.
SETTINGS = ("rope_scaling", "rope_parameters")
THETA = ("rope_scaling.rope_theta", "rope_parameters.rope_theta", "rope_theta")
NESTED_ROTARY_FACTOR = tuple(f"{settings}.partial_rotary_factor" for settings in SETTINGS)
PARTIAL_ROTARY_FACTOR = (*NESTED_ROTARY_FACTOR, "partial_rotary_factor")
TRAINED_LENGTH = "original_max_position_embeddings"


def read_rope(
    config: Config,
    head_size: int,
    max_positions: int,
    rotated_share: float = 1.0,
    *,
    theta_factor: float = 1.0,
    default_theta: float = 10_000.0,
) -> tuple[Rope, int]:
    """Read RoPE for a head's leading channels, and the longest context that it is meant for."""
    channels = int(head_size * rotated_share)
    if channels % 2 or not 4 <= channels <= head_size:
        raise config_error(
            f"RoPE would rotate {channels} of a head's {head_size} channels, but needs an even "
            "number, from 4 to the head's size"
        )
    theta = config.number(THETA, default_theta) * theta_factor
    if theta <= 1:
        raise config_error(f"rope_theta is {theta}, but must be above 1")
    frequencies = [theta ** (-channel / channels) for channel in range(0, channels, 2)]

    settings = config.section(SETTINGS)
    kind = settings.choice(
        ("rope_type", "type"), ("default", "linear", "llama3", "yarn"), "default"
    )
    if kind == "default":
        settings.refuse_unless("factor", 1, feature="RoPE scaling without a rope_type")
        return Rope(tuple(frequencies)), max_positions

    trained_length = config.size(TRAINED_LENGTH, settings.size(TRAINED_LENGTH, max_positions))
    factor = settings.number("factor", max_positions / trained_length if kind == "yarn" else None)
    # For each frequency, how far it moves from itself (0) to itself divided by the factor (1).
    shares = [1.0] * len(frequencies)
    if kind == "llama3":
        shares = _llama3(settings, frequencies, trained_length)
    elif kind == "yarn":
        shares = _yarn(settings, frequencies, trained_length)
    scaled = tuple(
        frequency * (1 - share + share / factor)
        for frequency, share in zip(frequencies, shares, strict=True)
    )
    if kind != "yarn":
        return Rope(scaled), max_positions
    # YaRN is switched on by adding its settings alone, so max_position_embeddings may lag.
    length = max(max_positions, int(trained_length * factor))
    return Rope(scaled, _yarn_magnitude(settings, factor)), length


def read_mrope_axes(config: Config, pairs: int, default: list[int]) -> tuple[int, ...]:
    """Read interleaved M-RoPE: pair i takes time, height or width by i mod 3, while that lasts."""
    interleaved, section = (
        tuple(f"{settings}.{key}" for settings in SETTINGS)
        for key in ("mrope_interleaved", "mrope_section")
    )
    config.refuse_unless(interleaved, True, feature="M-RoPE that isn't interleaved")
    counts = config.indices(section) if config.has(section) else default
    if len(counts) != 3:
        raise config_error(f"mrope_section is {counts}, but must count three axes")
    return tuple(pair % 3 if pair // 3 < counts[pair % 3] else 0 for pair in range(pairs))


def require_full_rope(config: Config, model: str) -> None:
    config.refuse_unless(PARTIAL_ROTARY_FACTOR, 1, feature=f"partial RoPE in {model}")


def _llama3(settings: Config, frequencies: list[float], trained_length: int) -> list[float]:
    """Slows the channels that turn few times over the trained length, and not the fast ones."""
    few, many = settings.number("low_freq_factor"), settings.number("high_freq_factor")
    if few > many:
        raise config_error(f"low_freq_factor ({few}) is above high_freq_factor ({many})")
    return [1 - _ramp(trained_length * f / math.tau, few, many) for f in frequencies]


def _yarn(settings: Config, frequencies: list[float], trained_length: int) -> list[float]:
    """As `_llama3`, but the ramp runs over the index of the pair (Peng et al., 2023)."""
    pairs = len(frequencies)

    def pair_that_turns(times: float) -> float:
        return math.log(times * math.tau / trained_length, frequencies[1])

    first = pair_that_turns(settings.number("beta_fast", 32))
    last = pair_that_turns(settings.number("beta_slow", 1))
    if settings.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    # The authors bound the ramp by the number of channels, though it runs over pairs.
    return [_ramp(pair, max(first, 0), min(last, 2 * pairs - 1)) for pair in range(pairs)]


def _yarn_magnitude(settings: Config, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    magnitude = 1 + growth
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        rotated, overall = settings.number("mscale"), settings.number("mscale_all_dim")
        magnitude = (1 + growth * rotated) / (1 + growth * overall)
    return settings.number("attention_factor", magnitude)


def _ramp(x: float, start: float, end: float) -> float:
    """0 up to `start`, 1 from `end`, and a straight line between."""
    if x <= start:
        return 0.0
    return 1.0 if x >= end else (x - start) / (end - start)
