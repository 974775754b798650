"""Puts picture files into the messages of `run` and `chat`."""

import base64
import os
import shlex
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from longstride.errors import RequestError


def read_picture(path: str | os.PathLike[str]) -> str:
    """Returns a file as a data URL, which a server takes too. It is checked before any model is loaded."""
    from longstride.pictures.decoding import PictureError, decode, read_file  # slow to import

    try:
        decode(data := read_file(path))
    except PictureError as error:
        raise RequestError(f"The picture {os.fspath(path)!r:.200} {error}.", code="invalid_image") from None
    return f"data:application/octet-stream;base64,{base64.b64encode(data).decode()}"


def typed_paths(text: str) -> list[str]:
    """Reads one path as it stands, or several as a terminal quotes the files that are dragged onto it."""
    if not os.path.exists(os.path.expanduser(text)):  # noqa: PTH110, PTH111 (these raise on no name)
        with suppress(ValueError):
            return shlex.split(text)
    return [text]


def user_message(text: str, pictures: Sequence[str] = ()) -> dict[str, Any]:
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in pictures]
    return {"role": "user", "content": [*parts, {"type": "text", "text": text}] if parts else text}
