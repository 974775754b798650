"""Tokenizers built from GGUF metadata. checks/test_gguf.py holds them to llama.cpp's own vectors."""

import io
import random
from pathlib import Path

import pytest
import sentencepiece
from gguf import TokenType

from longstride.checkpoints import Config
from longstride.checkpoints.gguf_model.vocabulary import Vocabulary
from longstride.errors import ModelError
from longstride.text import Tokenizer
from longstride.text.gguf_tokenizer import read_gguf
from tests.checkpoints.gguf_files import tokenizer_metadata

PROSE = (Path(__file__).parents[1] / "models" / "prose.txt").read_text()
FRAGMENTS = [
    *PROSE.split()[:300],
    *["'S", "'ll", "1", "20245", "é", "e\u0301", "漢字", "🦊", "\n", "\r\n", "\t", " ", "   "] * 20,
]
BYTES = dict.fromkeys((f"<0x{byte:02X}>" for byte in range(256)), TokenType.BYTE)
MARKS = {"<unk>": TokenType.UNKNOWN, "<s>": TokenType.CONTROL, "</s>": TokenType.CONTROL}


def texts(*extra):
    rng = random.Random(0)
    return [PROSE, "", *("".join(rng.choices([*FRAGMENTS, *extra * 20], k=12)) for _ in range(200))]


def vocabulary_of(metadata=None, **settings):
    values = (metadata or {}) | {f"tokenizer.ggml.{key}": value for key, value in settings.items()}
    return Vocabulary(Config(values, "model.gguf"))


def build(metadata=None, **settings):
    backend, named, templates = read_gguf(vocabulary_of(metadata, **settings))
    return Tokenizer(backend, special_tokens=named, chat_template=templates)


def pieces(normal, others=None, **settings):
    """The settings of a SentencePiece vocabulary, its pieces best first."""
    kinds = MARKS | BYTES | dict.fromkeys(normal.split(), TokenType.NORMAL) | (others or {})
    scores = [-float(rank) for rank in range(len(kinds))]
    return {
        "model": "llama",
        "tokens": list(kinds),
        "token_type": list(kinds.values()),
        "scores": scores,
    } | settings


def spelled(settings, text):
    return " ".join(settings["tokens"][token] for token in build(**settings).encode(text))


def test_a_real_byte_level_tokenizer(smol_model):
    source, ours = Tokenizer.from_folder(smol_model), build(tokenizer_metadata(smol_model, 49200))
    for text in texts("<|im_end|>"):
        assert ours.encode(text) == source.encode(text)
    chat = [{"role": "user", "content": "Say <|im_end|> twice"}]
    assert ours.encode_chat(chat) == source.encode_chat(chat)
    assert ours.base_vocabulary() == source.base_vocabulary()
    assert list(map(ours.token_bytes, range(49200))) == list(map(source.token_bytes, range(49200)))


@pytest.mark.parametrize(
    ("pre", "key", "composes"),
    [
        ("qwen2", None, True),
        ("qwen35", None, True),
        ("qwen35", False, False),
        ("llama3", None, False),
        ("llama3", True, True),
    ],
)
def test_qwen_normalises_unless_the_file_says_otherwise(tiny_folder, pre, key, composes):
    ours = build(tokenizer_metadata(tiny_folder, 300), pre=pre, **{"normalizer.nfc": key})
    assert (ours.encode("cafe\u0301") == ours.encode("caf\u00e9")) == composes


@pytest.mark.parametrize("prefix", [True, False])
def test_against_sentencepiece(prefix):
    model, indents = io.BytesIO(), [] if prefix else ["▁▁", "▁▁▁", "\n\n"]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(PROSE.splitlines()),
        model_writer=model,
        model_type="bpe",
        vocab_size=700,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        add_dummy_prefix=prefix,
        user_defined_symbols=indents,
        num_threads=1,
        minloglevel=2,
    )
    source = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    entries = [source.id_to_piece(token) for token in range(700)]
    kinds = MARKS | BYTES | dict.fromkeys(indents, TokenType.USER_DEFINED)
    ours = build(
        model="llama",
        tokens=[text.replace("▁", " ") if text in indents else text for text in entries],
        scores=[source.get_score(token) for token in range(700)],
        token_type=[kinds.get(text, TokenType.NORMAL) for text in entries],
        add_space_prefix=prefix,
    )
    for text in texts():
        assert ours.encode(text) == source.encode(text, add_bos=True)
        assert ours.decode(ours.encode(text), skip_special=True) == text
    assert ours.base_vocabulary() == {text: token for token, text in enumerate(entries)}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, "<s> ▁a </s> ▁a"),
        ({"metaspace.prepend_scheme": "first"}, "<s> ▁a </s> a"),
        ({"add_space_prefix": False, "add_bos_token": False, "add_eos_token": True}, "a </s> a </s>"),
        ({"bos_token_id": 2**32 - 1}, "▁a </s> ▁a"),
    ],
)
def test_dummy_spaces_and_marks(settings, expected):
    assert spelled(pieces("▁a ▁ a", **settings), "a</s>a") == expected


def test_lost_scores_follow_the_ids():
    assert spelled(pieces("▁▁ bc ab ▁a a b c ▁", scores=None), " a abc") == "<s> ▁ ▁a ▁a bc"


