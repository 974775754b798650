"""Builds the tokenizer that a GGUF file describes."""

from dataclasses import dataclass

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors

from longstride.checkpoints import Config
from longstride.checkpoints.gguf_model.header import ARCHITECTURE
from longstride.checkpoints.gguf_model.vocabulary import Kind, Vocabulary
from longstride.errors import ModelError
from longstride.text.gguf_encoder_tokenizer import is_encoders

_SPACE = "▁"
_LONGEST_PIECE = 512  # SentencePiece's own limit
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
# Special in Gemma's own tokenizers, so that a message cannot forge them. Some converters unflag them.
_GEMMA_MARKERS = frozenset(
    {
        "<start_of_turn>",
        "<|channel>",
        "<channel|>",
        "<|tool_call>",
        "<tool_call|>",
        "<|tool_response>",
        "<tool_response|>",
        '<|"|>',
    }
)
# Phi-3's other markers swallow the white space after them, which GGUF has no way to say.
_PHI3_KEEP_SPACES = ("<unk>", "<s>", "<|endoftext|>")


@dataclass(frozen=True)
class _ByteLevel:
    """What a pre-tokenizer's name stands for. Each pattern splits the pieces that the one before left."""

    patterns: tuple[str, ...]
    whole_words: bool = False  # a word in the vocabulary is one token, whatever the merges say
    adds_bos: bool = False
    composes: bool = False  # Unicode NFC, for a file that does not say


_CONTRACTION = "'s|'t|'re|'ve|'m|'ll|'d"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = _CONTRACTION + r"| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _cased_words(suffix: str, digits: int) -> tuple[str]:
    words = rf"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return (rf"{words}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_BLANKS}",)


def _words(letters: str, digits: int) -> tuple[str]:
    others = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return (rf"(?i:{_CONTRACTION})|{_LEAD}[{letters}]+|\p{{N}}{{1,{digits}}}|{others}|{_BLANKS}",)


