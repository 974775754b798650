"""Tiny models of the families that vary Llama, as transformers saves them. Importing this imports torch."""

import copy
import json

import numpy as np
import torch
from safetensors.numpy import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.support.families import FULL, randomise, save
from tests.support.models import TINY_SIZES, VOCABULARY
from tests.support.tokens import EOS

_COMMON = {
    "vocab_size": VOCABULARY,
    **TINY_SIZES,
    "max_position_embeddings": 512,
    "bos_token_id": None,
    "pad_token_id": None,
    "eos_token_id": EOS,
}
_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
_YARN = {"rope_type": "yarn", "rope_theta": 1000.0, "factor": 16.0, "original_max_position_embeddings": 32}
_GROWING = _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.25}
_LONG_ROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.0, 1.25, 1.25, 1.5, 2.0],
    "long_factor": [1.0, 2.0, 3.0, 5.0, 9.0, 16.0],
}
_MULTIPLIERS = {
    "embedding_multiplier": 12.0,
    "attention_multiplier": 0.125,
    "residual_multiplier": 0.75,
    "logits_scaling": 0.5,
}
_LFM2 = {"num_hidden_layers": 3, "layer_types": ["conv", FULL, "conv"]}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}

# By `model_type`. Each has what its released models have, and leaves the rest to transformers' defaults.
DECODERS = {
    "qwen3_moe": _EXPERTS | {"head_dim": 24, "norm_topk_prob": True},
    "gpt_oss": {"num_local_experts": 5, "num_experts_per_tok": 3, "head_dim": 16, "sliding_window": 8}
    | {"intermediate_size": 160, "rope_parameters": _YARN | {"truncate": False}},
    "ministral3": {"head_dim": 24, "rope_parameters": _GROWING},
    "phi3": {"rope_parameters": _LONG_ROPE, "original_max_position_embeddings": 32, "sliding_window": 50},
    "lfm2": _LFM2 | {"block_multiple_of": 48},
    "lfm2_moe": _LFM2 | _EXPERTS | {"num_dense_layers": 1},
    "granite": _MULTIPLIERS,
    "granitemoehybrid": _MULTIPLIERS
    | {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 96}
    | {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"},
    "smollm3": {"no_rope_layer_interval": 2},
}


def settings_of(model_type, **changes):
    """As config.json would have them. A change to None leaves a key out."""
    settings = _COMMON | DECODERS.get(model_type, {}) | {"model_type": model_type} | changes
    return copy.deepcopy({key: value for key, value in settings.items() if changes.get(key, 0) is not None})


def make(model_type, **changes):
    torch.manual_seed(0)
    config = AutoConfig.for_model(**settings_of(model_type, **changes))
    eager = dict.fromkeys(("attn_implementation", "experts_implementation"), "eager")  # for odd sizes
    model = randomise(AutoModelForCausalLM.from_config(config, **eager))
    for name, tensor in model.state_dict().items():
        if model_type == "gpt_oss" and name.endswith("gate_up_proj"):
            tensor.mul_(8)  # so that the clamps matter
        elif model_type == "gpt_oss" and name.endswith("down_proj"):
            tensor.div_(16)
        elif name.endswith(("_proj_bias", "sinks")):
            tensor.mul_(4)
    return model


def make_mistral3(text_model, **outer):
    torch.manual_seed(0)
    vision = _TOWER | {"model_type": "pixtral", "image_size": 8, "patch_size": 4}
    config = AutoConfig.for_model(
        "mistral3", text_config=settings_of(text_model), vision_config=vision, **outer
    )
    return randomise(AutoModelForImageTextToText.from_config(config, attn_implementation="eager"))


def save_as_mxfp4(model, folder):
    """Saves gpt-oss with random MXFP4 experts, as released, and gives `model` their decoded values."""
    rng, tensors = np.random.default_rng(0), load_file(save(model, folder) / "model.safetensors")
    for name, weights in model.state_dict().items():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            count, inputs, outputs = tensors.pop(name).shape
            top = 126 if "gate" in name else 120
            blocks = tensors[f"{name}_blocks"] = rng.integers(
                256, size=(count, outputs, inputs // 32, 16), dtype="u1"
            )
            scales = tensors[f"{name}_scales"] = rng.integers(top - 3, top + 1, blocks.shape[:-1], dtype="u1")
            weights.copy_(convert_moe_packed_tensors(torch.tensor(blocks), torch.tensor(scales)))
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}})
    )
    return folder


def recast(folder, model_type):
    """Rewrites a `scripted_model` in another architecture, whose layers add nothing either."""
    head, width = torch.tensor(load_file(folder / "model.safetensors")["lm_head.weight"]), 320
    sizes = {"vocab_size": len(head), "hidden_size": width, "max_position_embeddings": 8192}
    exact = {"rms_norm_eps": 1e-12, "norm_eps": 1e-12, "logits_scaling": 1.0, "tie_word_embeddings": False}
    model = make(model_type, **sizes, **exact, rope_parameters=None)
    for name, tensor in model.state_dict().items():
        tensor.fill_(0 if ".layers." in name else width**-0.5)  # which is right for the last norm
    model.get_input_embeddings().weight.copy_(torch.eye(len(head), width))
    model.lm_head.weight[:, : len(head)] = head
    generation = (folder / "generation_config.json").read_text()
    model.save_pretrained(folder)
    (folder / "generation_config.json").write_text(generation)
    return folder
