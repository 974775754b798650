"""Keeps special-token text that a caller wrote from becoming a special token.

Before rendering, a random marker goes after the first character of each such text. The markers that
come out of the template show which special tokens in the prompt are the caller's. If there are any, the
prompt is encoded by a twin tokenizer that knows special tokens only by secret aliases, which replace
the template's own. The prompt is always encoded whole, so merges and space rules apply as usual.
"""

import re
import secrets
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from itertools import accumulate

import tokenizers

from longstride.errors import RequestError


def new_marker() -> str:
    """Too long to guess, and all digits, which pass unchanged through JSON, repr and changes of case."""
    return str(10**39 + secrets.randbelow(10**39))


class SpecialTokenGuard:
    def __init__(self, backend: tokenizers.Tokenizer, special_texts: dict[int, str]) -> None:
        self._backend = backend
        self._special_texts = special_texts
        # A string that ends part-way through a special token could be completed by the next string.
        # That rule skips tokens that start like a word, or it would mark ordinary roles and keys.
        openings = [
            f"{re.escape(first)}(?={_any_of(rests, or_cut_short=not first.isalnum())})"
            for first, rests in _by_first_character(special_texts.values()).items()
        ]
        self._opening = re.compile("|".join(openings) or "(?!)")

    def mark(self, text: str, marker: str) -> str:
        return self._opening.sub(rf"\g<0>{marker}", text)

    def encode(self, marked_prompt: str, marker: str) -> list[int]:
        pieces = marked_prompt.split(marker)
        prompt = "".join(pieces)
        marked_characters = {end - 1 for end in accumulate(map(len, pieces[:-1]))}
        encoding = self._backend.encode_batch([prompt], add_special_tokens=False)[0]
        ids: list[int] = encoding.ids

        specials = [(index, token) for index, token in enumerate(ids) if token in self._special_texts]
        genuine = []
        for index, token in specials:
            text = self._special_texts[token]
            span = encoding.token_to_chars(index) or (0, 0)
            # Not found means that a normaliser made the token out of look-alike characters.
            start = prompt.find(text, *span)
            if start >= 0 and marked_characters.isdisjoint(range(start, start + len(text))):
                genuine.append((start, token))
        return ids if len(genuine) == len(specials) else self._twin.encode(prompt, genuine)

    def encode_plain(self, text: str) -> list[int]:
        """Encodes a text in which nothing is a special token."""
        return self._twin.encode(text, [])

    @cached_property
    def _twin(self) -> "_AliasedTokenizer":
        return _AliasedTokenizer(self._backend, self._special_texts)


class _AliasedTokenizer:
    """Shares the original's vocabulary and merges, so it costs almost no memory."""

    def __init__(self, original: tokenizers.Tokenizer, special_texts: dict[int, str]) -> None:
        self._special_texts = special_texts
        self._backend = tokenizers.Tokenizer(original.model)
        if original.normalizer is not None:
            self._backend.normalizer = original.normalizer
        if original.pre_tokenizer is not None:
            self._backend.pre_tokenizer = original.pre_tokenizer

        secret = new_marker()
        added = original.get_added_tokens_decoder()
        self._aliases = {token: f"<{secret}:{token}>" for token in special_texts if token in added}
        for token, alias in self._aliases.items():
            real = added[token]
            added[token] = tokenizers.AddedToken(
                alias, lstrip=real.lstrip, rstrip=real.rstrip, normalized=real.normalized
            )
        self._backend.add_tokens(list(added.values()))
        self._original_ids = {self._backend.token_to_id(new.content): token for token, new in added.items()}
        self._alias_ids = {self._backend.token_to_id(alias) for alias in self._aliases.values()}

    def encode(self, prompt: str, specials: list[tuple[int, int]]) -> list[int]:
        """Encodes the prompt as plain text, but for the special tokens given as (offset, id), in order."""
        pieces, done = [], 0
        for start, token in specials:
            pieces += [prompt[done:start], self._aliases[token]]
            done = start + len(self._special_texts[token])
        aliased = "".join(pieces) + prompt[done:]
        twin_ids = self._backend.encode_batch_fast([aliased], add_special_tokens=False)[0].ids
        if sum(token in self._alias_ids for token in twin_ids) != len(specials):
            raise RequestError("This tokenizer cannot keep the messages' special tokens as text.", "messages")

        ids = []
        for token in twin_ids:
            if token in self._original_ids:
                ids.append(self._original_ids[token])
            elif token in self._special_texts:
                ids += self._spell_out(token)
            else:
                ids.append(token)
        return ids

    def _spell_out(self, token: int) -> list[int]:
        """Unigram models and the like can reach a special token from plain text, as a vocabulary entry."""
        model = self._backend.model
        if any(piece.id == token for piece in model.tokenize("\U0010ffff")):
            return [token]  # the unknown token, which stands for text that has no other spelling
        return [piece.id for character in self._special_texts[token] for piece in model.tokenize(character)]


def _by_first_character(texts: Iterable[str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for text in texts:
        groups[text[0]].append(text[1:])
    return groups


def _any_of(texts: list[str], *, or_cut_short: bool) -> str:
    """A pattern shaped as a trie, so that a thousand special tokens scan as fast as a few."""
    if "" in texts:
        return ""
    branches = [
        re.escape(first) + _any_of(rests, or_cut_short=or_cut_short)
        for first, rests in _by_first_character(texts).items()
    ]
    if or_cut_short:
        branches.append(r"\s*+\Z")  # templates often trim a string before they join it to the next
    return f"(?:{'|'.join(branches)})"
