"""The responses that later requests may name. They live in memory alone, apart for each cache salt."""

import json
import pickle
import threading
from collections import OrderedDict
from collections.abc import Iterator

from pydantic import TypeAdapter

from longstride.errors import FieldError
from longstride.protocols import limits
from longstride.protocols.fields import Json
from longstride.protocols.responses_items import Item, MessageItem, OutputItem, Reference

_ENTRY_BYTES = 256  # what Python spends on an entry, beside its data

Key = tuple[str | None, str, str]  # the salt, the kind of entry, and an id


class ResponseStore:
    """Thread-safe. When it is full, the entry that was used longest ago goes.

    A response's entries are itself, its whole input, and each item of its output.
    """

    def __init__(self, capacity: int = limits.STORE_BYTES) -> None:
        self._entries: OrderedDict[Key, bytes] = OrderedDict()
        self._room = capacity
        self._lock = threading.Lock()
        self._item: TypeAdapter[Item] = TypeAdapter(Item)

    def expand(self, salt: str | None, previous_id: str | None, items: list[Item]) -> list[Item]:
        """A request's whole input: the previous response's input and output, and then its own items."""
        expanded, size, pictures = [], 0, 0
        for item, item_bytes in self._resolved(salt, previous_id, items):
            expanded += item
            size += item_bytes
            pictures += sum(map(_picture_bytes, item)) if item_bytes else 0
            # A small body could name one large item many times.
            if size - pictures > limits.HISTORY_BYTES or size > limits.BODY_BYTES_WITH_PICTURES:
                most = f"{limits.HISTORY_BYTES} bytes, or {limits.BODY_BYTES_WITH_PICTURES} with pictures"
                raise FieldError("", "input", f" names stored items of over {most}.")
        return expanded

    def keep(self, salt: str | None, pickled_input: bytes, response: Json) -> None:
        entries = {(salt, "item", item["id"]): json.dumps(item).encode() for item in response["output"]}
        entries[salt, "input", response["id"]] = pickled_input
        entries[salt, "response", response["id"]] = json.dumps(response).encode()
        with self._lock:
            self._entries.update(entries)
            self._room -= sum(len(data) + _ENTRY_BYTES for data in entries.values())
            while self._room < 0:
                self._room += len(self._entries.popitem(last=False)[1]) + _ENTRY_BYTES

    def response(self, salt: str | None, response_id: str) -> bytes | None:
        """The response as JSON, if it is still here."""
        return self._get((salt, "response", response_id))

    def delete(self, salt: str | None, response_id: str) -> None:
        items = json.loads(self.response(salt, response_id) or "{}").get("output", ())
        names = [("response", response_id), ("input", response_id), *(("item", item["id"]) for item in items)]
        with self._lock:
            for kind, name in names:
                if (data := self._entries.pop((salt, kind, name), None)) is not None:
                    self._room += len(data) + _ENTRY_BYTES

    def _resolved(
        self, salt: str | None, previous_id: str | None, items: list[Item]
    ) -> Iterator[tuple[list[Item], int]]:
        """Runs of items, each with the bytes that it took from the store."""
        if previous_id is not None:
            earlier, response = self._get((salt, "input", previous_id)), self.response(salt, previous_id)
            if earlier is None or response is None:
                raise _not_found("previous_response_id", "previous_response_not_found")
            output = map(self._item.validate_python, json.loads(response)["output"])
            yield [*pickle.loads(earlier), *output], len(earlier)
        for index, item in enumerate(items):
            if not isinstance(item, Reference):
                yield [item], 0
            elif (data := self._get((salt, "item", item.id))) is not None:
                yield [self._item.validate_python(json.loads(data))], len(data)
            else:
                raise _not_found(f"input[{index}].id", "item_not_found")

    def _get(self, key: Key) -> bytes | None:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
            return self._entries.get(key)


def _picture_bytes(item: Item) -> int:
    match item:
        case MessageItem(content=blocks) | OutputItem(output=blocks):
            return sum(len(block.picture or "") for block in blocks or ())
    return 0


def _not_found(field: str, code: str) -> FieldError:
    problem = (
        " is not found. A response is stored only in this server's memory, under its cache_salt, until "
        "newer ones need the room. Send the history in input."
    )
    return FieldError("", field, problem, code)
