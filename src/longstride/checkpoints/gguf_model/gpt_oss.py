"""Undoes llama.cpp's conversion of gpt-oss, and Ollama's, which calls the architecture `gptoss`."""

from collections.abc import Callable
from functools import partial

import numpy as np

from longstride.checkpoints.gguf_model.decoder import Decoder, expert_names
from longstride.checkpoints.tensor import FloatTensor, Tensor


class GptOss(Decoder):
    may_have_experts = True
    layer_names = (
        Decoder.layer_names
        | expert_names("mlp")
        | {
            "post_attention_norm": "post_attention_layernorm",
            "attn_sinks.weight": "self_attn.sinks",
            "ffn_gate_inp": "mlp.router",
            "ffn_down_exps.bias": "mlp.experts.down_proj_bias",
            "attn_sinks": "self_attn.sinks",  # this and the next are Ollama's
            "attn_out": "self_attn.o_proj",
        }
    )

    def config(self) -> dict[str, object]:
        # Some such files have the gate's rows and up's in turns, and others one after the other.
        if self.layers_with("ffn_gate_up_exps.weight"):
            raise self.error("its experts' gate and up are one tensor, 'ffn_gate_up_exps'. Use a newer file")
        # Early files say neither that the scaling is YaRN, nor that its ramp is not rounded.
        scaling, rope = self.settings.under("rope.scaling."), self.rope()
        rope["truncate"] = scaling.flag("yarn_truncate", False)
        if "type" not in scaling and rope["factor"]:
            rope["rope_type"] = "yarn"
        experts = self.experts_config()
        return (
            self.common_config()
            | experts
            | {
                "model_type": "gpt_oss",
                "intermediate_size": experts["moe_intermediate_size"],
                "num_key_value_heads": self.kv_heads(0),
                "sliding_window": self.settings.integer("attention.sliding_window"),
                "rope_parameters": rope,
            }
        )

    def tensors(self) -> dict[str, Callable[[], Tensor]]:
        tensors = super().tensors()
        for layer in set(self.layers_with("ffn_gate_exps.bias")) & set(self.layers_with("ffn_up_exps.bias")):
            name = f"{self.layer_prefix(layer)}mlp.experts.gate_up_proj_bias"
            halves = [tensors.pop(f"blk.{layer}.ffn_{role}_exps.bias") for role in ("gate", "up")]
            tensors[name] = partial(self._interleaved, name, *halves)
        return tensors

    def _interleaved(
        self, name: str, read_gate: Callable[[], Tensor], read_up: Callable[[], Tensor]
    ) -> Tensor:
        gate, up = read_gate(), read_up()
        if gate.shape != up.shape:
            raise self.error(f"'{gate.name}' and '{up.name}' differ in shape")
        both = np.stack([gate.to_float32(), up.to_float32()], axis=-1)
        return FloatTensor.of(name, both.reshape(*gate.shape[:-1], -1))
