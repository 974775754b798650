"""Keeps text from a model or a file from acting on the terminal."""

_SHOWN_AS = {
    code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\n\t"
} | {ord("\r"): ""}


def printable(text: str) -> str:
    """`text` with its control characters spelled out."""
    return text.translate(_SHOWN_AS)
