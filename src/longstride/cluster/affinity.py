"""Chooses a replica: the one that has the conversation's earlier turns, or else the least busy.

The front has no tokenizer, and never sees a cache. It remembers which prompts it sent where, each as a chain
of marks: a mark is a hash of one piece of the prompt and of all that came before. A wrong guess costs only
a prefill.
"""

import re
from collections import OrderedDict
from collections.abc import Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import accumulate, count, islice, takewhile

from longstride.cache import PAGE_SLOTS
from longstride.engine.scheduler import Limits
from longstride.session.history import template_messages
from longstride.session.query import Attachment, Chat, Infill, Prompt, Query, RawText

_MAX_MARKS = 4096  # of one prompt
_REMEMBERED_MARKS = 1 << 16  # for each replica: millions of tokens, in about 7 MB
_SPARE_ROWS = 8  # up to here answers share one read of the weights, and a move costs a whole prefill
# A text's unfinished last line is left out, since the next turn continues it.
_PIECE = re.compile(r".{32,255}?\n|.{256}", re.DOTALL)


def marks_of(query: Query, adapter: str | None = None) -> list[int]:
    """Returns chained hashes of the query's first prompt, which is enough: a query stays on one replica.

    `adapter` is the digest of the one that it names, under which a replica will cache it.
    """
    pieces = _pieces(query.prompts[0])
    root = hash((query.cache_salt, adapter, next(pieces)))
    chain = accumulate(pieces, lambda mark, piece: hash((mark, piece)), initial=root)
    return list(islice(chain, 1, 1 + _MAX_MARKS))


def _pieces(prompt: Prompt) -> Iterator[Hashable]:
    """Splits a prompt for hashing. Many chats share the first piece, so it gets no mark to draw them by."""
    if isinstance(prompt, Chat):
        system = list(takewhile(lambda message: message.role in ("system", "developer"), prompt.messages))
        yield repr((template_messages(system), prompt.tools, prompt.template_kwargs))
        for message in prompt.messages[len(system) :]:
            text = repr(message)
            pictures = (part.picture for part in message.parts if isinstance(part, Attachment))
            yield from (picture for picture in pictures if isinstance(picture, str | bytes))
            yield from (text[start : start + 256] for start in range(0, len(text), 256))
        return
    yield None
    if isinstance(prompt, Infill):
        prompt = RawText("".join(name + text for name, text in prompt.files) + prompt.prefix)
    if isinstance(prompt, RawText):
        yield from (piece[0] for piece in _PIECE.finditer(prompt.text))
    else:
        yield from zip(*[iter(prompt)] * PAGE_SLOTS, strict=False)


@dataclass
class _Memory:
    marks: OrderedDict[int, bool] = field(default_factory=OrderedDict)  # and whether a prompt ended there
    last_chosen: int = -1

    def match(self, marks: list[int]) -> tuple[int, int]:
        """Returns the length of the longest earlier prompt that this one adds to, and of all that is held."""
        held = list(takewhile(self.marks.__contains__, marks))
        ends = (length for length, mark in enumerate(held, 1) if self.marks[mark] and length < len(marks))
        return max(ends, default=0), len(held)


class Affinity:
    def __init__(self) -> None:
        self._memories: dict[str, _Memory] = {}
        self._clock = count()

    def choose(self, marks: list[int], loads: Mapping[str, int], holder: str | None = None) -> str:
        """Picks a replica. `loads` has each usable one's open answers; `holder` has begun this query."""
        least = min(loads.values())

        def rank(name: str) -> tuple[int, ...]:
            memory = self._memories.setdefault(name, _Memory())
            earlier_turn, held = memory.match(marks)
            shared = held if 2 * held >= len(marks) else 0  # as in another question about one document
            return name != holder, -earlier_turn, loads[name], -shared, memory.last_chosen

        chosen = min((name for name, load in loads.items() if not _is_overloaded(load, least)), key=rank)
        self._remember(self._memories[chosen], marks)
        return chosen

    def keep_only(self, names: Collection[str]) -> None:
        self._memories = {name: memory for name, memory in self._memories.items() if name in names}

    def _remember(self, memory: _Memory, marks: list[int]) -> None:
        memory.last_chosen = next(self._clock)
        for mark in reversed(marks):  # so that a prompt is forgotten from its end, as in the cache
            memory.marks[mark] = memory.marks.pop(mark, False) or mark == marks[-1]
        while len(memory.marks) > _REMEMBERED_MARKS:
            memory.marks.popitem(last=False)


def _is_overloaded(load: int, least: int) -> bool:
    return load > 1.5 * least + _SPARE_ROWS or load >= Limits().sequences > least
