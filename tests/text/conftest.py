import json
from pathlib import Path

import pytest
import tokenizers
from huggingface_hub import snapshot_download
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors

from longstride.text import Tokenizer

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[INST]{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
)


def fetch(repo):
    patterns = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "config.json"]
    return Path(snapshot_download(repo, allow_patterns=patterns))


def build_sentencepiece(style="first", specials=("<s>", "</s>", "[INST]"), **flags):
    """A Llama 2 style tokenizer. `style` is a Metaspace scheme, or "prepend" for the older normalisers."""
    merges = [("▁", "h"), ("▁h", "i"), ("▁", "<"), ("s", ">"), ("<", "/"), ("▁", "▁"), (">", "a"), ("E", "N")]
    entries = ["<unk>", "<s>", "</s>", "[INST]", *(f"<0x{byte:02X}>" for byte in range(256))]
    entries += [*"▁<>/[]:abcdehisuENDIST", *(left + right for left, right in merges)]
    vocab = {entry: index for index, entry in enumerate(entries)}
    backend = tokenizers.Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    if style == "prepend":
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=style, split=False)
    strip = [] if style == "never" else [decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), *strip]
    )
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    backend.add_special_tokens([AddedToken(text, **{"normalized": False} | flags) for text in specials])
    backend.add_tokens([AddedToken("<think>", normalized=False)])
    return backend


@pytest.fixture(scope="session")
def sentencepiece():
    return build_sentencepiece


@pytest.fixture(scope="session")
def wrap():
    def make(backend=None, template=TEMPLATE):
        names = {"bos_token": "<s>", "eos_token": "</s>"}
        return Tokenizer(backend or build_sentencepiece(), special_tokens=names, chat_template=template)

    return make


@pytest.fixture
def write_folder(tmp_path):
    def write(backend=None, **config):
        (backend or build_sentencepiece()).save(str(tmp_path / "tokenizer.json"))
        config = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE} | config
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
        return tmp_path

    return write


@pytest.fixture(scope="session")
def smol_folder():
    return fetch("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def smol(smol_folder):
    return Tokenizer.from_folder(smol_folder)


@pytest.fixture(scope="session")
def smol_oracle(smol_folder):
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast.from_pretrained(smol_folder)


@pytest.fixture(scope="session")
def t5_folder():
    return fetch("google-t5/t5-small")
