"""What one render of a chat template may do. Work is counted, never timed, so load refuses nothing.

A step is a turn of a loop, a value looked at, or 1,024 characters gone through. The allowance grows with
the conversation, so a template that loops fails soon on a short chat.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextvars import ContextVar
from typing import Any

from jinja2.utils import Namespace

BASE_STEPS = 250_000
STEPS_PER_CHARACTER = 2
# Gemma 4's and gpt-oss's templates look through all the messages for each message.
STEPS_PER_MESSAGE_PAIR = 4
MAX_STEPS = 100_000_000
BASE_CHARACTERS = 1 << 20
GROWTH = 8  # characters out for each one in
MAX_CHARACTERS = 16 << 20
MAX_INTEGER_BITS = 4096

CHARACTERS_PER_STEP = 1024
ITEM_CHARACTERS = 8  # what an item of a list or a dict counts as, beside its own text
_REWRITES = 16  # a macro's output is written again by each macro that it passes through
_STEPS_BETWEEN_CHECKS = 20_000
_TEXTS = (str, bytes)
_COLLECTIONS: tuple[type[Collection[Any]], ...] = (
    list,
    tuple,
    set,
    range,
    type({}.items()),
    type({}.keys()),
    type({}.values()),
)

# Called now and then during long work, such as a render, which it may end by raising.
interruption: ContextVar[Callable[[], None]] = ContextVar("interruption", default=lambda: None)


class OverBudgetError(Exception):
    """The template has passed a limit. The message completes "The chat template ..."."""


class RenderBudget:
    """Counts one render. The input is measured only if the base allowance runs out, as it seldom does."""

    def __init__(self, variables: dict[str, Any]) -> None:
        self.steps = self.written = 0
        self.max_steps, self.max_characters = BASE_STEPS, BASE_CHARACTERS
        self._unmeasured: dict[str, Any] | None = variables
        self._next_check = _STEPS_BETWEEN_CHECKS

    def spend(self, steps: int) -> None:
        self.steps += steps
        if self.steps > self._next_check:
            self._check_steps()

    def counted(self, items: Iterable[Any], steps: int) -> Iterator[Any]:
        for item in items:
            self.steps += steps
            if self.steps > self._next_check:
                self._check_steps()
            yield item

    def allow(self, characters: int) -> None:
        """Refuses to let a value of this size be made."""
        if characters > self.max_characters:
            self._allow_for_input()
            if characters > self.max_characters:
                raise OverBudgetError(f"passed its limit of {self.max_characters} characters")

    def write(self, characters: int) -> None:
        """Counts output, which a macro or a block holds until it ends."""
        self.written += characters
        if self.written > self.max_characters:
            self.allow(self.written // _REWRITES)

    def read(self, value: object) -> int:
        """Pays for going through all of a value, and returns about the length of its text."""
        if type(value) is str:
            size = len(value)
        else:
            size = _size(value, self.spend)
            self.allow(size)  # a list can hold one long text many times
        self.spend(1 + size // CHARACTERS_PER_STEP)
        return size

    def compare(self, value: object) -> None:
        """Pays for comparing a value. Texts are left out, since nearly all differ at once."""
        _size(value, self.spend)

    def made(self, value: object) -> None:
        """Pays for a new value, but not for the older ones that it holds."""
        if isinstance(value, int):
            check_integer(value.bit_length())
        elif size := own_size(value):
            self.allow(size)
            self.spend(size // CHARACTERS_PER_STEP)

    def _check_steps(self) -> None:
        interruption.get()()
        if self.steps > self.max_steps:
            self._allow_for_input()
            if self.steps > self.max_steps:
                raise OverBudgetError(f"passed its limit of {self.max_steps} steps")
        self._next_check = min(self.steps + _STEPS_BETWEEN_CHECKS, self.max_steps)

    def _allow_for_input(self) -> None:
        if (variables := self._unmeasured) is not None:
            self._unmeasured = None
            size, pairs = _size(variables, lambda _: None), len(variables["messages"]) ** 2
            steps = BASE_STEPS + STEPS_PER_CHARACTER * size + STEPS_PER_MESSAGE_PAIR * pairs
            self.max_steps = min(steps, MAX_STEPS)
            self.max_characters = min(BASE_CHARACTERS + GROWTH * size, MAX_CHARACTERS)


def check_integer(bits: int) -> None:
    if bits > MAX_INTEGER_BITS:
        raise OverBudgetError(f"passed its limit of {MAX_INTEGER_BITS} bits in a number")


def own_size(value: object) -> int:
    """The size of a text, or of a collection without what is in it."""
    if isinstance(value, str | bytes):
        return len(value)
    return len(value) * ITEM_CHARACTERS if isinstance(value, list | tuple | dict | set) else 0


def _size(value: object, spend: Callable[[int], None]) -> int:
    """About the length of a value's text. It pays a step for each value inside, as often as it appears."""
    size = 0
    unread: list[Collection[object]] = [(value,)]
    while unread:
        items = unread.pop()
        spend(len(items))
        size += ITEM_CHARACTERS * len(items)
        for item in items:
            if isinstance(item, _TEXTS):
                size += len(item)
            elif isinstance(item, dict):
                unread.append([*item, *item.values()])
            elif isinstance(item, _COLLECTIONS):
                unread.append(item)
            elif isinstance(item, Namespace):
                unread.append((item._Namespace__attrs,))
    return size
