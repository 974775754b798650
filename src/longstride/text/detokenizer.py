"""Reads a tokenizer's decoder as a map from each vocabulary entry to the bytes that it stands for."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

import tokenizers

from longstride.errors import ModelError

# Byte-level vocabularies write printable Latin-1 bytes as themselves, and the rest from U+0100 up.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF_CHARACTER = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Detokenizer:
    """Accepts only decoders under which a token's bytes do not depend on its neighbours."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        if backend.decoder is None:
            raise ModelError("The tokenizer has no decoder, so its tokens cannot be turned into text.")
        self.strips_leading_space = False
        self._replacements: list[tuple[str, str]] = []
        self._to_bytes: Callable[[str], bytes] = str.encode
        fused = False
        for step in _steps(json.loads(backend.decoder.__getstate__())):
            match step:
                case {"type": "ByteLevel"}:
                    self._to_bytes, fused = _from_byte_level, True
                case {"type": "ByteFallback"}:
                    self._to_bytes = _from_byte_fallback
                case {"type": "Replace", "pattern": {"String": old}, "content": new}:
                    self._replacements.append((old, new))
                case {"type": "Metaspace", "replacement": space, "prepend_scheme": scheme}:
                    self._replacements.append((space, " "))
                    self.strips_leading_space = scheme != "never"
                case {"type": "Fuse"}:
                    fused = True
                # Before the tokens are fused, Strip would act on each one of them.
                case {"type": "Strip", "content": " ", "start": 0 | 1 as start, "stop": 0} if fused:
                    self.strips_leading_space |= start == 1
                case _:
                    raise ModelError(
                        f"The tokenizer's {step['type']} decoder is not supported: Longstride reads "
                        "byte-level and SentencePiece-style tokenizers."
                    )

    def bytes_of(self, entry: str) -> bytes:
        for old, new in self._replacements:
            entry = entry.replace(old, new)
        return self._to_bytes(entry)


def _steps(decoder: dict[str, Any]) -> Iterator[dict[str, Any]]:
    if decoder["type"] == "Sequence":
        for inner in decoder["decoders"]:
            yield from _steps(inner)
    else:
        yield decoder


def _from_byte_level(entry: str) -> bytes:
    try:
        return bytes([_BYTE_OF_CHARACTER[character] for character in entry])
    except KeyError:  # an added token, stored as plain text
        return entry.encode()


def _from_byte_fallback(entry: str) -> bytes:
    byte = _FALLBACK_BYTE.fullmatch(entry)
    return bytes.fromhex(byte[1]) if byte else entry.encode()
