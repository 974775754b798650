"""Each vision model, converted by llama.cpp's own script, against the folder that it came from."""

import json
import os
from dataclasses import replace

import numpy as np
import pytest
from tokenizers import Tokenizer

from checks.test_gguf_converter import convert
from longstride import SamplingParams
from tests.support import vision
from tests.support.engine import Rig, load
from tests.support.models import edit_tensors
from tests.support.tokens import CHATML
from tests.support.vision import FAMILIES, noise, turn
from tests.text.conftest import build_sentencepiece

CHAT = [turn("Compare ", noise(50, 83), " with", noise(131, 40), " now.")]
SCORED = SamplingParams(max_tokens=1, seed=0, prompt_logprobs=0)
# GGUF stores few of a processor's settings, so the folders are given the released ones.
RELEASED = {"max_soft_tokens": 280, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}


def write_source(name, folder, patch):
    family, text = FAMILIES[name], {"max_position_embeddings": 4096}
    pieces = build_sentencepiece("never") if name.startswith("gemma4") else None
    if pieces:
        pieces.add_special_tokens(list(family.markers))
        size = pieces.get_vocab_size()
        text |= {"vocab_size": size, "vocab_size_per_layer_input": size}
    changes = {}
    if name == "smolvlm":
        text |= {"architectures": ["VLlama3ForCausalLM"]}
    elif name == "gemma3":
        text |= {"query_pre_attn_scalar": 16, "num_hidden_layers": 7, "layer_types": None}
        text |= {"vocab_size": vision.CLOSING + 1}
        changes = {
            "mm_tokens_per_image": 9,
            "vision_config": family.config["vision_config"] | {"layer_norm_eps": 1e-6},
        }
    elif name == "gemma4, unified":
        changes = {"audio_config": {"audio_embed_dim": 16}}
    patch.setitem(FAMILIES, name, replace(family, config=family.config | changes))
    vision.save(name, vision.make(name, **text), folder)
    if name == "gemma3":  # the converter knows only the names of the released files
        edit_tensors(
            folder,
            lambda tensors: {k.replace("tower.", "tower.vision_model."): v for k, v in tensors.items()},
        )
    config = json.loads((folder / "config.json").read_text())
    config["text_config"]["dtype"] = config["dtype"] = "bfloat16"  # as released, and as GGUF is taken to be
    (folder / "config.json").write_text(json.dumps(config))
    (pieces or Tokenizer.from_file(str(folder / "tokenizer.json"))).save(str(folder / "tokenizer.json"))
    named = {"bos_token": "<s>", "eos_token": "</s>"} if pieces else {}
    settings = named | {"tokenizer_class": "TokenizersBackend", "chat_template": CHATML}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "merges.txt").write_text("a b\n")  # GGUF needs one, though no token comes of it
    processor = json.loads((path := folder / "preprocessor_config.json").read_text()) | RELEASED
    path.write_text(json.dumps(processor | ({"size": {}} if name == "qwen3.5" else {})))


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    if "LLAMA_CPP_SOURCE" not in os.environ:
        pytest.skip("set LLAMA_CPP_SOURCE to llama.cpp's source folder")
    folders, jobs = {name: tmp_path_factory.mktemp("model") for name in FAMILIES}, []
    for name, folder in folders.items():
        with pytest.MonkeyPatch.context() as patch:
            write_source(name, folder, patch)
        job = [str(folder), "--outtype", "f32", "--outfile"]
        jobs.append([*job, f"{folder}/model.gguf", *["--no-mtp"] * (name == "qwen3.5")])
        jobs.append([*job, f"{folder}/mmproj.gguf", "--mmproj"])
    convert(jobs)
    return folders


@pytest.mark.parametrize("name", FAMILIES)
def test_a_converted_model_sees_what_its_source_does(folders, name):
    ours, source = (
        Rig(load(model, weights="bf16")).run(CHAT, SCORED)
        for model in (folders[name] / "model.gguf", folders[name])
    )
    assert ours.request.prompt == source.request.prompt
    logits, expected = (np.frombuffer(b"".join(each.logits), np.float32) for each in (ours, source))
    # Qwen3.5's A_log has been through an exponential.
    assert np.abs(logits - expected).max() <= (0.05 if name == "qwen3.5" else 0)
