"""Pictures as people save them, and as no one should."""

import base64
import random
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from longstride.pictures import Filter, PictureError, decode, resize
from longstride.pictures.decoding import MAX_BYTES, MAX_SIDE, pixels_of
from tests.support.vision import data_url, file_of, noise

PICTURE = noise(24, 40)
PIXELS = np.asarray(PICTURE)
PNG = file_of(PICTURE)


@pytest.mark.parametrize("method", Filter)
def test_resizing_gives_pillows_bytes(method):
    rng = random.Random(method.name)
    for _ in range(40):
        height, width, to_height, to_width = (
            rng.choice([1, 2, 64, *rng.sample(range(3, 100), 6)]) for _ in range(4)
        )
        pixels = np.frombuffer(rng.randbytes(height * width * 3), np.uint8).reshape(height, width, 3)
        expected = Image.fromarray(pixels)
        for size in ((to_width, height), (to_width, to_height)):  # newer releases may choose the other order
            expected = expected.resize(size, Image.Resampling[method.name.upper()])
        assert np.array_equal(resize(pixels, to_height, to_width, method), expected)


def test_every_spelling_of_base64_gives_the_same_pixels():
    plain = base64.b64encode(PNG).decode()
    spellings = [PNG, plain, data_url(PNG), data_url(PNG, "jpeg"), plain.rstrip("=")]
    spellings += [
        base64.encodebytes(PNG).decode(),
        base64.urlsafe_b64encode(PNG).decode(),
        f"DATA:;base64,{plain}",
    ]
    for source in spellings:
        assert np.array_equal(decode(source), PIXELS)


@pytest.mark.parametrize(
    ("mode", "kind", "options", "most"),
    [
        ("RGB", "WEBP", {"lossless": True}, 0),
        ("RGB", "JPEG", {"quality": 100, "subsampling": 0}, 4),
        ("RGB", "JPEG", {"quality": 100, "subsampling": 0, "progressive": True}, 4),
        ("CMYK", "JPEG", {"quality": 100}, 4),
        (
            "RGB",
            "MPO",
            {"quality": 100, "subsampling": 0, "save_all": True, "append_images": [noise(8, 8)]},
            4,
        ),
        ("P", "GIF", {"save_all": True, "append_images": [noise(24, 40, 1)]}, 0),
        ("L", "PNG", {}, 0),
        ("1", "PNG", {}, 0),
    ],
)
def test_each_format_and_mode_gives_its_first_frame_in_rgb(mode, kind, options, most):
    image = PICTURE.convert(mode)
    assert (
        np.abs(decode(file_of(image, kind, **options)) - np.asarray(image.convert("RGB"), int)).max() <= most
    )


def test_sixteen_bit_grey_is_scaled_and_not_clipped():
    grey = PIXELS[..., 0]
    assert np.array_equal(
        decode(file_of(Image.fromarray(grey.astype(np.uint16) * 257))), grey[..., None].repeat(3, 2)
    )


@pytest.mark.parametrize("scale", [1, 257])
def test_an_image_made_of_integers_keeps_its_greys(scale):
    grey = PIXELS[..., 0]
    assert np.array_equal(pixels_of(Image.fromarray(grey.astype(np.int32) * scale))[..., 0], grey)


def test_a_large_colour_profile_does_not_hide_the_picture():
    assert np.array_equal(decode(file_of(PICTURE, icc_profile=bytes(2 << 20))), PIXELS)


@pytest.mark.parametrize(("depth", "row", "grey"), [(2, b"\x60", 170), (4, b"\x12", 34), (8, b"\1\2", 2)])
def test_a_transparent_grey_is_white_at_any_depth(depth, row, grey):
    header = b"IHDR" + struct.pack(">IIB4x", 2, 1, depth)
    chunks = header, b"tRNS\0\1", b"IDAT" + zlib.compress(b"\0" + row), b"IEND"
    file = PNG[:8] + b"".join((len(c) - 4).to_bytes(4) + c + zlib.crc32(c).to_bytes(4) for c in chunks)
    assert decode(file)[0, :, 0].tolist() == [255, grey]


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photo_is_put_upright(kind, orientation, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = orientation
    PICTURE.save(path := tmp_path / "photo", kind, exif=exif)
    with Image.open(path) as image:
        assert np.array_equal(decode(path.read_bytes()), ImageOps.exif_transpose(image))
    assert decode(path.read_bytes()).shape[0] == (24 if orientation < 5 else 40)


def test_damaged_metadata_does_not_hide_the_picture():
    assert decode(file_of(PICTURE, "JPEG", exif=b"Exif\0\0nonsense")).shape == PIXELS.shape


@pytest.mark.parametrize(
    ("mode", "kind"), [("RGBA", "PNG"), ("LA", "PNG"), ("RGBA", "WEBP"), ("RGBA", "GIF")]
)
def test_black_writing_on_nothing_is_put_on_white(mode, kind):
    image = Image.new("RGBA", (4, 2), (0, 0, 0, 0))
    image.putpixel((1, 1), (0, 0, 0, 255))
    expected = np.full((2, 4, 3), 255)
    expected[1, 1] = 0
    assert np.array_equal(decode(file_of(image.convert(mode), kind, lossless=True)), expected)


def png_that_claims(width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (b"", "is empty"),
        ("", "is empty"),
        (PNG[:-200], "cut short"),
        (file_of(PICTURE, "JPEG")[:-100], "cut short"),
        (file_of(PICTURE, "BMP"), "not a PNG, JPEG, WebP or GIF"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "HEIC format. Convert it"),
        (file_of(PICTURE, "JPEG")[:-2] + b"\xff\xda\0\x08\1\1\0\0\x3f\0" * 1000, "1000 scans"),
        (b"<svg/>", "not a PNG, JPEG, WebP or GIF"),
        ("data:image/png;base64,!!", "not valid base64"),
        ("https://example.com/cat.png", "fetches no URL"),
        ("photo.png", "opens no path"),
        (png_that_claims(9000, 9000), "9000 x 9000 pixels"),
        (png_that_claims(12_000, 12_000), "pixels"),
        (png_that_claims(100_000, 100_000), "too many pixels"),
        (png_that_claims(MAX_SIDE + 1, 1), f"{MAX_SIDE} on a side"),
        (PNG + bytes(MAX_BYTES), f"limit of {MAX_BYTES} bytes"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "file",
)
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_a_bad_picture_is_refused_with_its_cause(source, cause):
    with pytest.raises(PictureError, match=cause):
        decode(source)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF"])
def test_a_file_with_random_damage_gives_pixels_or_a_refusal(kind):
    rng, whole, refused = random.Random(kind), file_of(PICTURE, kind), 0
    for _ in range(60):
        data = bytearray(whole)
        data[rng.randrange(rng.choice([40, len(data)]))] = rng.randrange(256)
        try:
            assert decode(bytes(data)).shape[2] == 3
        except PictureError:
            refused += 1
    assert refused
