"""Ties an answer to its pictures' files and to the vision encoder, which neither its row nor the model names.

Only the records of requests with pictures carry these, so a job of text alone never reads the encoder.
"""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import suppress

from longstride.batch.identity import DIGITS
from longstride.batch.items import Item
from longstride.batch.template import Template
from longstride.loading.vision import NoVision, VisionRecording
from longstride.pictures import PictureError, Source
from longstride.protocols.fields import Json
from longstride.protocols.local_pictures import LocalPictures


def encoder_digest(vision: VisionRecording | NoVision) -> str | None:
    return vision.digest()[:DIGITS] if isinstance(vision, VisionRecording) else None


def describe(pictures: Sequence[Source], encoder: str | None) -> Json:
    """Returns a record's `pictures`. They are the bytes that were answered, whatever their files hold now."""
    return {"encoder": encoder, "files": [*map(_file_digest, pictures)]}


def change(
    record: Json, item: Item, template: Template | None, encoder: Callable[[], str | None]
) -> str | None:
    """Words what would now give a record's row another answer. A file that has gone contradicts nothing."""
    match record.get("pictures"):
        case {"encoder": before} if before != encoder():
            return "the vision encoder has changed (see --mmproj)"
        case {"files": [*digests]} if template:
            for name, digest in zip(template.pictures(item.fields), digests, strict=False):
                with suppress(PictureError):
                    if _file_digest(LocalPictures(template.folder).source(name)) != digest:
                        return f"the picture {name!r:.200} of line {item.line} has changed"
    return None


def _file_digest(picture: Source) -> str | None:
    """An inline picture has none, since it is part of its row."""
    return hashlib.sha256(picture).hexdigest()[:DIGITS] if isinstance(picture, bytes) else None
