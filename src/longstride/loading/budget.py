"""Fits the weights, the context and the cache into this machine's memory, before any of it is used."""

from dataclasses import asdict, dataclass, replace

from longstride.cache import PAGE_SLOTS, pages_for
from longstride.errors import OptionError
from longstride.loading.options import EngineOptions
from longstride.machine import format_size

_WORKING_BYTES = 256 << 20  # activations, logits and the interpreter's growth
_DEFAULT_CONTEXTS = 8  # a cache for more than this many full contexts would rarely be hit
_MAX_STATES = 96
_MAX_WINDOWS = 64
_MAX_SHARERS = 4  # a cache is cut to no less than this part, however many models there are
_MIN_DRAFT_TOKENS = 2048  # a draft model with a smaller cache would sit out too many requests


@dataclass(frozen=True)
class Budget:
    context: int
    pages: int
    window_pages: int  # of sliding-window layers
    states: int  # of recurrent layers: a sequence needs one to run, and the prefix cache keeps the rest
    advice: str = ""  # for a prompt that is too long
    draft_pages: int | None = None  # of each kind, if the draft model does not have as many as the model


@dataclass(frozen=True)
class Room:
    """The memory that models are fitted into, and how many of them take turns in it."""

    available: int
    models: int = 1


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """What a model and its drafters take: their weights, and each unit of their cache."""

    weight_bytes: int
    page_bytes: int
    window_page_bytes: int
    most_window_pages: int
    state_bytes: int
    picture_bytes: int = 0  # that the vision encoder takes, from the first picture on

    def total(self, budget: Budget) -> int:
        """Returns the bytes in use once the cache is full."""
        pages = budget.pages * self.page_bytes + budget.window_pages * self.window_page_bytes
        return (
            _WORKING_BYTES + self.weight_bytes + self.picture_bytes + pages + budget.states * self.state_bytes
        )


