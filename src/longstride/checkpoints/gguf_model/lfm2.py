"""Undoes llama.cpp's conversion of LFM2, dense or a mixture of experts."""

from longstride.checkpoints.gguf_model.decoder import Decoder, expert_names
from longstride.checkpoints.tensor import FloatTensor, Tensor

_SIGMOID = 2  # as `expert_gating_func` numbers it


class Lfm2(Decoder):
    may_have_experts = True
    # llama.cpp has the first name for the final norm, and Ollama the second.
    names = dict.fromkeys(("token_embd_norm", "output_norm"), "model.embedding_norm") | {
        "token_embd": "model.embed_tokens",
        "output": "lm_head",
    }
    layer_names = (
        Decoder.layer_names
        | expert_names("feed_forward", ("w1", "w3", "w2"))
        | {
            "attn_norm": "operator_norm",
            "attn_q_norm": "self_attn.q_layernorm",
            "attn_k_norm": "self_attn.k_layernorm",
            "attn_output": "self_attn.out_proj",
            "shortconv.in_proj": "conv.in_proj",
            "shortconv.conv": "conv.conv",
            "shortconv.out_proj": "conv.out_proj",
            "ffn_norm": "ffn_norm",
            "ffn_gate": "feed_forward.w1",
            "ffn_up": "feed_forward.w3",
            "ffn_down": "feed_forward.w2",
            "exp_probs_b.bias": "feed_forward.expert_bias",
        }
    )

    def config(self) -> dict[str, object]:
        settings, kv_heads = self.settings, [self.kv_heads(layer) for layer in range(self.layers)]
        if settings.integer("attention.sliding_window", 0, minimum=0):
            raise self.error(f"'{self.architecture}.attention.sliding_window' is not supported")
        config = self.common_config() | {
            "model_type": "lfm2",
            "layer_types": ["full_attention" if heads else "conv" for heads in kv_heads],
            "num_key_value_heads": max(kv_heads),
            "norm_eps": settings.number("attention.layer_norm_rms_epsilon"),
            "conv_L_cache": settings.integer("shortconv.l_cache"),
            "intermediate_size": self.inputs_of("ffn_down.weight"),
            "block_auto_adjust_ff_dim": False,
            "rope_parameters": self.rope(),
        }
        if not self.experts:
            return config
        if settings.integer("expert_gating_func", _SIGMOID) != _SIGMOID:
            raise self.error(f"'{self.architecture}.expert_gating_func' is supported only as the sigmoid")
        return (
            config
            | self.experts_config()
            | {
                "model_type": "lfm2_moe",
                "num_dense_layers": settings.integer("leading_dense_block_count", 0, minimum=0),
                "use_expert_bias": bool(self.layers_with("exp_probs_b.bias")),
                "routed_scaling_factor": settings.number("expert_weights_scale", 0, minimum=0) or None,
            }
        )

    def restore(self, stem: str, tensor: Tensor) -> Tensor:
        if stem == "shortconv.conv" and len(tensor.shape) == 2:
            return FloatTensor.of(tensor.name, tensor.to_float32()[:, None])
        return tensor
