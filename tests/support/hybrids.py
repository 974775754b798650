"""Settings that make `random_model` write a tiny Gemma or Qwen3.5, and the shapes of their tensors."""

_SLIDING, _FULL, _LINEAR = "sliding_attention", "full_attention", "linear_attention"

GEMMA3 = {
    "model_type": "gemma3_text",
    "layer_types": [_FULL, _SLIDING],
    "sliding_window": 8,
    "query_pre_attn_scalar": 24,
}
_GEMMA4 = {
    "model_type": "gemma4_text",
    "layer_types": [_SLIDING, _FULL],
    "sliding_window": 8,
    "global_head_dim": 24,
    "hidden_size": 72,  # whose root is rounded
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 5.0,
}
GEMMA4_SHARED = _GEMMA4 | {
    "num_hidden_layers": 4,
    "layer_types": [_SLIDING, _FULL] * 2,
    "num_kv_shared_layers": 2,
    "hidden_size_per_layer_input": 12,
    "vocab_size_per_layer_input": 300,
}
GEMMA4_EXPERTS = _GEMMA4 | {
    "attention_k_eq_v": True,
    "enable_moe_block": True,
    "num_experts": 5,
    "top_k_experts": 3,
    "moe_intermediate_size": 40,
}
QWEN35 = {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 3,
    "layer_types": [_LINEAR, _FULL, _LINEAR],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 40,
    "linear_conv_kernel_dim": 4,
}
QWEN35_EXPERTS = QWEN35 | {
    "model_type": "qwen3_5_moe_text",
    "num_hidden_layers": 2,
    "layer_types": [_LINEAR, _FULL],
    "num_experts": 5,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 40,
    "shared_expert_intermediate_size": 24,
}
HYBRIDS = {
    "gemma3": GEMMA3,
    "gemma4, shared layers": GEMMA4_SHARED,
    "gemma4, experts": GEMMA4_EXPERTS,
    "qwen3.5": QWEN35,
    "qwen3.5, experts": QWEN35_EXPERTS,
}


def is_hybrid(config):
    return config["model_type"].startswith(("gemma", "qwen3_5"))


def hybrid_shapes(config):
    """All but the embedding, the final norm and the output head."""
    layer_of = _gemma_layer if config["model_type"].startswith("gemma") else _qwen_layer
    shapes = {
        f"model.layers.{index}.{name}": shape
        for index, kind in enumerate(config["layer_types"])
        for name, shape in layer_of(config, kind).items()
    }
    if size := config.get("hidden_size_per_layer_input"):
        width = size * config["num_hidden_layers"]
        shapes["model.embed_tokens_per_layer.weight"] = (config["vocab_size"], width)
        shapes["model.per_layer_model_projection.weight"] = (width, config["hidden_size"])
        shapes["model.per_layer_projection_norm.weight"] = (size,)
    return shapes


def _gemma_layer(config, kind):
    """A shared layer stores keys and values that it never reads, as in the released checkpoints."""
    hidden = config["hidden_size"]
    size = config.get("global_head_dim", config["head_dim"]) if kind == _FULL else config["head_dim"]
    layer = _attention(config, size, 1) | _mlp("mlp", hidden, config["intermediate_size"])
    norms = [f"{at}_layernorm" for at in ("input", "post_attention", "pre_feedforward", "post_feedforward")]
    if config["model_type"] == "gemma4_text":
        layer["layer_scalar"] = (1,)
    if kind == _FULL and config.get("attention_k_eq_v"):
        del layer["self_attn.v_proj.weight"]
    if size := config.get("hidden_size_per_layer_input"):
        layer |= {
            "per_layer_input_gate.weight": (size, hidden),
            "per_layer_projection.weight": (hidden, size),
        }
        norms.append("post_per_layer_input_norm")
    if count := config.get("num_experts"):
        layer |= _experts("experts", config) | {"router.proj.weight": (count, hidden)}
        layer |= {"router.scale": (hidden,), "router.per_expert_scale": (count,)}
        norms += [
            "pre_feedforward_layernorm_2",
            "post_feedforward_layernorm_1",
            "post_feedforward_layernorm_2",
        ]
    return layer | {f"{name}.weight": (hidden,) for name in norms}


def _qwen_layer(config, kind):
    hidden = config["hidden_size"]
    layer = {"input_layernorm.weight": (hidden,), "post_attention_layernorm.weight": (hidden,)}
    layer |= _attention(config, config["head_dim"], 2) if kind == _FULL else _delta_net(config)
    if "num_experts" not in config:
        return layer | _mlp("mlp", hidden, config["intermediate_size"])
    layer |= {
        "mlp.gate.weight": (config["num_experts"], hidden),
        "mlp.shared_expert_gate.weight": (1, hidden),
    }
    layer |= _mlp("mlp.shared_expert", hidden, config["shared_expert_intermediate_size"])
    return layer | _experts("mlp.experts", config)


def _attention(config, size, query_parts):
    hidden = config["hidden_size"]
    queries, keys = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
    shapes = {"q_proj": (query_parts * queries, hidden), "o_proj": (hidden, queries)}
    shapes |= {"k_proj": (keys, hidden), "v_proj": (keys, hidden), "q_norm": (size,), "k_norm": (size,)}
    return {f"self_attn.{name}.weight": shape for name, shape in shapes.items()}


def _delta_net(config):
    hidden, heads = config["hidden_size"], config["linear_num_value_heads"]
    values = heads * config["linear_value_head_dim"]
    channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + values
    rows = {"qkv": channels, "z": values, "b": heads, "a": heads}
    shapes = {f"in_proj_{part}.weight": (count, hidden) for part, count in rows.items()} | {
        "conv1d.weight": (channels, 1, config["linear_conv_kernel_dim"]),
        "A_log": (heads,),
        "dt_bias": (heads,),
        "norm.weight": (config["linear_value_head_dim"],),
        "out_proj.weight": (hidden, values),
    }
    return {f"linear_attn.{name}": shape for name, shape in shapes.items()}


def _mlp(name, outer, inner):
    shapes = {"gate": (inner, outer), "up": (inner, outer), "down": (outer, inner)}
    return {f"{name}.{part}_proj.weight": shape for part, shape in shapes.items()}


def _experts(name, config):
    count, outer, inner = config["num_experts"], config["hidden_size"], config["moe_intermediate_size"]
    return {f"{name}.gate_up_proj": (count, 2 * inner, outer), f"{name}.down_proj": (count, outer, inner)}
