"""A message's content, in any protocol. A block that we do not know must not end a conversation."""

import json
from collections.abc import Iterable
from typing import Annotated, Any, Self

from pydantic import ConfigDict, model_validator

from longstride.protocols.fields import Fields, Items, Json, string_as
from longstride.session.query import Attachment, Part

_TEXTS = ("text", "input_text", "output_text")
_MEDIA = ("image", "audio", "video", "file", "document", "screenshot")
_OPAQUE = ("encrypted_content", "encrypted_index", "signature", "data", "cache_control", "id", "status")
_MAX_WORD = 1024  # characters: anything longer without a space is encoded data


class Block(Fields):
    model_config = ConfigDict(extra="allow")

    type: str = "text"
    text: str | None = None

    @model_validator(mode="after")
    def _has_text(self) -> Self:
        if self.type in _TEXTS and self.text is None:
            raise ValueError("should have a text")
        return self

    def part(self, field: str) -> Part:
        """`field` is its place in the body."""
        match self.model_dump(exclude_none=True):
            case {"text": text} | {"refusal": str(text)} | {"source": {"type": "text", "data": str(text)}}:
                return str(text)
            case {"type": kind} if any(word in _MEDIA for word in kind.split("_")):
                return Attachment(kind, f"{field}.type")
            case other:
                return as_text(other)


Content = Annotated[Items[Block], string_as(lambda text: {"type": "text", "text": text})]


def parts_of(blocks: Iterable[Block], field: str) -> list[Part]:
    return [block.part(f"{field}[{index}]") for index, block in enumerate(blocks)]


def as_text(unknown: Json) -> str:
    """Shows the model all that it could read of a block or an item."""
    return json.dumps(_readable(unknown), ensure_ascii=False) + "\n"


def _readable(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _readable(item) for key, item in value.items() if key not in _OPAQUE}
    if isinstance(value, str) and len(value) > _MAX_WORD and " " not in value and value.isascii():
        return "..."
    return [_readable(item) for item in value] if isinstance(value, list) else value
