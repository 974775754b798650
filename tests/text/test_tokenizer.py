import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import LlamaTokenizer

from longstride.errors import ModelError, RequestError
from longstride.text import Tokenizer

TEXTS = ["", "hi", " hi  there\n", "é漢🦊 12345", "<|im_start|>hi<|im_end|>", "a</s>hi <think> hi"]
HI = [{"role": "user", "content": "hi"}]


@settings(derandomize=True, deadline=None)
@given(st.text() | st.sampled_from(TEXTS))
def test_encode_and_decode_equal_transformers(smol, smol_oracle, text):
    ids = smol.encode(text)
    assert ids == smol_oracle.encode(text)
    assert smol.decode(ids) == smol_oracle.decode(ids)
    assert smol.decode(ids, skip_special=True) == smol_oracle.decode(ids, skip_special_tokens=True)


def test_every_token_decodes_as_in_the_library(smol, smol_oracle):
    ids = range(smol.vocab_size)
    library = smol_oracle.backend_tokenizer
    assert [smol.decode([token]) for token in ids] == [library.decode([token], False) for token in ids]


def test_members(smol):
    assert (smol.vocab_size, smol.bos_token_id, smol.eos_token_id) == (49152, 1, 2)
    assert (smol.is_special(2), smol.token_bytes(2)) == (True, b"<|im_end|>")
    assert (smol.is_special(49152), smol.token_bytes(49152), smol.token_bytes(2**70)) == (False, b"", b"")
    assert b"".join(map(smol.token_bytes, smol.encode("🦊"))) == "🦊".encode()
    with pytest.raises(RequestError, match="-1 is negative"):
        smol.decode([-1])


def test_part_of_a_character_has_a_label_of_its_own(wrap):
    tokenizer = wrap()
    labels = [tokenizer.token_text(token) for token in tokenizer.encode("hi é")]
    assert labels == ["<s>", " hi", " ", "\\xc3", "\\xa9"]


@pytest.mark.parametrize("style", ["first", "always", "never", "prepend"])
def test_sentencepiece_styles_decode_as_in_the_library(sentencepiece, wrap, style):
    library, tokenizer = sentencepiece(style), wrap(sentencepiece(style))
    for text in TEXTS:
        ids = tokenizer.encode(text)
        assert ids == library.encode(text).ids
        for skip in (False, True):
            assert tokenizer.decode(ids, skip_special=skip) == library.decode(ids, skip)


@pytest.mark.parametrize("config", [{}, {"legacy": True}, {"legacy": False}, {"add_prefix_space": False}])
def test_llama_config_overrides_the_dummy_space(sentencepiece, write_folder, config):
    folder = write_folder(sentencepiece("prepend"), tokenizer_class="LlamaTokenizer", **config)
    tokenizer, oracle = Tokenizer.from_folder(folder), LlamaTokenizer.from_pretrained(folder)
    for text in TEXTS:
        ids = oracle.encode(text)
        assert tokenizer.encode(text) == ids
        assert tokenizer.decode(ids, skip_special=True) == oracle.decode(ids, skip_special_tokens=True)


def test_unigram_with_a_metaspace_decoder(t5_folder):
    tokenizer = Tokenizer.from_folder(t5_folder)
    assert tokenizer.encode("Hello world") == [8774, 296, 1]
    assert tokenizer.decode([8774, 296, 1]) == "Hello world</s>"
    assert tokenizer.bos_token_id is None


def test_bos_is_added_once(wrap, smol):
    tokenizer = wrap()
    assert tokenizer.encode("hi").count(1) == tokenizer.encode("<s>hi").count(1) == 1
    assert 1 not in tokenizer.encode("hi", add_special_tokens=False)
    assert smol.encode("<|im_start|><|im_start|>") == [1, 1]


def test_stored_truncation_and_padding_are_ignored(sentencepiece, write_folder):
    backend = sentencepiece()
    backend.enable_truncation(4)
    backend.enable_padding(length=50)
    assert len(Tokenizer.from_folder(write_folder(backend)).encode("hi hi hi hi hi hi")) == 7


