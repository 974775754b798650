"""Builds the tokenizers of encoders from GGUF: BERT's WordPiece, and XLM-R's Unigram."""

import tokenizers
from tokenizers import Regex, models, normalizers, pre_tokenizers, processors

from longstride.checkpoints import Config
from longstride.checkpoints.gguf_model.header import ARCHITECTURE
from longstride.checkpoints.gguf_model.vocabulary import Kind, Vocabulary
from longstride.errors import ModelError

_SPACE = "▁"


def is_encoders(metadata: Config) -> bool:
    """Whether a file holds an encoder with one of these tokenizers."""
    is_bert = metadata.get(ARCHITECTURE) in ("bert", "nomic-bert")
    return is_bert and metadata.get("tokenizer.ggml.model") in ("bert", "t5")


def read_encoder_gguf(vocabulary: Vocabulary) -> tokenizers.Tokenizer:
    try:
        is_bert = vocabulary.metadata.text("tokenizer.ggml.model") == "bert"
        return _word_piece(vocabulary) if is_bert else _unigram(vocabulary)
    except ModelError:
        raise
    except Exception as error:  # tokenizers raises plain Exception
        raise ModelError(f"Cannot read the tokenizer of {vocabulary.metadata.source}: {error}") from error


def _word_piece(vocabulary: Vocabulary) -> tokenizers.Tokenizer:
    """The converter marks the pieces that start a word, where BERT marks those that go on with one."""
    settings, special = vocabulary.metadata.under("tokenizer.ggml."), _special(vocabulary)
    tokens = [
        text[1:] if text.startswith(_SPACE) else text if token in special else f"##{text}"
        for token, text in enumerate(vocabulary.tokens)
    ]
    unknown, first, last = (
        _role(vocabulary, tokens, *names)
        for names in (("[UNK]", "unknown"), ("[CLS]", "cls", "bos"), ("[SEP]", "seperator", "eos"))
    )
    backend = tokenizers.Tokenizer(
        models.WordPiece({text: token for token, text in enumerate(tokens)}, unk_token=unknown[0])
    )
    # Older files do not say, but a vocabulary that keeps capitals has a word for the letter A.
    lowercase = settings.flag("normalizer.lowercase", "A" not in tokens)
    backend.normalizer = normalizers.BertNormalizer(
        lowercase=lowercase, strip_accents=settings.flag("normalizer.strip_accents", lowercase)
    )
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.post_processor = processors.BertProcessing(last, first)
    backend.add_special_tokens([tokens[token] for token in sorted(special)])
    return backend


def _unigram(vocabulary: Vocabulary) -> tokenizers.Tokenizer:
    settings, tokens = vocabulary.metadata.under("tokenizer.ggml."), vocabulary.tokens
    unknown, first, last = (
        _role(vocabulary, tokens, *names) for names in (("<unk>", "unknown"), ("<s>", "bos"), ("</s>", "eos"))
    )
    scored = list(zip(tokens, map(float, vocabulary.per_token("scores", 0)), strict=True))
    backend = tokenizers.Tokenizer(models.Unigram(scored, unknown[1]))
    table = bytes(byte & 255 for byte in settings.integers("precompiled_charsmap", minimum=-128))
    steps = [normalizers.Precompiled(table)] if table else []
    backend.normalizer = normalizers.Sequence([*steps, normalizers.Replace(Regex(r"\s+"), " ")])
    # The converter reads its flags for spaces from settings that do not decide them. All of the family agree.
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
    )
    backend.post_processor = processors.RobertaProcessing(last, first)
    backend.add_special_tokens([tokens[token] for token in sorted(_special(vocabulary))])
    return backend


def _special(vocabulary: Vocabulary) -> set[int]:
    return {token for token, kind in enumerate(vocabulary.kinds) if kind in (Kind.CONTROL, Kind.UNKNOWN)}


def _role(vocabulary: Vocabulary, tokens: list[str], usual: str, *roles: str) -> tuple[str, int]:
    """Returns the text and id of the token in the first of `roles` that the file fills, or the usual one."""
    token = next((token for token in map(vocabulary.token_id, roles) if token is not None), None)
    if token is None and usual not in tokens:
        raise ValueError(f"it has no token {usual}")
    return (usual, tokens.index(usual)) if token is None else (tokens[token], token)
