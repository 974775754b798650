"""Tiny Gemma and Qwen3.5 models, made and saved by transformers. Importing this imports torch."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.tokens import EOS, write_tokenizer

VOCABULARY = 288
WINDOW = 8
SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "rms_norm_eps": 0.01,  # large, so that leaving it out would show
    "eos_token_id": EOS,
}
_GEMMA3 = _COMMON | {
    "intermediate_size": 96,
    "head_dim": 16,
    "sliding_window": WINDOW,
    "num_hidden_layers": 4,
    "layer_types": [SLIDING, FULL, SLIDING, FULL],
}
_UNIFIED = _GEMMA3 | {"global_head_dim": 32, "final_logit_softcapping": 2.0}
GEMMA4 = _UNIFIED | {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": VOCABULARY}
_KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_QWEN = _COMMON | {
    "head_dim": 32,
    "num_hidden_layers": 4,
    "layer_types": [LINEAR, FULL, LINEAR, FULL],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 40,
}
QWEN = _QWEN | {"intermediate_size": 96}

VARIANTS = {
    "gemma3": ("gemma3_text", _GEMMA3 | {"query_pre_attn_scalar": 24}),
    "gemma4": ("gemma4_text", GEMMA4),
    "gemma4, as E2B": (
        "gemma4_text",
        GEMMA4
        | {"num_hidden_layers": 6, "layer_types": [SLIDING, SLIDING, FULL, SLIDING, SLIDING, FULL]}
        | {"num_kv_shared_layers": 3, "use_double_wide_mlp": True, "hidden_size_per_layer_input": 24},
    ),
    "gemma4, experts": (
        "gemma4_text",
        GEMMA4
        | _KEYS_AS_VALUES
        | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 40},
    ),
    "gemma4, unified": ("gemma4_unified_text", _UNIFIED | _KEYS_AS_VALUES),
    "qwen3.5": ("qwen3_5_text", QWEN | {"tie_word_embeddings": True}),
    "qwen3.5, experts": (
        "qwen3_5_moe_text",
        _QWEN
        | {
            "num_experts": 6,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 40,
            "shared_expert_intermediate_size": 24,
        },
    ),
}


def make(variant, seed=0, **settings):
    model_type, usual = VARIANTS[variant]
    torch.manual_seed(seed)
    config = AutoConfig.for_model(model_type, **usual | settings)
    return randomise(AutoModelForCausalLM.from_config(config, attn_implementation="eager"))


def randomise(module):
    """Whatever starts as a constant would hide a fault. Every value is exact in bfloat16."""
    module.eval().requires_grad_(False)
    for name, tensor in module.state_dict().items():
        if not tensor.is_floating_point():
            continue
        if name.endswith(("A_log", "dt_bias")):
            tensor.uniform_(-2, 0)
        elif "q_norm" in name or "k_norm" in name:  # or Gemma 4's unscaled attention would see one key
            tensor.uniform_(0.3, 0.9)
        elif tensor.ndim == 1:
            tensor.uniform_(0.5, 1.5)
        else:
            tensor.normal_(0, 1.3 / tensor.shape[-1] ** 0.5)
        tensor.copy_(tensor.bfloat16())
    return module


def save(model, folder):
    model.save_pretrained(folder)
    write_tokenizer(folder)
    return folder
