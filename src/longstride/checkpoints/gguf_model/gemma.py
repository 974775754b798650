"""Undoes llama.cpp's conversion of Gemma 3, Gemma 4 and Gemma 4's assistant."""

from collections.abc import Iterable

from longstride.checkpoints.gguf_model.container import Container
from longstride.checkpoints.gguf_model.decoder import ROPE_DIVISORS, Decoder, less_one
from longstride.checkpoints.tensor import Tensor

_SLIDING, _GLOBAL = "sliding_attention", "full_attention"
_UNROTATED = 1e20  # the converter stills a pair by dividing its frequency by 1e30


class _Gemma(Decoder):
    layer_names = Decoder.layer_names | {
        "post_attention_norm": "post_attention_layernorm",
        "ffn_norm": "pre_feedforward_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
    }

    def __init__(self, container: Container, architecture: str) -> None:
        super().__init__(container, architecture)
        self.window = self.settings.integer("attention.sliding_window", 0, minimum=0)
        key = "attention.sliding_window_pattern"
        if isinstance(self.settings.get(key), list):
            self.slides = self.layer_flags(key)
        else:
            period = self.settings.integer(key, 6)
            self.slides = [self.window > 0 and (layer + 1) % period > 0 for layer in range(self.layers)]

    def gemma_config(self, global_rope: dict[str, object]) -> dict[str, object]:
        local_rope = {"rope_theta": self.settings.number("rope.freq_base_swa", 10_000.0)}
        return self.common_config() | {
            "intermediate_size": self.per_layer("feed_forward_length")[0],
            "num_key_value_heads": self.kv_heads(0),
            "layer_types": [_SLIDING if slides else _GLOBAL for slides in self.slides],
            "sliding_window": self.window or None,
            "rope_parameters": {_SLIDING: local_rope, _GLOBAL: global_rope},
            "final_logit_softcapping": self.settings.number("final_logit_softcapping", 0, minimum=0) or None,
        }


class Gemma3(_Gemma):
    def config(self) -> dict[str, object]:
        # GGUF does not store the queries' scale. Only the 27B, known by its depth, has an unusual one.
        scalar = self.hidden // self.heads if self.layers == 62 else self.head_size
        return self.gemma_config(self.rope()) | {"model_type": "gemma3_text", "query_pre_attn_scalar": scalar}

    def restore(self, stem: str, tensor: Tensor) -> Tensor:
        return less_one(tensor) if stem.endswith("norm") else tensor


class Gemma4(_Gemma):
    may_have_experts = True
    names = Decoder.names | {
        "per_layer_token_embd": "model.embed_tokens_per_layer",
        "per_layer_model_proj": "model.per_layer_model_projection",
        "per_layer_proj_norm": "model.per_layer_projection_norm",
    }
    layer_names = _Gemma.layer_names | {
        "layer_output_scale.weight": "layer_scalar",
        "inp_gate": "per_layer_input_gate",
        "proj": "per_layer_projection",
        "post_norm": "post_per_layer_input_norm",
        "ffn_gate_inp.weight": "router.proj.weight",
        "ffn_gate_inp.scale": "router.scale",
        "ffn_down_exps.scale": "router.per_expert_scale",
        "ffn_gate.{}": "experts.{}.gate_proj",
        "ffn_up.{}": "experts.{}.up_proj",
        "ffn_down.{}": "experts.{}.down_proj",
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
        "post_ffw_norm_1": "post_feedforward_layernorm_1",
        "post_ffw_norm_2": "post_feedforward_layernorm_2",
    }

    def config(self) -> dict[str, object]:
        settings, widths = self.settings, self.per_layer("feed_forward_length")
        if all(self.slides):
            raise self.error("it has no global layer")
        first_global = f"blk.{self.slides.index(False)}"
        config = self.gemma_config(self._global_rope())
        return config | {
            "model_type": "gemma4_text",
            "per_layer_config": {
                str(layer): {"head_dim": self._size(layer), "num_key_value_heads": self.kv_heads(layer)}
                for layer in range(self.layers)
            },
            "attention_k_eq_v": not any(
                f"{first_global}.attn_{x}.weight" in self.stored.tensors for x in ("v", "qkv")
            ),
            "num_kv_shared_layers": settings.integer("attention.shared_kv_layers", 0, minimum=0),
            # GGUF does not store this. The models with per-layer embeddings read pictures causally.
            "use_bidirectional_attention": None
            if settings.get("embedding_length_per_layer_input")
            else "vision",
            "use_double_wide_mlp": widths[-1] == 2 * widths[0],
            "hidden_size_per_layer_input": settings.integer("embedding_length_per_layer_input", 0, minimum=0),
            "vocab_size_per_layer_input": config["vocab_size"],
            "enable_moe_block": self.experts > 0,
            "num_experts": self.experts,
            "top_k_experts": settings.get("expert_used_count"),
            "moe_intermediate_size": settings.get("expert_feed_forward_length"),
        }

    def attention_rows(self, layer: int) -> Iterable[int]:
        keys = self.kv_heads(layer) * self._size(layer)
        return self.heads * self._size(layer), keys, keys

    def _size(self, layer: int) -> int:
        return self.settings.integer("attention.key_length_swa") if self.slides[layer] else self.head_size

    def _global_rope(self) -> dict[str, object]:
        divisors = self.rope_divisors()
        turning = divisors.count(1) if divisors else 0
        if divisors is None or not all(divisor > _UNROTATED for divisor in divisors[turning:]):
            raise self.error(f"'{ROPE_DIVISORS}' is missing, or does not say which pairs rotate")
        return {
            "rope_type": "proportional",
            "rope_theta": self.settings.number("rope.freq_base"),
            "partial_rotary_factor": (turning + 0.25) / len(divisors),  # rounded down again by its reader
        }


class Gemma4Assistant(Gemma4):
    names = Decoder.names | {
        "nextn.pre_projection": "pre_projection",
        "nextn.post_projection": "post_projection",
    }
    # Few files have the centroids, and none says how many to score, so the whole head is used.
    unused = (ROPE_DIVISORS, "masked_embd_")

    def config(self) -> dict[str, object]:
        backbone = self.settings.integer("embedding_length_out")
        return super().config() | {
            "model_type": "gemma4_assistant",
            "backbone_hidden_size": backbone,
            "attention_k_eq_v": False,
            "use_bidirectional_attention": None,
        }
