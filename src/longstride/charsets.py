"""Tells how a text file was saved, from its first bytes."""

import codecs

from longstride.errors import RequestError

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive, such as an Excel or Word file",
    b"\xd0\xcf\x11\xe0": "an old Excel or Word file",
    b"\x1f\x8b": "compressed with gzip",
    b"PAR1\x15": "a Parquet file",
    b"%PDF-": "a PDF",
    b"{\\rtf1": "rich text",
}


def find_encoding(head: bytes, source: str) -> str:
    """UTF-8, or whatever a byte-order mark says. Others are never guessed: a wrong guess would be silent."""
    for start, kind in _NOT_TEXT.items():
        if head.startswith(start):
            raise RequestError(f"{source} is {kind}. Save it as plain text, in UTF-8.")
    return next((name for mark, name in _MARKS if head.startswith(mark)), "utf-8")


def nul_error(source: str) -> RequestError:
    return RequestError(f"{source} holds NUL bytes, so it is binary or unmarked UTF-16. Save it as UTF-8.")
