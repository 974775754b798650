"""Turns a picture's file into upright RGB pixels. Every decoder used here works in integers."""

import base64
import io
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from PIL.Image import Image

Pixels: TypeAlias = NDArray[np.uint8]  # [row, column, channel]
# A `data:` URL or bare base64, a file's bytes, or pixels. Any other text is an address, and is refused.
Source: TypeAlias = str | bytes | Pixels

MAX_BYTES = 32 << 20
MAX_PIXELS = 1 << 26  # a phone's photo of 64 megapixels fits
MAX_SIDE = 1 << 15
# Each of a JPEG's scans is a pass over all its pixels, progressive or not. Cameras write ten at most, but the
# marker also occurs by chance in the video of a motion photo.
_MAX_SCANS = 1000
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_BRANDS = {b"heic": "HEIC", b"heix": "HEIC", b"mif1": "HEIF", b"avif": "AVIF"}  # as phones save photos
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_BASE64 = re.compile(r"[A-Za-z0-9+/_\s=-]*", re.ASCII)
_FILE_START = re.compile(r"iVBORw0KGg|[/_]9j[/_]|UklGR|R0lGOD")  # of the four formats, in base64
_PNG_START, _PNG_DEPTH = b"\x89PNG\r\n\x1a\n", 24  # the second is where the file has its bits per sample
_MAX_PATH = 4096
_ORIENTATION = 0x0112
# By EXIF's orientation, the name of the flip or turn that puts the picture upright.
_TURNS = {
    2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE",
    6: "ROTATE_270", 7: "TRANSVERSE", 8: "ROTATE_90",
}  # fmt: skip


class PictureError(Exception):
    """A picture cannot be used. The message completes a sentence that starts with the picture's name."""


def decode(source: Source) -> Pixels:
    """Reads a picture, or an animation's first frame. Its size is checked before it is unpacked."""
    if isinstance(source, np.ndarray):
        return source
    with _opened(source) as image:
        return pixels_of(image)


def count_pixels(source: Source) -> int:
    """Returns the pixels that `decode` would unpack, from the header alone. One that it refuses has none."""
    if isinstance(source, np.ndarray):
        return 0
    with suppress(PictureError), _opened(source) as image:
        _check_size(*image.size)
        return image.width * image.height
    return 0


def pixels_of(image: "Image") -> Pixels:
    """Returns an image upright, in 8-bit RGB, on white where it is transparent."""
    from PIL import Image

    _check_size(*image.size)
    with _explained():
        image.load()
        turn = None
        with suppress(Exception):  # the pixels are still good when their metadata is not
            turn = _TURNS.get(image.getexif().get(_ORIENTATION, 1))
        # A conversion would clip 16-bit grey to white. Mode I may hold it, or else an array of bytes' values.
        if image.mode.startswith("I;16") or (image.mode == "I" and np.asarray(image).max() > 0xFF):
            levels = np.asarray(image)
            levels = np.where(levels == image.info.get("transparency"), 0xFFFF, levels)
            image = Image.fromarray((np.clip(levels, 0, 0xFFFF) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image = image if image.mode == "RGB" else image.convert("RGB")
        return np.asarray(image.transpose(Image.Transpose[turn]) if turn else image)


def is_inline(source: str) -> bool:
    """Whether a text is a picture itself, or a broken one, rather than the address of one."""
    if source[:5].lower() == "data:" or _FILE_START.match(source):
        return True
    return not 0 < len(source) <= _MAX_PATH and bool(_BASE64.fullmatch(source))


def read_file(path: str | os.PathLike[str]) -> bytes:
    """Reads a picture that the user of this process has named. A server's client never gets here."""
    try:
        with Path(os.path.expanduser(path)).open("rb") as file:  # noqa: PTH111 (which raises on ~unknown)
            if stat.S_ISREG((status := os.fstat(file.fileno())).st_mode):
                _check_bytes(status.st_size)
            return file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise PictureError(f"cannot be read: {reason}") from None


@contextmanager
def _opened(source: str | bytes) -> Iterator["Image"]:
    from PIL import Image  # slow to import, and most runs have no use for it

    data = _from_base64(source) if isinstance(source, str) else source
    if not data:
        raise PictureError("is empty")
    _check_bytes(len(data))
    if data[4:8] == b"ftyp" and (kind := _BRANDS.get(data[8:12])):
        raise PictureError(f"is in the {kind} format. Convert it to JPEG or PNG")
    with _explained(), Image.open(io.BytesIO(_without_profile(data)), formats=_FORMATS) as image:
        if image.format in ("JPEG", "MPO") and data.count(b"\xff\xda") > _MAX_SCANS:
            raise PictureError(f"is a JPEG with more than {_MAX_SCANS} scans")
        if image.format == "PNG" and image.mode == "L" and "transparency" in image.info:
            # Pillow widens the greys to 8 bits, but not the transparent one.
            most = (1 << data[_PNG_DEPTH]) - 1
            image.info["transparency"] *= 0xFF // most if image.info["transparency"] <= most else 1
        yield image


def _without_profile(data: bytes) -> bytes:
    """Drops a PNG's colour profile. Pillow refuses a large one, as a calibrated screen's screenshots have."""
    if not (data.startswith(_PNG_START) and b"iCCP" in data):
        return data
    kept, start = bytearray(_PNG_START), len(_PNG_START)
    while (name := data[start + 4 : start + 8]) not in (b"IEND", b""):
        end = start + 12 + int.from_bytes(data[start : start + 4])  # with its length, name and checksum
        kept += b"" if name == b"iCCP" else data[start:end]
        start = end
    return bytes(kept) + data[start:]


def _from_base64(text: str) -> bytes:
    if not is_inline(text):
        raise PictureError(
            "is neither a data: URL nor a picture in base64. Longstride fetches no URL and opens no path or "
            "file id for a client, so send the picture inline, as data:image/png;base64,..."
        )
    start = match.end() if (match := _DATA_URL.match(text)) else 0
    encoded = "".join(text[start:].split()).rstrip("=")  # some encoders wrap their lines, or do not pad
    try:
        return base64.b64decode(encoded + "=" * (-len(encoded) % 4), b"-_", validate=True)
    except ValueError:
        raise PictureError("is not valid base64") from None


def _check_bytes(size: int) -> None:
    if size > MAX_BYTES:
        raise PictureError(f"is over the limit of {MAX_BYTES} bytes for a picture")


def _check_size(width: int, height: int) -> None:
    if not (0 < width * height <= MAX_PIXELS and max(width, height) <= MAX_SIDE):
        raise _too_many_pixels(f"{width} x {height}")


def _too_many_pixels(size: str) -> PictureError:
    return PictureError(f"has {size} pixels. A picture may have 1 to {MAX_PIXELS}, and {MAX_SIDE} on a side")


@contextmanager
def _explained() -> Iterator[None]:
    from PIL import Image, UnidentifiedImageError

    try:
        yield
    except (PictureError, MemoryError):
        raise
    except UnidentifiedImageError:
        raise PictureError("is not a PNG, JPEG, WebP or GIF file, or its start is damaged") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise _too_many_pixels("too many") from None
    except Exception as error:  # a decoder can fail in any way on a damaged file
        raise PictureError(f"is damaged or cut short ({error})") from None
