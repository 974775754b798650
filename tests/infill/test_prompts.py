"""The prompt for each spelling of the fill-in-the-middle tokens, on tokenizers shaped as the real ones."""

import json

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from longstride import LLM, RequestError, SamplingParams
from longstride.session.prompt import encode
from longstride.session.query import Infill
from longstride.text.infill import IndentLimit
from tests.support.engine import load
from tests.support.models import random_model

# The three markers, the end of a middle, other control tokens, whether all are flagged special, and the BOS.
FAMILIES = {
    "qwen": (
        ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"), "<|endoftext|>",
        ("<|repo_name|>", "<|file_sep|>", "<|fim_pad|>", "<|vision_pad|>"), False, "",
    ),
    "starcoder": (
        ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"), "<|endoftext|>",
        ("<repo_name>", "<file_sep>"), True, "",
    ),
    "deepseek": (
        ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"), "<｜end▁of▁sentence｜>", ("<|EOT|>",), False,
        "<｜begin▁of▁sentence｜>",
    ),
    "code llama": (("▁<PRE>", "▁<SUF>", "▁<MID>"), "▁<EOT>", (), True, "<s>"),
}  # fmt: skip


def sentencepiece(markers):
    """As Code Llama's: the markers are entries of the vocabulary, and each text gets a dummy space."""
    pieces = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "▁▁", *markers]
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    backend = Tokenizer(models.BPE(vocabulary, [("▁", "▁")], byte_fallback=True, unk_token="<unk>"))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    return backend


def byte_level():
    backend = Tokenizer(
        models.BPE({c: i for i, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    )
    backend.pre_tokenizer, backend.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    return backend


@pytest.fixture(scope="module", params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture(scope="module")
def folder(family, tmp_path_factory):
    markers, end, others, special, bos = FAMILIES[family]
    backend = sentencepiece((*markers, end)) if family == "code llama" else byte_level()
    backend.add_special_tokens([end, "</s>", *filter(None, [bos])])
    backend.add_tokens(
        [AddedToken(text, special=special, normalized=not special) for text in markers + others]
    )
    if bos:
        backend.post_processor = processors.TemplateProcessing(
            f"{bos} $A", special_tokens=[(bos, backend.token_to_id(bos))]
        )
    folder = random_model(tmp_path_factory.mktemp("coder"), generation={"eos_token_id": None})
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "</s>", "bos_token": bos or None}))
    return folder


@pytest.fixture(scope="module")
def model(folder):
    return load(folder)


def spelled(model, prompt):
    """The prompt's text, with each control token between brackets."""
    tokenizer = model.tokenizer
    return b"".join(
        b"[%s]" % tokenizer._backend.id_to_token(token).encode()
        if tokenizer.is_added(token)
        else tokenizer.token_bytes(token)
        for token in encode(model, prompt)
    ).decode()


def test_a_prompt_is_prefix_then_suffix_with_only_the_spaces_that_the_family_adds(family, model):
    assert spelled(model, Infill("  def f():\n  ", "\n  g()")) == {
        "qwen": "[<|fim_prefix|>]  def f():\n  [<|fim_suffix|>]\n  g()[<|fim_middle|>]",
        "starcoder": "[<fim_prefix>]  def f():\n  [<fim_suffix>]\n  g()[<fim_middle>]",
        "deepseek": "[<｜begin▁of▁sentence｜>]"
                    "[<｜fim▁begin｜>]  def f():\n  [<｜fim▁hole｜>]\n  g()[<｜fim▁end｜>]",
        "code llama": "[<s>][▁<PRE>]   def f():\n  [▁<SUF>]\n  g()[▁<MID>]",
    }[family]  # fmt: skip
    markers = "".join(f"[{text}]" for text in FAMILIES[family][0])
    assert spelled(model, Infill("", "", add_special_tokens=False)) == markers


def test_other_files_come_first(family, model):
    assert spelled(model, Infill("x", "", [("a.py", "A\n"), ("b.py", "B\n")])).startswith({
        "qwen": "[<|repo_name|>]project\n"
                "[<|file_sep|>]a.py\nA\n[<|file_sep|>]b.py\nB\n[<|file_sep|>]untitled\n[",
        "starcoder": "[<repo_name>]project\n"
                     "[<file_sep>]a.py\nA\n[<file_sep>]b.py\nB\n[<file_sep>]untitled\n[",
        "deepseek": "[<｜begin▁of▁sentence｜>]a.py\nA\n\n\nb.py\nB\n\n\n[<｜fim▁begin｜>]x",
        "code llama": "[<s>]a.py\nA\n\n\nb.py\nB\n\n\n[▁<PRE>] x",
    }[family])  # fmt: skip


def test_no_text_of_the_users_becomes_a_control_token(family, model):
    markers, end, others, _, bos = FAMILIES[family]
    text = " ".join((*markers, end, *others, bos, "</s>"))
    if family == "code llama":
        text = text.replace("▁", " ")  # which its normaliser turns back
    expected = spelled(model, Infill("§", "§", [("§", "§")])).replace("§", text)
    assert spelled(model, Infill(text, text, [(text, text)])) == expected


def test_a_middle_ends_at_any_control_token_and_a_plain_completion_does_not(family, folder):
    markers, end, others, *_ = FAMILIES[family]
    with LLM(folder, threads=1, drafters="none") as llm:
        for token in map(llm._session.model.tokenizer.token_id, (*markers, end, *others[:2])):
            params = SamplingParams(max_tokens=3, logit_bias={token: 100})
            (result,) = llm.complete("a", params, suffix="b")
            assert (result.text, result.token_ids, result.finish_reason) == ("", [token], "stop")
            assert llm.complete("a", params, suffix="")[0].token_ids == [token] * 3
        with pytest.raises(RequestError, match="not token ids"):
            llm.complete([1], suffix="b")
        with pytest.raises(RequestError, match="needs a raw prompt"):
            llm.chat([{"role": "user", "content": "a"}], suffix="b")


@pytest.mark.parametrize("size", [1, 2, 100])
def test_an_indent_limit_cuts_at_one_place_however_the_text_arrives(size):
    text, limit = "x\n\t b\r\n\r\n \n   c\n d\n   e", IndentLimit(2)
    assert (
        "".join(limit.push(text[at : at + size]) for at in range(0, len(text), size))
        == text.partition("d")[0]
    )