def fit(
    options: EngineOptions,
    *,
    weight_bytes: int,
    page_bytes: int,
    max_positions: int,
    available: int,
    state_bytes: int = 0,
    window_page_bytes: int = 0,
    most_window_pages: int = 0,
    picture_bytes: int = 0,
) -> Budget:
    """By default the cache gets a quarter of what the weights leave, or up to half if one context needs it.

    It takes memory only as it fills. A context that is not given is the model's, or what the cache holds.
    Recurrent states take an eighth of what the weights leave, or a third of a cache whose size is given.
    So do sliding windows beyond the first, without which long sequences would run one at a time.
    Room for pictures is left only out of a cache that is sized here, since there may never be one.
    """

    def bytes_for(tokens: int, windowed: int = most_window_pages) -> int:
        """In one sequence, if `windowed` of its pages at most keep their sliding layers."""
        return pages_for(tokens) * page_bytes + min(pages_for(tokens), windowed) * window_page_bytes

    left = available - weight_bytes - _WORKING_BYTES
    if left < bytes_for(1) + state_bytes:
        advice = "a smaller model" if options.weights == "q4" else "weights q4 or a smaller model"
        least = weight_bytes + _WORKING_BYTES + bytes_for(1) + state_bytes
        raise OptionError(
            f"Not enough memory: the model needs {format_size(least)} "
            f"and {format_size(available)} is available. Try {advice}."
        )
    context = int(options.context or min(max_positions, 1 << 30))
    if context > max_positions:
        raise OptionError(f"A context of {context} tokens is longer than the model's own, {max_positions}.")
    context_bytes = bytes_for(context)

    cache_bytes = options.cache_bytes()
    share = left // 8 if cache_bytes is None else cache_bytes // 3
    # A context that was asked for comes first, and so does one page.
    share = min(share, (cache_bytes or left) - (context_bytes if options.context else bytes_for(1)))
    states = max(1, min(share // state_bytes, _MAX_STATES)) if state_bytes else 0
    further = max(0, share - states * state_bytes) // window_page_bytes if window_page_bytes else 0
    further = min(further, (_MAX_WINDOWS - 1) * most_window_pages)
    if cache_bytes is None:
        set_aside = states * state_bytes + further * window_page_bytes
        left -= set_aside + (0 if options.context else min(picture_bytes, left // 2))
        needed = min(context_bytes, left if options.context else left // 2)
        cache_bytes = max(bytes_for(1), needed, min(left // 4, _DEFAULT_CONTEXTS * context_bytes))
        cache_bytes += set_aside
    elif cache_bytes > left:
        raise OptionError(
            f"Not enough memory for a cache of {format_size(cache_bytes)}: "
            f"{format_size(left)} is available beside the weights."
        )

    # One sequence may be as long as the room allows. What is left is for short ones, which need both kinds.
    room, both = cache_bytes - states * state_bytes, page_bytes + window_page_bytes
    windowed = most_window_pages + further
    longest = min(pages_for(context), max(room // both, (room - windowed * window_page_bytes) // page_bytes))
    more = min((room - bytes_for(longest * PAGE_SLOTS, windowed)) // both, 1 << 30)
    pages, window_pages = longest + more, min(longest, windowed) + more
    if pages <= 0 or (options.context and pages < pages_for(context)):
        tokens = options.context or PAGE_SLOTS
        limit = "the cache memory is" if options.cache_memory else "the memory available for it is"
        least = bytes_for(tokens) + state_bytes
        raise OptionError(
            f"A context of {tokens} tokens needs {format_size(least)} of cache, "
            f"but {limit} {format_size(cache_bytes)}."
        )
    if pages * PAGE_SLOTS < context:
        return Budget(
            pages * PAGE_SLOTS,
            pages,
            window_pages,
            states,
            f" More cache memory would raise that, up to {context}.",
        )
    return Budget(context, pages, window_pages, states)


def among(own: Budget, footprint: Footprint, models: int) -> Budget:
    """Cuts the cache that a model would have alone to its share among `models`, but never below one context.

    So where a long answer ends does not depend on which other models are served, or loaded.
    """
    sharers, one_context = min(models, _MAX_SHARERS), pages_for(own.context)
    pages = max(own.pages // sharers, one_context)
    one_window = min(one_context, footprint.most_window_pages, own.window_pages)
    return replace(
        own,
        pages=pages,
        window_pages=max(own.window_pages // sharers, one_window),
        states=-(-own.states // sharers),
        draft_pages=own.draft_pages and min(own.draft_pages, pages),
    )


# The rest is for a drafter that nobody asked for. Each function takes the budget that the model has alone,
# and returns one with the same context and room for the drafter, or None if there is none.


def share_cache(
    options: EngineOptions, own: Budget, both: Footprint, max_positions: int, available: int
) -> Budget | None:
    """Fits a drafter into a cache whose size is given, which then has to hold a whole context for both."""
    try:
        shared = fit(options, **asdict(both), max_positions=max_positions, available=available)
    except OptionError:
        return None
    return shared if shared.context == own.context else None


def add_head(own: Budget, alone: Footprint, both: Footprint, available: int) -> Budget | None:
    """Fits a head, which makes each of the model's pages larger."""
    return own if both.total(own) - alone.total(own) <= _spare(own, alone, available) else None


def add_draft_model(own: Budget, alone: Footprint, both: Footprint, available: int) -> Budget | None:
    """Fits a draft model, which can make do with fewer pages than the model: it sits out longer requests."""
    room = _spare(own, alone, available)
    own = replace(own, states=max(own.states, 1) if both.state_bytes else 0)
    no_pages = replace(own, pages=0, window_pages=0)
    room -= both.total(no_pages) - alone.total(no_pages)
    page_bytes = both.page_bytes + both.window_page_bytes - alone.page_bytes - alone.window_page_bytes
    pages = min(own.pages, room // page_bytes)
    enough = pages >= pages_for(min(own.context, _MIN_DRAFT_TOKENS))
    return replace(own, draft_pages=pages) if enough else None


def _spare(own: Budget, alone: Footprint, available: int) -> int:
    """Returns half of what the model and its full cache leave. The rest is for the machine's other work."""
    return (available - alone.total(own)) // 2
