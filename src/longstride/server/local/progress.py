"""How far a query has come, in the detail that another engine needs to take it over. All of it pickles."""

from dataclasses import dataclass, field

from longstride.server.backend import Event


@dataclass(frozen=True, slots=True)
class Opening:
    """What a second try could decide otherwise: a template may print the date, and seeds are drawn."""

    prompts: list[list[int]]
    seeds: list[int]  # one for each prompt


@dataclass(frozen=True, slots=True)
class Place:
    """Where an unfinished choice stands. The counts are of the whole answer so far."""

    tokens: list[int]
    cached_tokens: int
    steps: int
    drafted: int
    decode_seconds: float


@dataclass(frozen=True, slots=True)
class Progress:
    """Events, with the tokens that they came from, so that a reader has both or neither."""

    events: list[Event]
    places: dict[int, Place] = field(default_factory=dict)  # each with only its new tokens
    opening: Opening | None = None  # with `Started`


@dataclass(frozen=True, slots=True)
class Bookmark:
    """The sum of a query's progress. A choice that is neither placed nor finished has not begun."""

    opening: Opening
    places: dict[int, Place] = field(default_factory=dict)
    finished: set[int] = field(default_factory=set)
