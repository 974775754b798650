"""Our tokenizer, as llguidance needs to see it."""

import json
from collections.abc import Sequence
from functools import lru_cache

from llguidance import LLTokenizer, TokenizerWrapper

from longstride.text import Tokenizer

_CACHED_TEXTS = 4096
_LONGEST_CACHED = 256  # bytes


def grammar_tokenizer(tokenizer: Tokenizer, vocabulary: int, eos_tokens: Sequence[int]) -> LLTokenizer:
    return LLTokenizer(
        TokenizerWrapper(_Speller(tokenizer, vocabulary, eos_tokens)), eos_token=list(eos_tokens)
    )


class _Speller:
    """Finds tokens that spell forced text exactly.

    A tokenizer alone would not: it normalises text, adds a dummy space, and reads special tokens in it.
    """

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, vocabulary: int, eos_tokens: Sequence[int]) -> None:
        # Markers such as <think> are often not flagged as special. A grammar must name them to allow them.
        markers = {
            entry["id"]
            for entry in json.loads(tokenizer.to_json())["added_tokens"]
            if entry["special"] or (entry["content"].startswith("<") and entry["content"].endswith(">"))
        }
        self.eos_token_id = eos_tokens[0]
        self.tokens = [tokenizer.token_bytes(token) for token in range(vocabulary)]
        self.special_token_ids = sorted(token for token in {*markers, *eos_tokens} if token < vocabulary)
        self._tokenizer = tokenizer
        self._special = frozenset(self.special_token_ids)
        self._single_bytes = {
            data[0]: token
            for token, data in enumerate(self.tokens)
            if len(data) == 1 and token not in self._special
        }
        self._cached = lru_cache(_CACHED_TEXTS)(self._spell)

    def __call__(self, data: bytes) -> list[int]:
        return (self._cached if len(data) <= _LONGEST_CACHED else self._spell)(data.decode())

    def _spell(self, text: str) -> list[int]:
        data = text.encode()
        for lead in ("", "\n"):  # a lead takes the dummy space upon itself
            if tokens := self._ending(self._tokenizer.encode(lead + text, add_special_tokens=False), data):
                return tokens
        if len(text) > 1:
            return self._spell(text[: len(text) // 2]) + self._spell(text[len(text) // 2 :])
        return [self._single_bytes[byte] for byte in data if byte in self._single_bytes]

    def _ending(self, tokens: list[int], data: bytes) -> list[int]:
        """The last of `tokens`, if they spell `data` as ordinary text."""
        end = len(data)
        for at, token in reversed(list(enumerate(tokens))):
            if token in self._special or token >= len(self.tokens):
                break
            if not data.endswith(self.tokens[token], 0, end):
                break
            end -= len(self.tokens[token])
            if end == 0:
                return tokens[at:]
        return []
