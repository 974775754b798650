"""Fits the weights, the context and the cache into this machine's memory, before any of it is used."""

from dataclasses import dataclass

from longstride.cache import PAGE_SLOTS, pages_for
from longstride.engine.options import EngineOptions
from longstride.errors import OptionError
from longstride.machine import format_size

_WORKING_BYTES = 256 << 20  # activations, logits and the interpreter's growth
_DEFAULT_CONTEXTS = 8  # a cache for more than this many full contexts would rarely be hit
_MOST_STATES = 96


@dataclass(frozen=True)
class Budget:
    context: int
    pages: int
    states: int  # of recurrent layers: a sequence needs one to run, and the prefix cache keeps the rest
    advice: str = ""  # for a prompt that is too long


def fit(
    options: EngineOptions,
    *,
    weight_bytes: int,
    page_bytes: int,
    max_positions: int,
    available: int,
    state_bytes: int = 0,
) -> Budget:
    """By default the cache gets a quarter of what the weights leave, or up to half if one context needs it.

    It takes memory only as it fills. A context that is not given is the model's, or what the cache holds.
    Recurrent states take an eighth of what the weights leave, or a third of a cache whose size is given.
    """
    left = available - weight_bytes - _WORKING_BYTES
    if left < page_bytes + state_bytes:
        advice = "a smaller model" if options.weights == "q4" else "weights q4 or a smaller model"
        least = weight_bytes + _WORKING_BYTES + page_bytes + state_bytes
        raise OptionError(
            f"Not enough memory: the model needs {format_size(least)} "
            f"and {format_size(available)} is available. Try {advice}."
        )
    context = int(options.context or min(max_positions, 1 << 30))
    if context > max_positions:
        raise OptionError(f"A context of {context} tokens is longer than the model's own, {max_positions}.")
    context_bytes = pages_for(context) * page_bytes

    cache_bytes = options.cache_bytes()
    state_room = left // 8 if cache_bytes is None else cache_bytes // 3
    # A context that was asked for comes first, and so does one page.
    state_room = min(state_room, (cache_bytes or left) - (context_bytes if options.context else page_bytes))
    states = max(1, min(state_room // state_bytes, _MOST_STATES)) if state_bytes else 0
    if cache_bytes is None:
        left -= states * state_bytes
        needed = min(context_bytes, left if options.context else left // 2)
        cache_bytes = max(page_bytes, needed, min(left // 4, _DEFAULT_CONTEXTS * context_bytes))
        cache_bytes += states * state_bytes
    elif cache_bytes > left:
        raise OptionError(
            f"Not enough memory for a cache of {format_size(cache_bytes)}: "
            f"{format_size(left)} is available beside the weights."
        )
    pages = min((cache_bytes - states * state_bytes) // page_bytes, 1 << 30)
    if pages <= 0 or (options.context and pages < pages_for(context)):
        tokens = options.context or PAGE_SLOTS
        limit = "the cache memory is" if options.cache_memory else "the memory available for it is"
        least = pages_for(tokens) * page_bytes + state_bytes
        raise OptionError(
            f"A context of {tokens} tokens needs {format_size(least)} of cache, "
            f"but {limit} {format_size(cache_bytes)}."
        )
    if pages * PAGE_SLOTS < context:
        return Budget(
            pages * PAGE_SLOTS, pages, states, f" More cache memory would raise that, up to {context}."
        )
    return Budget(context, pages, states)
