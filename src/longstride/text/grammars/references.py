"""The parts of a schema document, and where their references lead."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any
from urllib.parse import unquote, urljoin

_DEFAULT_BASE = "https://schema.invalid/"  # only so that relative ids can be joined; nothing is fetched


class Part:
    """A place in a document. There is one object for each place, so parts compare by identity."""

    def __init__(self, value: Any, parent: "Part | None" = None, step: str | int = "#") -> None:
        self.value = value
        self.keywords: dict[str, Any] = value if isinstance(value, dict) else {}
        self.path: str = f"{parent.path}/{step}" if parent else "#"
        self._root: Part = parent._root if parent else self
        self._children: dict[str | int, Part] = {}
        # An $id starts a resource, in which references are relative to it.
        self._resource: Part = parent._resource if parent else self
        self._base: str = parent._base if parent else _DEFAULT_BASE
        is_old = "draft-04" in str(self._root.keywords.get("$schema"))
        if isinstance(name := self.keywords.get("id" if is_old else "$id"), str) and name[:1] != "#":
            self._resource, self._base = self, _join(self._base, name).partition("#")[0]

    def at(self, step: str | int) -> "Part":
        if step not in self._children:
            self._children[step] = Part(self.value[step], self, step)
        return self._children[step]

    def inside(self) -> list["Part"]:
        """The items of a list, or the values of an object."""
        steps = range(len(self.value)) if isinstance(self.value, list) else self.keywords
        return [self.at(step) for step in steps]

    def follow(self, reference: str) -> "Part | None":
        """The target of a $ref that stands here, if it is in this document."""
        address, _, fragment = reference.partition("#")
        start = self._root._named.get(_join(self._base, address)) if address else self._resource
        if start is None:
            return None
        if fragment[:1] not in ("", "/"):
            return self._root._named.get(f"{start._base}#{fragment}")
        # Many schemas give their parts ids, and still refer to the definitions at the top.
        return start._descend(fragment) or (None if address else self._root._descend(fragment))

    def _descend(self, pointer: str) -> "Part | None":
        part = self
        try:
            for step in unquote(pointer).split("/")[1:]:
                key = step.replace("~1", "/").replace("~0", "~")
                part = part.at(int(key) if isinstance(part.value, list) else key)
        except (LookupError, TypeError, ValueError):
            return None
        return part

    @cached_property
    def _named(self) -> dict[str, "Part"]:
        """The resources and anchors under this part, by their addresses."""
        named: dict[str, Part] = {}
        for part in self._walk():
            named.setdefault(part._base, part._resource)
            for keyword, mark in ("$anchor", ""), ("$id", "#"), ("id", "#"):
                if isinstance(name := part.keywords.get(keyword), str) and name.startswith(mark):
                    named.setdefault(f"{part._base}#{name.removeprefix(mark)}", part)
        return named

    def _walk(self) -> Iterator["Part"]:
        yield self
        for part in self.inside():
            yield from part._walk()


def _join(base: str, address: str) -> str:
    try:
        return urljoin(base, address)
    except ValueError:
        return address