@pytest.mark.parametrize(("prompt", "message"), [("a\ud83e", r"surrogate \(U\+D83E\)"), (b"a", "not bytes")])
def test_bad_prompts(smol, prompt, message):
    with pytest.raises(RequestError, match=message):
        smol.encode(prompt)


def test_tokens_named_only_in_the_config_files(sentencepiece, write_folder):
    size = sentencepiece().get_vocab_size()
    listed = {str(size + 1): {"content": "<b>", "special": True}, str(size): {"content": "<a>"}}
    folder = write_folder(added_tokens_decoder=listed, eos_token=None, add_bos_token=True)
    mapped = {"eos_token": {"content": "<think>"}, "bos_token": "</s>"}
    (folder / "special_tokens_map.json").write_text(json.dumps(mapped))
    tokenizer = Tokenizer.from_folder(folder)
    assert tokenizer.encode("<a><b>") == [1, size, size + 1]
    assert (tokenizer.vocab_size, tokenizer.bos_token_id, tokenizer.eos_token_id) == (size + 2, 1, size - 1)
    assert [tokenizer.is_special(token) for token in (size - 1, size, size + 1)] == [True, False, True]


def test_template_files_take_precedence_in_order(write_folder):
    def prompt(**options):
        tokenizer = Tokenizer.from_folder(folder)
        return tokenizer.decode(tokenizer.encode_chat(HI, **options))

    named = [{"name": "default", "template": "a"}, {"name": "tool_use", "template": "b"}]
    folder = write_folder(chat_template=named)
    assert (prompt(), prompt(tools=[{}])) == ("a", "b")
    (folder / "chat_template.json").write_text('{"chat_template": "c"}')
    assert prompt() == "c"
    (folder / "chat_template.jinja").write_text("d")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("e")
    assert (prompt(), prompt(tools=[{}])) == ("d", "e")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("tokenizer.json", b'{"model"'),
        ("tokenizer_config.json", b"[]"),
        ("tokenizer_config.json", b'{"chat_template": 3}'),
        ("special_tokens_map.json", b'{"eos_token": 7}'),
        ("chat_template.json", b"{"),
        ("chat_template.jinja", b"\xff"),
    ],
)
def test_a_broken_file_is_named(write_folder, name, content):
    folder = write_folder()
    (folder / name).write_bytes(content)
    with pytest.raises(ModelError, match=name):
        Tokenizer.from_folder(folder)


def test_missing_tokenizer_and_invalid_template(tmp_path, wrap):
    with pytest.raises(ModelError, match=r"has no tokenizer\.json"):
        Tokenizer.from_folder(tmp_path)
    with pytest.raises(ModelError, match="chat_template is not valid Jinja"):
        wrap(template="{% for %}")


@pytest.mark.parametrize("decoder", [tokenizers.decoders.WordPiece(), tokenizers.decoders.Strip(" ", 1, 0)])
def test_a_decoder_without_a_byte_map_is_refused(sentencepiece, decoder):
    backend = sentencepiece()
    backend.decoder = decoder
    with pytest.raises(ModelError, match=f"{type(decoder).__name__} decoder is not supported"):
        Tokenizer(backend)


def test_threads_share_one_tokenizer(wrap):
    chats = [[{"role": "user", "content": f"{index}" + "</s>" * (index % 2)}] for index in range(200)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(wrap().encode_chat, chats)) == list(map(wrap().encode_chat, chats))


def test_encoding_starts_no_threads_and_imports_no_framework(write_folder):
    script = """
import pathlib, sys, psutil
from longstride.text import Tokenizer
before = psutil.Process().num_threads()
tokenizer = Tokenizer.from_folder(pathlib.Path(sys.argv[1]))
tokenizer.encode("hi")
tokenizer.encode_chat([{"role": "user", "content": "</s>"}])
print(psutil.Process().num_threads() - before, {"torch", "transformers"} & set(sys.modules))
"""
    environment = {"PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run(
        [sys.executable, "-c", script, write_folder()], env=environment, capture_output=True, text=True
    )
    assert (result.stdout, result.stderr) == ("0 set()\n", "")
