"""Reads a JSON Schema into a graph of cases.

Strictly read, every value of the graph is valid, or else the schema is refused by keyword and path.
Otherwise what cannot be enforced is left out. Either way, an object that lists properties and says nothing
of others gets no others: a model that may invent keys often never stops.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from typing import Any

from longstride.text.grammars.cases import Array, Case, Constants, Member, Node, Object, Others, objects
from longstride.text.grammars.choices import Choice, Choices, type_of
from longstride.text.grammars.keywords import TYPES, Keywords
from longstride.text.grammars.pruning import prune
from longstride.text.grammars.references import Part
from longstride.text.grammars.scalars import fits, is_regular, read_number, read_string
from longstride.text.schemas import SchemaError
from longstride.text.workarounds.json_schema import finds

MAX_KEYS = 2000  # that may come next in one place. Each is an item in the matcher's row
_MAX_MIXED_PATTERNS = 3  # with more patternProperties than this, a key may match only one of them
_OVERLAP_DEPTH = 4  # how far into two branches of a oneOf to look for what tells them apart
_NODE_STEPS = 20
_SPEAK_OF_OTHERS = ("additionalProperties", "patternProperties", "propertyNames")

Parts = tuple[Part, ...]


def read_schema(schema: Mapping[str, Any], *, strict: bool, object_only: bool = False) -> Node:
    """The values of `schema`. With `object_only`, just those that are objects."""
    return _Reader(strict).read(Part(dict(schema)), object_only)


class _Reader:
    def __init__(self, strict: bool) -> None:
        self._keywords = Keywords(strict)
        self._choices = Choices(self._keywords)
        self._nodes: dict[Parts, Node] = {}  # by the parts that all apply to the value
        self._waiting: list[Parts] = []

    def read(self, root: Part, object_only: bool) -> Node:
        top = self._node((root, Part({"type": "object"})) if object_only else (root,))
        anything = self._node(())
        for parts in self._waiting:  # it grows as we go
            node = self._nodes[parts]
            node.cases = self._all_cases(parts)
            if not (node.cases or self._keywords.strict) and _is_a_slip(parts):
                declared = {"type": parts[0].keywords["type"]} if "type" in parts[0].keywords else {}
                node.cases = self._all_cases((Part(declared),))
            if sum(len(case.members) for case in objects(node)) > MAX_KEYS:
                if self._keywords.strict:
                    reason = f"the object at {node.path} has more than {MAX_KEYS} properties"
                    raise SchemaError(reason, "grammar_too_complex")
                node.cases = [Object([], [Others(anything)])]
        prune(top, list(self._nodes.values()), anything, self._keywords)
        return top

    def _node(self, parts: Sequence[Part]) -> Node:
        key = tuple(dict.fromkeys(part for part in parts if part.value not in (True, {})))
        if key not in self._nodes:
            self._choices.spend(_NODE_STEPS)
            self._nodes[key] = Node(key[0].path, [], tuple(key[0].keywords)) if key else Node("#")
            self._waiting.append(key)
        return self._nodes[key]

    def _all_cases(self, parts: Parts) -> list[Case]:
        return [case for choice in self._choices.of(parts) for case in self._cases(choice)]

    def _cases(self, choice: Choice) -> Iterator[Case]:
        for kind in _types(choice):
            if case := self._scalar(choice, kind) if kind in TYPES[:-2] else self._container(choice, kind):
                if self._keywords.strict:
                    self._check_rivals(choice, case)
                yield case

    def _scalar(self, choice: Choice, kind: str, *, with_formats: bool = True) -> Case | None:
        self._choices.spend(2)
        if choice.values is not None:
            values = [value for value in choice.values.values() if type_of(value) == kind]
        elif kind == "string":
            return read_string(self._keywords, choice.parts, with_formats=with_formats)
        elif kind in ("integer", "number"):
            return read_number(self._keywords, choice.parts, kind)
        else:
            values = [None] if kind == "null" else [True, False]
        values = [value for value in values if fits(self._keywords, choice.parts, value)]
        return Constants(kind, values) if values else None

    def _container(self, choice: Choice, kind: str) -> Case | None:
        self._keywords.check_supported(choice.parts, kind)
        least, most = self._keywords.counts(choice.parts, "Items" if kind == "array" else "Properties")
        if most is not None and most < least:
            return None
        if kind == "object":
            return self._object(choice, least, most)
        *prefix, rest = map(self._node, self._items(choice.parts))
        unique = [found.path for found in self._keywords.each(choice.parts, "uniqueItems") if found.value]
        return Array(prefix, rest, least, most, unique[0] if unique else None)

    def _items(self, parts: Parts) -> list[list[Part]]:
        """The schemas for each place of an array that has its own, and then those for the rest."""
        layouts = []
        for part in parts:
            prefix, rest = self._keywords.get(part, "prefixItems"), self._keywords.get(part, "items")
            if rest and isinstance(rest.value, list):  # a tuple, as drafts up to 7 write it
                prefix, rest = rest, self._keywords.get(part, "additionalItems")
            layouts.append((prefix.inside() if prefix else [], [rest] if rest else []))
        places = range(max((len(own) for own, _ in layouts), default=0) + 1)
        return [[item for own, others in layouts for item in own[at : at + 1] or others] for at in places]

    def _object(self, choice: Choice, least: int, most: int | None) -> Object | None:
        parts, required = choice.parts, self._required(choice.parts)
        if most is not None and most < len(required):
            return None
        listed = self._listed(parts)
        schemas = {key: self._member(parts, key) for key in [*listed, *required]}
        hints = {part: None for hint in choice.hints for c in self._choices.of([hint]) for part in c.parts}
        hinted = self._listed(list(hints))
        usable = {key for key, found in (hinted | listed).items() if found[0].value is not False}
        is_closed = (
            usable
            and least <= len(usable.union(required))
            and not any(keyword in part.keywords for part in parts for keyword in _SPEAK_OF_OTHERS)
            and not any(found.value for found in self._keywords.each(parts, "unevaluatedProperties"))
        )
        if is_closed:
            # Where hints disagree about a key, it may have any value.
            schemas |= {key: found * (len(found) == 1) for key, found in hinted.items() if key not in schemas}
        members = [Member(key, self._node(value), key in required) for key, value in schemas.items()]
        return Object(members, [] if is_closed else list(self._others(parts)), least, most)

    def _listed(self, parts: Sequence[Part]) -> dict[str, list[Part]]:
        listed: dict[str, list[Part]] = {}
        for found in self._keywords.each(parts, "properties"):
            for key in found.value:
                listed.setdefault(key, []).append(found.at(key))
        return listed

    def _required(self, parts: Parts) -> dict[str, None]:
        return {key: None for found in self._keywords.each(parts, "required") for key in found.value}

    def _patterns(self, parts: Parts) -> list[str]:
        tables = self._keywords.each(parts, "patternProperties")
        return list(
            {p: None for found in tables for p in found.value if is_regular(self._keywords, found, p)}
        )

    def _member(self, parts: Parts, key: str | None, matching: Sequence[str] = ()) -> list[Part]:
        """The schemas for the value of `key`, or else of an unlisted key that has the patterns `matching`."""
        self._choices.spend(2)
        if key is not None:
            matching = [pattern for pattern in self._patterns(parts) if finds(pattern, key)]
        schemas = []
        for part in parts:
            own = [
                t.at(key)
                for t in self._keywords.each([part], "properties")
                if key is not None and key in t.value
            ]
            for table in self._keywords.each([part], "patternProperties"):
                own += [table.at(pattern) for pattern in matching if pattern in table.value]
                if len(self._patterns((part,))) < len(table.value):
                    own.append(Part(True))  # the key may have a pattern that was left out
            schemas += own or self._keywords.each([part], "additionalProperties")
        return schemas

    def _others(self, parts: Parts) -> Iterator[Others]:
        patterns = self._patterns(parts)
        for size in range(len(patterns) + 1 if len(patterns) <= _MAX_MIXED_PATTERNS else 2):
            for matching in combinations(patterns, size):
                avoiding = tuple(pattern for pattern in patterns if pattern not in matching)
                schemas = self._member(parts, None, matching)
                if all(part.value is not False for part in schemas):
                    yield Others(self._node(schemas), matching, avoiding)

    def _check_rivals(self, choice: Choice, case: Case) -> None:
        """Refuses a oneOf or a `not`, unless no value of `case` can match what it must not."""
        if not choice.rivals:
            return
        types = {case.type, "integer"} if case.type == "number" else {case.type}
        start = choice._replace(types=choice.types & types, rivals=())
        keys = (
            {member.key for member in case.members} if isinstance(case, Object) and not case.others else None
        )
        for rivals in choice.rivals:
            for rival in rivals.parts():
                if any(
                    self._may_exist(both, _OVERLAP_DEPTH, keys) for both in self._choices.of([rival], start)
                ):
                    reason = "has branches that may overlap" if rivals.taken else "is not supported"
                    self._keywords.cannot(rivals.keyword.path, reason)

    def _may_exist(self, choice: Choice, depth: int, keys: set[str] | None = None) -> bool:
        """Whether `choice` may have a value, with no keys but `keys`. In doubt, it may."""
        self._choices.spend(_NODE_STEPS)
        for kind in _types(choice):
            if kind == "object":
                required = self._required(choice.parts)
                if keys is not None and not keys.issuperset(required):
                    continue
                needs = [self._member(choice.parts, key) for key in required]
            elif kind == "array":
                least, most = self._keywords.counts(choice.parts, "Items")
                if most is not None and most < least:
                    continue
                needs = self._items(choice.parts)[:least]
            elif self._scalar(choice, kind, with_formats=False):  # validators may ignore a format
                return True
            else:
                continue
            options = (self._choices.of(parts) for parts in needs)
            if not depth or all(any(self._may_exist(c, depth - 1) for c in inner) for inner in options):
                return True
        return False


def _is_a_slip(parts: Parts) -> bool:
    """Whether a schema that nothing fits was not meant so, as with an integer whose enum holds strings."""
    return len(parts) == 1 and bool(parts[0].keywords) and "not" not in parts[0].keywords


def _types(choice: Choice) -> list[str]:
    """The types to make a case for. That of all numbers covers the integers."""
    covered = "integer" if choice.values is None and "number" in choice.types else None
    return [kind for kind in TYPES if kind in choice.types and kind != covered]
