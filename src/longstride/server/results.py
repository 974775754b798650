"""Bounds the memory that answers take, for each request and for all together.

A small body can ask for a vast reply: choices times tokens times alternatives. The unit is an entry, which is
one token of a reply or one of its alternatives, and takes about 200 bytes until the reply has been sent.
"""

import gc
from collections.abc import Iterable

from longstride.errors import RequestError
from longstride.protocols import limits
from longstride.protocols.errors import ApiError
from longstride.sampling import TokenLogprob
from longstride.session.events import Piece, Started
from longstride.session.query import Query

BYTES_PER_ENTRY = 200
_COPIED_TOKENS_PER_ENTRY = 12  # each sample has its own list of the prompt's tokens, and so has its result
# A full garbage collection walks every entry with the GIL held, and entries that pile up set off one after
# another. So while there are many, it is put off for about fifteen million allocations.
_MANY_ENTRIES = 1 << 17
_RARE_COLLECTIONS = 2000


class ResultMemory:
    """The entries of all requests in progress."""

    def __init__(self) -> None:
        self.entries = 0
        self._thresholds = gc.get_threshold()

    def add(self, entries: int) -> None:
        had_many = self.entries > _MANY_ENTRIES
        self.entries += entries
        if (self.entries > _MANY_ENTRIES) != had_many:
            young, middle, old = self._thresholds
            gc.set_threshold(young, middle, old if had_many else _RARE_COLLECTIONS)


class Share:
    """One request's entries. What it is sure to need is set aside at once, and the rest as it comes."""

    def __init__(self, memory: ResultMemory) -> None:
        self.held = 0
        self._memory = memory
        self._copies = self._received = 0

    def admit(self, query: Query, started: Started, context: int) -> None:
        """Refuses a reply that is sure to be too large, or that is unstreamed and asks for too much.

        An answer with no `max_tokens` is not taken to fill the context, since few do. A stream loses nothing
        by being stopped at the limit, and its client may mean to hang up sooner.
        """
        asked = certain = copies = 0
        for prompt, given, params in zip(started.prompts, query.params, started.params, strict=True):
            room = context - len(prompt)
            longest = room if params.max_tokens is None else min(params.max_tokens, room)
            shortest = longest if params.ignore_eos else min(params.min_tokens or 0, longest)
            echoed, width = len(prompt) * query.echo, params.n * (1 + (params.logprobs or 0))
            is_open_ended = given.max_tokens is None
            # Without logprobs, it takes hours of generation to reach the limit.
            if params.logprobs is None or (query.streamed and is_open_ended):
                longest = shortest = 0
            asked += width * (echoed + (shortest if query.streamed or is_open_ended else longest))
            certain += width * (echoed + shortest)
            copies += (params.n - 1) * len(prompt)
        _check(asked, "could have")
        self._copies = copies // _COPIED_TOKENS_PER_ENTRY
        self.hold(self._copies + certain)

    def count(self, pieces: Iterable[Piece]) -> None:
        self._received += sum(count_logprobs(piece.logprobs) or len(piece.token_ids) for piece in pieces)
        _check(self._received, "has reached")
        self.hold(self._copies + self._received)

    def hold(self, entries: int) -> None:
        """Raises the share to at least this. A small one is never refused."""
        if (more := entries - self.held) <= 0:
            return
        if entries > limits.SMALL_REPLY_ENTRIES and self._memory.entries + more > limits.ALL_REPLIES_ENTRIES:
            message = (
                f"Replies in progress have reached the limit of {limits.ALL_REPLIES_ENTRIES} tokens and "
                "logprobs. Try again shortly."
            )
            raise ApiError(message, 429, code="rate_limit_exceeded")
        self._memory.add(more)
        self.held = entries

    def close(self) -> None:
        self._memory.add(-self.held)
        self.held = 0


def count_logprobs(tokens: list[TokenLogprob] | None) -> int:
    """With their alternatives, of which each has as many as the last, bar an echo's first."""
    return len(tokens) * (1 + len(tokens[-1].top)) if tokens else 0


def _check(entries: int, verb: str) -> None:
    if entries > limits.REPLY_ENTRIES:
        message = (
            f"The reply {verb} {entries} tokens and logprobs, but the limit is {limits.REPLY_ENTRIES}. "
            "Ask for fewer choices, prompts, tokens or top logprobs."
        )
        raise RequestError(message, code="reply_too_large")
