"""Text to tokens and back: the tokenizer, chat templates, streaming and stop strings."""

from longstride.text.stream import TextStream
from longstride.text.tokenizer import Tokenizer

__all__ = ["TextStream", "Tokenizer"]
