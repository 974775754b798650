"""A message's content, in any protocol. A block that we do not know must not end a conversation."""

import json
from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import BeforeValidator, ConfigDict, model_validator

from longstride.errors import FieldError
from longstride.protocols.fields import Fields, Items, string_as
from longstride.session.query import Attachment, Part

_TEXTS = ("text", "input_text", "output_text")
_MEDIA = ("image", "audio", "video", "file", "document", "screenshot")
PICTURE_KEYS = ("image_url", "source", "image", "data", "base64", "url", "path", "file_id")
_OPAQUE = ("encrypted_content", "encrypted_index", "signature", "cache_control")
_MAX_WORD = 1024  # characters: anything longer without a space is encoded data


def _is_media(kind: str) -> bool:
    return any(word in _MEDIA for word in kind.split("_"))


def _is_picture(kind: str) -> bool:
    return not {"image", "screenshot"}.isdisjoint(kind.split("_"))


def _picture_in(value: object) -> str:
    """Finds a picture's data or address in its block, where each protocol has its own place for it."""
    while isinstance(value, dict):
        value = next((value[key] for key in PICTURE_KEYS if value.get(key)), None)
    return value if isinstance(value, str) else ""


def listed_pictures(images: Iterable[object], field: str) -> list[Part]:
    """Reads Ollama's list of pictures, which go before their message's text."""
    return [Attachment("image", f"{field}[{index}]", _picture_in(each)) for index, each in enumerate(images)]


class Block(Fields):
    model_config = ConfigDict(extra="allow")

    type: str = "text"
    text: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _with_plain_text(cls, block: object) -> object:
        """Takes a bare string for a block, and leaves an unknown block free to have a `text` of its own."""
        match block:
            case str():
                return {"text": block}
            case {"type": kind, "text": text} if kind not in _TEXTS and not isinstance(text, str | None):
                return {"text": as_text(block)}
            case dict() if block.get("type") is None and not block.get("text"):  # vLLM needs no type
                return block | {"type": next(filter(_is_media, map(str, block)), "text")}
        return block

    @property
    def picture(self) -> str | None:
        """Its data or address, if it is a picture."""
        return _picture_in(self.model_extra) if _is_picture(self.type) else None

    def part(self, field: str) -> Part:
        """The block as text, or as an attachment. `field` is its place in the body."""
        match self.model_dump(exclude_none=True):
            case {"type": kind, "text": text, **rest} if kind in _TEXTS or rest.keys() <= set(_OPAQUE):
                return str(text)
            case {"type": "refusal" | "text", "refusal": str(text)} | {
                "source": {"type": "text", "data": str(text)}
            }:
                return str(text)
            case {"type": kind, **rest} if kind in _TEXTS and not rest:
                return ""
            case {"source": {"type": "content"}} as document:  # it is made of blocks, and is no file
                return as_text(document)
            case {"type": kind} if _is_media(kind) and not self.text:
                return Attachment(kind, f"{field}.type", self.picture)
            case other:
                return as_text(other)


Content = Annotated[Items[Block], string_as(lambda text: {"type": "text", "text": text})]


def as_result(value: object) -> object:
    """A tool's result as content. Some clients send the value that the tool returned, which becomes JSON."""
    is_content = isinstance(value, str) or (isinstance(value, list) and all(map(_is_block, value)))
    return value if is_content else json.dumps(_readable(value), ensure_ascii=False)


def _is_block(item: object) -> bool:
    if not (isinstance(item, dict) and isinstance(item.get("text"), str | None)):
        return False
    return isinstance(item.get("type"), str) or item.keys() == {"text"}


Result = Annotated[Content, BeforeValidator(as_result)]
# A history may have begun on a server that numbers its calls.
CallId = Annotated[str, BeforeValidator(lambda given: str(given) if type(given) is int else given)]


def parts_of(blocks: Iterable[Block], field: str) -> list[Part]:
    return [block.part(f"{field}[{index}]") for index, block in enumerate(blocks)]


def check_content(content: object, role: str, field: str) -> None:
    """An answer may have said nothing. Any other message without content has likely misspelled its key."""
    if content is None and role in ("system", "developer", "user"):
        raise FieldError("", f"{field}.content", " is required.")


def as_text(unknown: object) -> str:
    """Shows the model all that it could read of a block or an item."""
    return json.dumps(_readable(unknown), ensure_ascii=False) + "\n"


def _readable(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _readable(item) for key, item in value.items() if key not in _OPAQUE}
    if isinstance(value, str) and len(value) > _MAX_WORD and " " not in value and value.isascii():
        return "..."
    return [_readable(item) for item in value] if isinstance(value, list) else value
