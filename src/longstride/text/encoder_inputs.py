"""Turns texts, and pairs of them, into an encoder's tokens."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import tokenizers
from tokenizers import normalizers

from longstride.checkpoints import Checkpoint, Config, GgufCheckpoint
from longstride.errors import ModelError
from longstride.text.files import read_folder
from longstride.text.gguf_encoder_tokenizer import is_encoders, read_encoder_gguf
from longstride.text.gguf_tokenizer import read_gguf
from longstride.text.render_budget import interruption

_TEXTS_AT_ONCE = 32  # a call cannot be interrupted, and keeps about 100 bytes for each of its tokens


@dataclass(frozen=True)
class Frame:
    """The special tokens that a model expects around a text, or around and between a pair of texts."""

    before: list[int]
    between: list[int]
    after: list[int]
    second_type_at: int | None = None  # in `between`: from there on the tokens have type 1, if any do

    def __len__(self) -> int:
        return len(self.before) + len(self.between) + len(self.after)


class EncoderTokenizer:
    """An encoder's tokenizer, which neither cuts nor pads, whatever its file says. Threads may share it."""

    def __init__(self, checkpoint: Checkpoint, *, lowercases: bool) -> None:
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # as for `Tokenizer`
        if not isinstance(checkpoint, GgufCheckpoint):
            backend, _, templates = read_folder(checkpoint.folder)
            _apply_bert_settings(backend, checkpoint.folder / "tokenizer_config.json")
        elif is_encoders(checkpoint.vocabulary.metadata):
            backend, templates = read_encoder_gguf(checkpoint.vocabulary), {}
        else:
            backend, _, templates = read_gguf(checkpoint.vocabulary)
        if lowercases:
            backend.normalizer = normalizers.Sequence(
                [normalizers.Lowercase(), *([backend.normalizer] if backend.normalizer else [])]
            )
        backend.no_truncation()
        backend.no_padding()
        self._backend = backend
        self.chat_template = templates.get("default", "")
        self.size: int = max(backend.get_vocab().values(), default=-1) + 1
        self._name = checkpoint.name

    def encode(self, texts: Sequence[str]) -> Iterator[list[int]]:
        """Yields each text's own tokens, with no frame."""
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            interruption.get()()
            part = list(texts[start : start + _TEXTS_AT_ONCE])
            for encoding in self._backend.encode_batch_fast(part, add_special_tokens=False):
                yield encoding.ids

    def token_id(self, text: str) -> int | None:
        token: int | None = self._backend.token_to_id(text)
        return token

    def frame(self, *, pair: bool) -> Frame:
        """Finds the frame by having the tokenizer put it around a letter, or two."""
        letter, *_ = self.encode(["a"])
        encoding = self._backend.encode("a", "a" if pair else None)
        own = [at for at, added in enumerate(encoding.special_tokens_mask) if not added]
        if not letter or len(own) != len(letter) * (1 + pair):
            raise ModelError(f"The tokenizer of {self._name} loses text. Use a complete copy of the model.")
        tokens, first_end = encoding.ids, own[len(letter) - 1] + 1
        between = tokens[first_end : own[len(letter)]] if pair else []
        second_type_at = encoding.type_ids.index(1) - first_end if pair and 1 in encoding.type_ids else None
        return Frame(tokens[: own[0]], between, tokens[own[-1] + 1 :], second_type_at)

    def chat_frame(self, before: str, after: str) -> Frame:
        """Makes a frame of a fixed prompt. From now on special tokens in a text stay text, as in a chat."""
        self._backend.encode_special_tokens = False  # the tokenizer may be kept from an earlier load
        opening, ending = self.encode([before, after])
        self._backend.encode_special_tokens = True
        return Frame(opening, [], ending)


def _apply_bert_settings(backend: tokenizers.Tokenizer, path: Path) -> None:
    """For this family, transformers takes the casing from the config, not from tokenizer.json."""
    if isinstance(normalizer := backend.normalizer, normalizers.BertNormalizer) and path.exists():
        config = Config.read(path)
        if config.text("tokenizer_class", "Bert").startswith(("Bert", "MPNet")):
            normalizer.lowercase = config.flag("do_lower_case", normalizer.lowercase)
            normalizer.strip_accents = config.flag("strip_accents", normalizer.strip_accents)
