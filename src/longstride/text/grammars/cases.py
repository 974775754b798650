"""A schema in the form that grammars are written from: a graph with no $ref, allOf or oneOf left in it."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

from longstride.text.schemas import Schema


@dataclass(frozen=True)
class InputFormat:
    """What a custom tool takes in place of JSON: any text, or text that matches a grammar."""

    syntax: Literal["text", "lark", "regex"]
    definition: str = ""


@dataclass(eq=False)
class Node:
    """The values that may stand in one place: those of any of its cases. With no cases, there are none."""

    path: str  # in the schema, for errors
    cases: list["Case"] = field(default_factory=list)
    keywords: tuple[str, ...] = ()  # those at the path, for errors


@dataclass
class Constants:
    """Some given scalars, all of one type."""

    type: str
    values: list[object]


@dataclass
class Number:
    type: str  # "integer" or "number"
    schema: Schema  # for llguidance


@dataclass
class String:
    least: int = 0
    most: int | None = None
    patterns: tuple[str, ...] = ()
    formats: tuple[str, ...] = ()
    grammar: InputFormat | None = None  # in place of all the others
    type = "string"

    def schema(self) -> Schema:
        """The same strings, as a schema for llguidance."""
        parts: list[Schema] = [{"minLength": self.least}] if self.least else []
        parts += [] if self.most is None else [{"maxLength": self.most}]
        parts += [{"pattern": p} for p in self.patterns] + [{"format": f} for f in self.formats]
        return {"type": "string"} | ({"allOf": parts} if parts else {})


@dataclass
class Array:
    prefix: list[Node]  # for the first items
    rest: Node
    least: int
    most: int | None
    unique: str | None = None  # the path of a uniqueItems that applies
    type = "array"

    def needs(self) -> list[Node]:
        return [*self.prefix, self.rest][: self.least]


class Member(NamedTuple):
    key: str
    value: Node
    required: bool


class Others(NamedTuple):
    """The unlisted keys in which all of some patterns are found, and none of some more."""

    value: Node
    matching: tuple[str, ...] = ()
    avoiding: tuple[str, ...] = ()


@dataclass
class Object:
    members: list[Member]  # one whose value has no cases is forbidden
    others: list[Others]
    least: int = 0
    most: int | None = None
    type = "object"

    def needs(self) -> list[Node]:
        return [member.value for member in self.members if member.required]


Case: TypeAlias = Constants | Number | String | Array | Object


def objects(node: Node) -> list[Object]:
    return [case for case in node.cases if isinstance(case, Object)]