_PRE_TOKENIZERS = {
    name: rules
    for names, rules in {
        "llama-bpe llama3 llama-v3 lfm2": _ByteLevel(_words(r"\p{L}", 3), whole_words=True, adds_bos=True),
        "smaug-bpe dbrx": _ByteLevel(_words(r"\p{L}", 3)),
        "qwen2 deepseek-r1-qwen": _ByteLevel(_words(r"\p{L}", 1), composes=True),
        "qwen35": _ByteLevel(_words(r"\p{L}\p{M}", 1), composes=True),
        "tekken pixtral": _ByteLevel(_cased_words("", 1), whole_words=True, adds_bos=True),
        "gpt-4o": _ByteLevel(_cased_words(f"(?i:{_CONTRACTION})?", 3), whole_words=True),
        "smollm starcoder refact": _ByteLevel((r"\p{N}", _GPT2)),
        "gpt-2": _ByteLevel((_GPT2,)),
        "deepseek-coder": _ByteLevel(
            (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", r"\p{N}")
        ),
    }.items()
    for name in names.split()
}


def read_gguf(vocabulary: Vocabulary) -> tuple[tokenizers.Tokenizer, dict[str, str], dict[str, str]]:
    """The tokenizer, its named special tokens and its chat templates."""
    try:
        builder = _Builder(vocabulary)
        return builder.build(), builder.named_tokens(), vocabulary.templates()
    except ModelError:
        raise
    except Exception as error:  # tokenizers raises plain Exception
        raise ModelError(f"Cannot read the tokenizer of {vocabulary.metadata.source}: {error}") from error


def require_known_tokenizer(metadata: Config) -> None:
    """Refuses an unknown kind of tokenizer. A file's first entries are enough, which spares its download."""
    settings = metadata.under("tokenizer.ggml.")
    family = settings.text("model", None)
    if family not in (None, "gpt2", "llama", "gemma4") and not is_encoders(metadata):
        raise _unsupported(settings)
    if family == "gpt2" and "pre" in settings:
        _pre_tokenizer(settings)


def _unsupported(settings: Config) -> ModelError:
    return ModelError(
        f"{settings.source} has the tokenizer {settings.text('model')!r:.80}, which is not supported. "
        "Longstride reads gpt2, llama and gemma4."
    )


def _pre_tokenizer(settings: Config) -> _ByteLevel:
    name = settings.text("pre", None)
    if name not in _PRE_TOKENIZERS:
        fault = f"has the unknown pre-tokenizer {name!r:.80}" if name else "names no pre-tokenizer"
        raise ModelError(
            f"{settings.source} {fault}, and a guess would split text wrongly. Use the safetensors "
            f"model, or a file with one of {', '.join(_PRE_TOKENIZERS)}."
        )
    return _PRE_TOKENIZERS[name]


class _Builder:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._settings = vocabulary.metadata.under("tokenizer.ggml.")
        self._family = self._settings.text("model")
        # An empty entry cannot be told from another, and llama.cpp names it in this way.
        self._tokens = [text or f"[EMPTY_{token}]" for token, text in enumerate(vocabulary.tokens)]
        self._ids = {text: token for token, text in enumerate(self._tokens)}
        if len(self._ids) < len(self._tokens):
            twice = next(text for token, text in enumerate(self._tokens) if self._ids[text] != token)
            raise ValueError(f"the token {twice!r:.80} appears twice")
        self._respelled: set[int] = set()

    def named_tokens(self) -> dict[str, str]:
        ids = {name: self._vocabulary.token_id(role) for name, role in _ROLES.items()}
        return {name: self._tokens[token] for name, token in ids.items() if token is not None}

    def build(self) -> tokenizers.Tokenizer:
        if self._family == "gpt2":
            rules = _pre_tokenizer(self._settings)
            backend = self._byte_level(rules)
            adds_bos = self._settings.flag("add_bos_token", rules.adds_bos)
        elif self._family in ("llama", "gemma4"):
            backend = self._sentencepiece()
            # Gemma 4 needs its BOS, whatever early conversions say.
            adds_bos = self._family == "gemma4" or self._settings.flag("add_bos_token", True)
        else:
            raise _unsupported(self._settings)
        backend.add_tokens(self._added_tokens())
        self._frame(backend, bos=adds_bos, eos=self._settings.flag("add_eos_token", False))
        return backend

    def _byte_level(self, rules: _ByteLevel) -> tokenizers.Tokenizer:
        model = models.BPE(self._ids, self._stored_merges(), ignore_merges=rules.whole_words)
        backend = tokenizers.Tokenizer(model)
        if self._settings.flag("normalizer.nfc", rules.composes):
            backend.normalizer = normalizers.NFC()
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rules.patterns]
        backend.pre_tokenizer = pre_tokenizers.Sequence(
            [*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
        )
        backend.decoder = decoders.ByteLevel()
        return backend

    def _sentencepiece(self) -> tokenizers.Tokenizer:
        scheme = self._settings.text("metaspace.prepend_scheme", "always")
        if not self._settings.flag("add_space_prefix", self._family == "llama"):
            scheme = "never"
        if scheme == "never":
            self._respell_spaces()
        merges = self._stored_merges() if self._family == "gemma4" else self._scored_merges()
        unknown = self.named_tokens().get("unk_token")
        options = {"unk_token": unknown} if unknown else {}
        backend = tokenizers.Tokenizer(
            models.BPE(self._ids, merges, byte_fallback=True, fuse_unk=True, **options)
        )
        # A normaliser starts afresh after each special token, so it gives each stretch of text its space.
        prefix = [normalizers.Prepend(_SPACE)] if scheme == "always" else []
        backend.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", _SPACE)])
        if scheme == "first":
            backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        strip = [] if scheme == "never" else [decoders.Strip(" ", 1, 0)]
        backend.decoder = decoders.Sequence(
            [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), *strip]
        )
        return backend

    def _respell_spaces(self) -> None:
        """The converter writes user-defined tokens, such as Gemma 3's indents, with plain spaces."""
        for token, text in enumerate(self._tokens):
            if " " in text and self._vocabulary.kinds[token] == Kind.USER_DEFINED:
                original = text.replace(" ", _SPACE)
                if original not in self._ids:
                    self._tokens[token], self._ids[original] = original, self._ids.pop(text)
                    self._respelled.add(token)

    def _stored_merges(self) -> list[tuple[str, str]]:
        stored = self._settings.texts("merges")
        if stored is None:
            raise ValueError("it has no merges")
        pairs = (merge.partition(" ")[::2] for merge in stored)
        return [pair for pair in pairs if pair[0] + pair[1] in self._ids]

    def _scored_merges(self) -> list[tuple[str, str]]:
        """SentencePiece joins whichever neighbours make the best-scored piece, so each split is a merge."""
        ids, scores = self._ids, self._vocabulary.per_token("scores", 0)
        pieces = [
            text
            for text, kind in zip(self._tokens, self._vocabulary.kinds, strict=True)
            if kind == Kind.NORMAL and len(text) <= _LONGEST_PIECE
        ]
        if len({scores[ids[text]] for text in pieces}) > 1:
            # Among equal scores it joins the leftmost pair, which is to grow the longest piece.
            pieces.sort(key=lambda text: (-scores[ids[text]], -len(text)))
        else:
            # Converted without tokenizer.model. Ids follow the lost scores, but runs of spaces came last.
            pieces.sort(key=lambda text: (0, 0) if text.strip(_SPACE) else (1, -len(text)))
        return [
            (text[:cut], text[cut:])
            for text in pieces
            for cut in range(len(text) - 1, 0, -1)
            if text[:cut] in ids and text[cut:] in ids
        ]

    def _added_tokens(self) -> list[AddedToken]:
        """The tokens that are matched in the text itself. Each has its id in the model already."""
        special = {*self._vocabulary.stop_tokens(), self._vocabulary.token_id("bos")}
        if self._family != "gpt2":
            special.update(self._ids.get(text) for text in _GEMMA_MARKERS)
        is_phi3 = self._family == "llama" and self._vocabulary.metadata.get(ARCHITECTURE) == "phi3"
        added = []
        for token, kind in enumerate(self._vocabulary.kinds):
            if kind != Kind.NORMAL or token in special:
                is_special = token in special or kind in (Kind.CONTROL, Kind.UNKNOWN)
                if is_special or kind == Kind.USER_DEFINED:
                    text, normalized = self._tokens[token], token in self._respelled
                    strips = is_phi3 and text not in _PHI3_KEEP_SPACES
                    added.append(AddedToken(text, special=is_special, normalized=normalized, rstrip=strips))
        return added

    def _frame(self, backend: tokenizers.Tokenizer, *, bos: bool, eos: bool) -> None:
        ids = {
            role: self._vocabulary.token_id(role) for role, wanted in (("bos", bos), ("eos", eos)) if wanted
        }
        marks = [
            {"id": role, "ids": [token], "tokens": [self._tokens[token]]}
            for role, token in ids.items()
            if token is not None
        ]
        if marks:
            template = [
                piece for piece in ("bos", "$A", "eos") if piece == "$A" or ids.get(piece) is not None
            ]
            backend.post_processor = processors.TemplateProcessing(template, special_tokens=marks)
