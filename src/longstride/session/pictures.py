"""Checks a conversation's pictures, and finds their slots in its prompt."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from longstride.engine.picture_encoder import Picture
from longstride.engine.picture_feed import Placement, PromptPictures
from longstride.engine.request import Request
from longstride.errors import FieldError, RequestError
from longstride.graph import Grid
from longstride.loading.vision import NoVision, Vision
from longstride.pictures import PictureError, Source, decode
from longstride.pictures.decoding import MAX_PIXELS, count_pixels
from longstride.session.history import newest_from_user
from longstride.session.query import Attachment, Chat, Message, Part
from longstride.text.picture_marks import PictureMarks
from longstride.text.render_budget import interruption

# For one conversation. The pixels are those of 88 photos of 12 megapixels.
MAX_PICTURES, MAX_TOTAL_PIXELS = 256, 1 << 30
_REMEMBERED_FILES = 4096

# A conversation sends its pictures again with every turn. By cache salt and the hash of a file, this holds
# the hash of its pixels, its height and its width.
_files: OrderedDict[tuple[str | None, bytes], tuple[bytes, int, int]] = OrderedDict()
_files_lock = threading.Lock()


class ChatPictures:
    """Takes one conversation's pictures from its messages to its prompt."""

    def __init__(self, vision: Vision | NoVision, salt: str | None) -> None:
        self.marks = PictureMarks(vision.recording.markers if isinstance(vision, Vision) else ())
        self._vision, self._salt = vision, salt
        self._pictures: list[Picture] = []

    @property
    def shown(self) -> list[Picture]:
        """The pictures that the template has put in the prompt, in order."""
        return [self._pictures[number] for number in self.marks.shown]

    def marked(self, chat: Chat) -> list[Message]:
        """Returns the messages with a mark for each picture.

        A bad one is refused if a person has just sent it. Elsewhere it becomes a note, since an agent cannot
        take it out of its history.
        """
        if isinstance(self._vision, Vision):
            _check_amount(chat.pictures)
        newest = newest_from_user(chat.messages)
        return [
            replace(message, parts=[self._mark(part, message is newest) for part in message.parts])
            for message in chat.messages
        ]

    def with_slots(self, tokens: list[int]) -> list[int]:
        """Repeats each tile's slot token, once for each of its vectors."""
        if not (isinstance(self._vision, Vision) and self.shown):
            return tokens
        slot = self._vision.recording.slot_token
        sizes = [rows * columns for picture in self.shown for rows, columns in picture.shapes]
        if tokens.count(slot) != len(sizes):
            raise RequestError(
                "The chat template, or a message, writes a picture's token by itself.", "messages"
            )
        left = iter(sizes)
        return [each for token in tokens for each in [token] * (next(left) if token == slot else 1)]

    def without_slots(self, tokens: Sequence[int]) -> list[int]:
        """Takes pictures out of earlier turns that have come as tokens, since their pixels have not."""
        slot = self._vision.recording.slot_token if isinstance(self._vision, Vision) else None
        return [token for token in tokens if token != slot]

    def _mark(self, part: Part, is_new: bool) -> Part:
        if not isinstance(part, Attachment):
            return part
        if isinstance(self._vision, NoVision):
            if is_new and part.picture is not None and self._vision.reason:
                raise FieldError("The picture in ", part.place, f" cannot be read. {self._vision.reason}")
            return part
        if part.picture is None:
            if is_new:
                raise FieldError(
                    "", part.field, f" is {part.kind!r}, but this model reads only text and pictures."
                )
            return f"[{part.kind} left out: this model reads only text and pictures]"
        try:
            digest, height, width = _identify(part.picture, self._salt)
        except PictureError as error:
            if is_new:
                raise FieldError("The picture in ", part.place, f" {error}.", "invalid_image") from None
            return f"[{part.kind} left out: it {error}]"
        recording = self._vision.recording
        text, shapes = recording.architecture.layout(height, width, recording.markers)
        digest = hashlib.sha256(digest + repr(recording.architecture).encode()).digest()
        self._pictures.append(Picture(part.picture, digest, shapes))
        return self.marks.add(text)


def with_pictures(request: Request, vision: Vision | NoVision, pictures: Sequence[Picture]) -> Request:
    """Gives a request the pictures for which `with_slots` has made room in its prompt."""
    if not (pictures and isinstance(vision, Vision)):
        return request
    if request.adapter and request.adapter.changes_vision:
        raise RequestError(
            "This adapter also changes the vision encoder, which is not supported for pictures. "
            "Merge it into the model, with PEFT's merge_and_unload.",
            "messages",
        )
    recording, placements, end = vision.recording, [], 0
    for picture in pictures:
        grids = []
        for rows, columns in picture.shapes:
            grids.append(Grid(request.prompt.index(recording.slot_token, end), rows, columns))
            end = grids[-1].end
        placements.append(Placement(picture, grids))
    fed = recording.architecture.fed_token
    fed = recording.slot_token if fed is None else fed
    return replace(request, pictures=PromptPictures(placements, vision.encoder, fed, recording.two_way))


def _check_amount(sources: Sequence[Source]) -> None:
    """Refuses too much before any of it is unpacked. Many small files may each hold a huge picture."""
    if len(sources) > MAX_PICTURES:
        raise RequestError(f"There are {len(sources)} pictures, but the limit is {MAX_PICTURES}.", "messages")
    could_exceed = len(sources) * MAX_PIXELS > MAX_TOTAL_PIXELS
    if could_exceed and (pixels := sum(map(count_pixels, sources))) > MAX_TOTAL_PIXELS:
        message = f"The pictures have {pixels} pixels in all, but the limit is {MAX_TOTAL_PIXELS}."
        raise RequestError(message, "messages")


def _identify(source: Source, salt: str | None) -> tuple[bytes, int, int]:
    """Returns the hash of a picture's pixels, its height and its width."""
    interruption.get()()
    if isinstance(source, np.ndarray):
        height, width, _ = source.shape
        digest = hashlib.sha256(f"{height} {width} ".encode())
        digest.update(np.ascontiguousarray(source).data)
        return digest.digest(), height, width
    key = (
        salt,
        hashlib.sha256(b"text " + source.encode() if isinstance(source, str) else b"file " + source).digest(),
    )
    identity = _files.get(key) or _identify(decode(source), salt)
    with _files_lock:
        _files[key] = identity
        _files.move_to_end(key)
        if len(_files) > _REMEMBERED_FILES:
            _files.popitem(last=False)
    return identity
