"""Reads the pictures that only a local user may give: paths, bytes and Pillow images. No server uses this."""

import os
import secrets
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from longstride.errors import FieldError, RequestError
from longstride.pictures import PictureError, Source
from longstride.pictures.decoding import is_inline, pixels_of, read_file
from longstride.protocols.content import PICTURE_KEYS
from longstride.session.query import Attachment, Chat, Part

_DEPTH = 6  # of a picture in a conversation: message, content, block, image_url, url


class LocalPictures:
    """Lets objects pass through the code that reads JSON, each as a ticket."""

    def __init__(self, folder: Path = Path()) -> None:
        """Relative paths start from `folder`."""
        self._folder = folder
        self._objects: dict[str, object] = {}

    def as_json(self, value: Any, key: object = None, depth: int = 0) -> Any:
        """Returns messages with a ticket for each object that stands where a picture may."""
        if depth > _DEPTH or value is None or isinstance(value, str | int | float):
            return value
        if isinstance(value, Mapping):
            return {name: self.as_json(item, name, depth + 1) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.as_json(item, key, depth + 1) for item in value]
        if key not in (*PICTURE_KEYS, "images"):
            return value
        self._objects[ticket := secrets.token_hex(16)] = value
        return ticket

    def opened(self, chat: Chat) -> Chat:
        """Returns the chat with its files read, and its tickets redeemed."""
        messages = [replace(each, parts=[*map(self._open, each.parts)]) for each in chat.messages]
        for value in self._objects.values():  # it stood where no picture does, as in a call's arguments
            raise RequestError(
                f"Only JSON data can go in messages, not this {type(value).__name__}.", "messages"
            )
        return replace(chat, messages=messages)

    def _open(self, part: Part) -> Part:
        if not (isinstance(part, Attachment) and isinstance(part.picture, str)):
            return part
        given = self._objects.pop(part.picture, part.picture)
        try:
            return replace(part, picture=self.source(given))
        except PictureError as error:
            name = f", {os.fspath(given)!r:.200}," if isinstance(given, str | os.PathLike) else ""
            raise FieldError("The picture in ", part.place, f"{name} {error}.", "invalid_image") from None

    def source(self, given: object) -> Source:
        if isinstance(given, str) and is_inline(given):
            return given
        if isinstance(given, str) and "://" in given:
            raise PictureError(
                "is a URL, and Longstride fetches none. Download it, and give its path or its bytes"
            )
        if isinstance(given, str | os.PathLike):
            return read_file(self._folder / os.path.expanduser(given))  # noqa: PTH111
        if isinstance(given, bytes | bytearray | memoryview):
            return bytes(given)
        from PIL.Image import Image  # slow to import

        if isinstance(given, Image):
            return pixels_of(given)
        raise PictureError(f"must be a path, bytes or a Pillow image, not this {type(given).__name__}")
