"""Computes RoPE frequencies. They feed the answer, so use only IEEE arithmetic and our `exp` and `log`."""

import math
from dataclasses import dataclass

from longstride._native import exp, log
from longstride.checkpoints import Config
from longstride.errors import ModelError
from longstride.models.settings import rope_section

_MAX_HEAD_SIZE = 4096


@dataclass(frozen=True)
class Rope:
    frequencies: list[float]  # radians a position, for each pair of a head's elements
    magnitude: float = 1.0
    stretched_positions: int = 0  # the context that scaling reaches, where the config may not say so
    axes: tuple[int, ...] = ()  # for each pair, if pictures have their own positions: see `Graph.rotations`


def read_rope(config: Config, head_size: int, max_positions: int, rotated_share: float | None = None) -> Rope:
    """Reads a config's RoPE. `rotated_share` is the usual part of a head that rotates, if a part may."""
    settings = rope_section(config)
    share = settings.number(
        "partial_rotary_factor", config.number("partial_rotary_factor", rotated_share or 1)
    )
    if share > 1 or (share < 1 and rotated_share is None):
        raise ModelError(
            f"{config.source}: 'partial_rotary_factor' is not supported at {share} for this architecture."
        )
    rotated = int(head_size * share)
    if share < 1 and (rotated == 0 or rotated % 2):
        raise ModelError(
            f"{config.source}: 'partial_rotary_factor' rotates {rotated} of a head's {head_size} elements, "
            "but they turn in pairs."
        )
    return scaled_rope(settings, config.number("rope_theta", 10_000.0, minimum=2), rotated, max_positions)


def scaled_rope(settings: Config, default_theta: float, head_size: int, max_positions: int) -> Rope:
    theta = settings.number("rope_theta", default_theta, minimum=2)
    if head_size % 2 or not 0 < head_size <= _MAX_HEAD_SIZE:
        raise ModelError(
            f"{settings.source}: the head size, {head_size}, must be even and at most {_MAX_HEAD_SIZE}."
        )
    plain = [exp(-log(theta) * pair / head_size) for pair in range(0, head_size, 2)]
    # GGUF stores Llama 3's scaling only as its result, one divisor for each frequency.
    plain = divided(plain, settings, "frequency_divisors")
    kind = settings.text("rope_type", settings.text("type", "default"))
    if kind in ("default", "dynamic"):  # dynamic scaling starts only past max_position_embeddings
        return Rope(plain)
    if kind == "proportional":  # only the fastest pairs turn
        turning = settings.number("partial_rotary_factor", 1.0) * head_size // 2
        factor = settings.number("factor", 1.0, minimum=1)
        return Rope([frequency / factor * (pair < turning) for pair, frequency in enumerate(plain)])
    if kind not in ("linear", "llama3", "yarn"):
        raise ModelError(
            f"{settings.source}: rope scaling '{kind}' is not supported; linear, llama3 and yarn are."
        )
    factor = settings.number("factor", minimum=1)
    trained = settings.integer("original_max_position_embeddings", max_positions)
    if kind == "yarn":
        return _yarn(plain, settings, theta, factor, trained)
    if kind == "linear":
        return Rope([frequency / factor for frequency in plain])
    low, high = settings.number("low_freq_factor"), settings.number("high_freq_factor")
    turns = [trained * frequency / math.tau for frequency in plain]
    return Rope([_slowed(f, factor, 1 - _ramp(n, low, high)) for f, n in zip(plain, turns, strict=True)])


def divided(frequencies: list[float], settings: Config, key: str) -> list[float]:
    """Divides each frequency by its own number in the setting `key`, if there is that setting."""
    if (divisors := settings.numbers(key, len(frequencies))) is None:
        return frequencies
    frequencies = [frequency / divisor for frequency, divisor in zip(frequencies, divisors, strict=True)]
    if max(frequencies) > math.tau:
        raise ModelError(f"{settings.source}: '{key}' make a pair turn more than once a token.")
    return frequencies


def _yarn(plain: list[float], settings: Config, theta: float, factor: float, trained: int) -> Rope:
    def pair_with(turns: float) -> float:
        return len(plain) * (log(trained / math.tau) - log(turns)) / log(theta)

    def gain(strength: float) -> float:
        return 1 + 0.1 * strength * log(factor)

    first, last = pair_with(settings.number("beta_fast", 32.0)), pair_with(settings.number("beta_slow", 1.0))
    if settings.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(plain) - 1)
    strength, base = settings.number("mscale", 0, minimum=0), settings.number("mscale_all_dim", 0, minimum=0)
    magnitude = gain(strength) / gain(base) if strength and base else gain(1)
    return Rope(
        [_slowed(frequency, factor, _ramp(pair, first, last)) for pair, frequency in enumerate(plain)],
        settings.number("attention_factor", magnitude),
        int(min(trained * factor, 1 << 30)),
    )


def _ramp(x: float, low: float, high: float) -> float:
    return 0.0 if x <= low else 1.0 if x >= high else (x - low) / (high - low)


def _slowed(frequency: float, factor: float, share: float) -> float:
    return frequency * (1 - share) + frequency / factor * share
