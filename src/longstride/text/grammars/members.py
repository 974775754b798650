"""Writes the rules for an object's members, or for an array's unique items.

A rule of llguidance's can carry a number of 64 bits, and its alternatives can test and change it. Here that
number records which members have been written, so that any order takes one alternative for each member.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

from longstride.text.grammars.lark import Lark
from longstride.text.schemas import SchemaError

_BITS = 64
_SHARED_BITS = 20  # kept for optional members, where there are not enough bits for all


@dataclass(frozen=True)
class Members:
    listed: tuple[tuple[str, bool], ...]  # each one's expression, and whether it is required
    others: tuple[str, ...]  # these may come any number of times
    least: int
    most: int | None
    any_order: bool


class _Field(NamedTuple):
    """Some bits of the number."""

    start: int
    width: int

    def __str__(self) -> str:
        return f"[{self.start}:{self.start + self.width}]"

    def set_to(self, value: int) -> list[str]:
        keep = (1 << _BITS) - 1 - (((1 << self.width) - 1) << self.start)
        return [f"bit_and({keep:#x})"] * (self.width > 1) + [f"bit_or({value << self.start:#x})"]


class _Plan(NamedTuple):
    moves: list[tuple[list[str], list[str]]]  # for each listed member: its conditions, and its changes
    other: tuple[list[str], list[str]]
    has_required: list[str]  # all hold once the required members are written
    has_optional_left: list[str]
    may_repeat: bool = False


def write_members(lark: Lark, members: Members, separator: str, closer: str) -> str:
    """An expression for the members with `separator` between them, and then `closer`."""
    required = sum(is_required for _, is_required in members.listed)
    optional = len(members.listed) - required
    # The count is of the members that are not required.
    least = max(members.least - required, 0)
    most = None if members.most is None else members.most - required
    if not members.others and most is not None and most >= optional:
        most = None
    if most == 0:
        members = Members(tuple(m for m in members.listed if m[1]), (), 0, None, members.any_order)
        most, optional = None, 0
    width = max(least, most or 0).bit_length()
    count = _Field(_BITS - width, width)
    plan = _any_order(members, count.start) if members.any_order else _in_order(members, count, least)
    if least > 1 and (members.others or plan.may_repeat):
        raise SchemaError("its minProperties could be met by repeating a key. Name the keys in required")
    if least > optional and not members.others:
        raise SchemaError("its minProperties is more than the keys that it allows")
    if not (members.listed or members.others):
        return closer

    room = [] if most is None else [f"lt({count}, {most})"]
    member, after = lark.reserve(), lark.reserve()
    options = []
    moves = [
        *zip(members.listed, plan.moves, strict=True),
        *(((o, False), plan.other) for o in members.others),
    ]
    for (expression, is_required), (conditions, changes) in moves:
        if not is_required:
            conditions, changes = conditions + room, changes + [f"incr({count})"] * bool(width)
        *first, last = changes or ["_"]
        then = f"{after}::{last}"
        for change in reversed(first):  # a reference makes one change, so each further one takes a rule
            then = f"{lark.parametric(then)}::{change}"
        options.append(f"{expression} {then}{_when(conditions)}")
    lark.define(member, " | ".join(options), parametric=True)

    # A separator is allowed only if some member can follow it.
    more = room + ([] if members.others else plan.has_optional_left)
    if more and plan.has_required:
        more = [f"or(not({_all(plan.has_required)}), {_all(more)})"]
    done = plan.has_required + [f"ge({count}, {least})"] * bool(least)
    lark.define(after, f"{closer}{_when(done)} | {separator} {member}::_{_when(more)}", parametric=True)
    return lark.entry(member) if required or least else f"({closer} | {lark.entry(member)})"


def _in_order(members: Members, count: _Field, least: int) -> _Plan:
    """Records the place after the last member written. Unlisted members come last."""
    total = len(members.listed)
    place = _Field(0, max(total, 1).bit_length())
    optional_ahead = sum(not is_required for _, is_required in members.listed)
    moves, after_required = [], 0
    for index, (_, is_required) in enumerate(members.listed):
        conditions = [f"ge({place}, {after_required})", f"le({place}, {index})"]
        if least > optional_ahead and not members.others:  # too many must not be skipped
            conditions.append(f"ge({count}, {least - optional_ahead})")
        moves.append((conditions, place.set_to(index + 1)))
        optional_ahead -= not is_required
        after_required = index + 1 if is_required else after_required
    has_required = [f"ge({place}, {after_required})"] * bool(after_required)
    return _Plan(moves, (has_required, place.set_to(total)), has_required, [f"lt({place}, {total})"])


def _any_order(members: Members, bits: int) -> _Plan:
    """Gives each member a bit, the required ones first.

    Where the bits run out, the last required members keep their order among themselves. Optional members
    then share fields, each of which records its last member. So none is ever ruled out, but one can come
    again after another of its field.
    """
    required = sum(is_required for _, is_required in members.listed)
    optional = len(members.listed) - required
    free = required  # required members with a bit each
    if required > (spare := bits - min(optional, _SHARED_BITS)):
        free = spare - required.bit_length()
    queue = _Field(free, (required - free).bit_length())
    start = queue.start + queue.width
    width = next(w for w in range(1, _BITS) if (bits - start) // w * (2**w - 1) >= optional)
    fields = min((bits - start) // width, optional)

    moves, seen = [], {True: 0, False: 0}
    for _, is_required in members.listed:
        rank = seen[is_required]
        seen[is_required] += 1
        if not is_required:
            field, value = _Field(start + rank % fields * width, width), rank // fields + 1
            moves.append(([f"ne({field}, {value})"], field.set_to(value)))
        elif rank < free:
            moves.append(([f"bit_clear({rank})"], [f"set_bit({rank})"]))
        else:
            moves.append(([f"eq({queue}, {rank - free})"], [f"incr({queue})"]))
    has_required = [f"is_ones({_Field(0, free)})"] * bool(free)
    has_required += [f"eq({queue}, {required - free})"] * bool(queue.width)
    left = f"not(is_ones({_Field(start, fields)}))" if optional else "not(true)"
    return _Plan(moves, ([], []), has_required, [left] * (width == 1), may_repeat=width > 1)


def _all(conditions: Iterable[str]) -> str:
    return reduce(lambda first, second: f"and({first}, {second})", conditions)


def _when(conditions: Sequence[str]) -> str:
    return f" %if {_all(conditions)}" if conditions else ""
