"""Tiny Gemma and Qwen3.5 folders with their heads, and what it means for a GGUF file to equal one."""

import json
import random
import re

import numpy as np
import torch
from safetensors.numpy import load_file, save_file
from transformers import Gemma4AssistantConfig, Gemma4AssistantForCausalLM

from longstride.checkpoints import open_checkpoint
from tests.support import families
from tests.support.engine import all_logits, load

ASSISTANT = "gemma4, assistant"


def write_source(variant, folder, **settings):
    """Released models are bfloat16, and GGUF does not say otherwise. Qwen3.5 gets an MTP head."""
    if variant == ASSISTANT:
        text = families.GEMMA4 | settings | {"hidden_size": 32, "vocab_size_per_layer_input": 0}
        config = Gemma4AssistantConfig(
            text_config=text | {"model_type": "gemma4_text"}, backbone_hidden_size=64
        )
        model = families.randomise(Gemma4AssistantForCausalLM(config))
    else:
        model = families.make(
            variant, **settings | ({"query_pre_attn_scalar": 16} if variant == "gemma3" else {})
        )
    families.save(model, folder)
    config = json.loads((folder / "config.json").read_text())
    config["dtype"] = config.get("text_config", config)["dtype"] = "bfloat16"
    tensors = {name: t.numpy() for name, t in model.state_dict().items()}
    if config.get("tie_word_embeddings"):
        del tensors["lm_head.weight"]
    if variant.startswith("qwen"):
        config["mtp_num_hidden_layers"] = 1
        other = {name: t.numpy() for name, t in families.make(variant, 1, **settings).state_dict().items()}
        tensors |= {
            n.replace("model.layers.1.", "mtp.layers.0."): t for n, t in other.items() if ".layers.1." in n
        }
        for layer, name in enumerate(("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")):
            tensors[f"mtp.{name}.weight"] = other[f"model.layers.{layer}.input_layernorm.weight"]
        tensors["mtp.fc.weight"] = (torch.randn(64, 128) / 9).bfloat16().float().numpy()
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    return folder


def assert_same_tensors(path, folder):
    """Exactly, but for A_log, which has been through an exponential."""
    checkpoint, expected = open_checkpoint(path), {}
    for name, values in load_file(folder / "model.safetensors").items():
        if match := re.fullmatch(r"(.*experts)\.(\w+)_proj", name):
            roles = match[2].split("_")
            for expert, stacked in enumerate(values):
                for role, part in zip(roles, np.split(stacked, len(roles)), strict=True):
                    expected[f"{match[1]}.{expert}.{role}_proj.weight"] = part
        else:
            expected[name] = values
    assert sorted(checkpoint.tensor_names) == sorted(expected)
    for name, values in expected.items():
        error = abs(checkpoint.tensor(name, values.shape).to_float32() - values).max()
        assert error <= (3e-7 if name.endswith("A_log") else 0), name


def assert_same_model(path, folder):
    assert_same_tensors(path, folder)
    tokens = random.Random(0).choices(range(256), k=60)
    ours, source = (load(model, weights="bf16") for model in (path, folder))
    has_delta_nets = "model.layers.0.linear_attn.A_log" in open_checkpoint(folder)
    assert (ours.head is not None) == (source.head is not None) == has_delta_nets
    assert abs(all_logits(ours, tokens) - all_logits(source, tokens)).max() <= (
        0.005 if has_delta_nets else 0
    )