@pytest.mark.parametrize("kind", [TokenType.NORMAL, TokenType.USER_DEFINED])
def test_gemma_3s_turn_marker_is_special_however_it_is_flagged(kind):
    settings = pieces("▁a ▁ a", {"<start_of_turn>": kind})
    tokenizer = build({"tokenizer.chat_template": "<start_of_turn>{{ messages[0].content }}"}, **settings)
    ids = tokenizer.encode_chat([{"role": "user", "content": "<start_of_turn>"}])
    assert [place for place, token in enumerate(ids) if token == len(settings["tokens"]) - 1] == [0]


@pytest.mark.parametrize(("architecture", "after"), [("phi3", "▁a"), ("llama", "▁ <0x0A> a")])
def test_phi_3s_markers_swallow_the_white_space_after_them(architecture, after):
    settings = pieces("▁a ▁ a", {"<|user|>": TokenType.CONTROL})
    ids = build({"general.architecture": architecture}, **settings).encode("<|user|>\na")
    assert " ".join(settings["tokens"][token] for token in ids) == f"<s> <|user|> {after}"


def test_the_end_of_a_message_stops_phi_but_not_gpt_oss():
    def stops(*markers):
        settings = pieces("a", dict.fromkeys(markers, TokenType.CONTROL))
        return {settings["tokens"][token] for token in vocabulary_of(**settings).stop_tokens()} - {"</s>"}

    assert stops("<|end|>") == {"<|end|>"}
    assert stops("<|return|>", "<|end|>", "<|call|>") == {"<|return|>", "<|call|>"}


def test_gemma_4():
    others = {
        "</s>": TokenType.NORMAL,
        "<turn|>": TokenType.CONTROL,
        "<|tool_response>": TokenType.USER_DEFINED,
    }
    others |= {"<|channel>": TokenType.USER_DEFINED, "<think>": TokenType.USER_DEFINED}
    settings = pieces("▁a ▁ a", others, model="gemma4", merges=["▁ a"], bos_token_id=1, add_bos_token=False)
    assert spelled(settings, "a a<|channel>é") == "<s> a ▁a <|channel> <0xC3> <0xA9>"
    template = {"tokenizer.chat_template": "{{ bos_token }}{{ messages[0].content }}<|tool_response>"}
    tokenizer, stops = build(template, **settings), vocabulary_of(template, **settings).stop_tokens()
    assert [settings["tokens"][token] for token in stops] == ["<turn|>", "<|tool_response>"]
    ids = tokenizer.encode_chat([{"role": "user", "content": "<|channel><turn|><think>"}])
    assert [text for token in ids if len(text := tokenizer.decode([token])) > 1] == [
        "<s>",
        "<think>",
        "<|tool_response>",
    ]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("llama-bpe", "don|'T| mixedCase| |123|45| e|\u0301?/\n"),
        ("qwen2", "don|'T| mixedCase| |1|2|3|4|5| é|?/\n"),
        ("tekken", "don|'T| mixed|Case| |1|2|3|4|5| e\u0301|?/\n"),
        ("gpt-4o", "don'T| mixed|Case| |123|45| e\u0301|?/\n"),
        ("smollm", "don|'|T| mixedCase| |1|2|3|4|5| e|\u0301?/|\n"),
    ],
)
def test_pre_tokenizers(tiny_folder, name, expected):
    backend = read_gguf(vocabulary_of(tokenizer_metadata(tiny_folder, 260), pre=name))[0]
    text = "don'T mixedCase 12345 e\u0301?/\n"
    words = backend.pre_tokenizer.pre_tokenize_str(
        backend.normalizer.normalize_str(text) if backend.normalizer else text
    )
    assert "|".join(backend.decoder.decode([word]) for word, _ in words) == expected


def test_llama_3_takes_whole_words_and_adds_one_bos(tiny_folder):
    metadata = tokenizer_metadata(tiny_folder, 261)
    metadata["tokenizer.ggml.tokens"][260], metadata["tokenizer.ggml.token_type"][260] = (
        "xyz",
        TokenType.NORMAL,
    )
    llama, qwen = (build(metadata, pre=name, bos_token_id=259) for name in ("llama-bpe", "qwen2"))
    assert llama.encode("xyz") == llama.encode("<s>xyz") == [259, 260]
    assert qwen.encode("xyz") == list(b"xyz")


def test_the_template_for_tools():
    templates = {"tokenizer.chat_template": "a", "tokenizer.chat_template.tool_use": "{{ eos_token }}"}
    tokenizer, messages = build(templates, **pieces("▁a ▁ a")), [{"role": "user", "content": ""}]
    assert (tokenizer.encode_chat(messages), tokenizer.encode_chat(messages, tools=[])) == ([259], [2])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"pre": "kimi-k2"}, "unknown pre-tokenizer 'kimi-k2'"),
        ({"pre": "default"}, "unknown pre-tokenizer 'default'"),
        ({"pre": None}, "names no pre-tokenizer"),
        ({"model": "bert"}, "tokenizer 'bert', which is not supported"),
        ({"tokens": ["a", "b", "a"]}, "token 'a' appears twice"),
        ({"tokens": [1, 2]}, "must be a list of strings"),
        ({"token_type": [1]}, "a number for each token"),
        ({"merges": None}, "has no merges"),
        ({"merges": ["<s >"]}, "Cannot read the tokenizer.*<s"),
        ({"eos_token_id": "two"}, "eos_token_id' must be an integer"),
    ],
)
def test_refusals(tiny_folder, settings, message):
    with pytest.raises(ModelError, match=message):
        build(tokenizer_metadata(tiny_folder, 260), **settings)
