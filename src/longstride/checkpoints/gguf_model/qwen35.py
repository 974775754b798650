"""Undoes llama.cpp's conversion of Qwen3.5, dense or a mixture of experts, with its MTP head."""

import math
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from longstride._native import log
from longstride.checkpoints.gguf_model.container import Container
from longstride.checkpoints.gguf_model.decoder import Decoder, expert_names, less_one, select
from longstride.checkpoints.tensor import FloatTensor, Tensor
from longstride.errors import ModelError

_BY_VALUE_HEAD = ("attn_qkv", "attn_gate", "ssm_conv1d", "ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt")
_HEAD_NAMES = {
    "nextn.eh_proj.weight": "mtp.fc.weight",
    "nextn.enorm.weight": "mtp.pre_fc_norm_embedding.weight",
    "nextn.hnorm.weight": "mtp.pre_fc_norm_hidden.weight",
    "nextn.shared_head_norm.weight": "mtp.norm.weight",
    "nextn.embed_tokens.weight": "mtp.embed_tokens.weight",
    "nextn.shared_head_head.weight": "mtp.lm_head.weight",
}


class Qwen35(Decoder):
    may_have_experts = True
    layer_names = Decoder.layer_names | {
        "post_attention_norm": "post_attention_layernorm",
        "attn_qkv": "linear_attn.in_proj_qkv",
        "attn_gate": "linear_attn.in_proj_z",
        "ssm_alpha": "linear_attn.in_proj_a",
        "ssm_beta": "linear_attn.in_proj_b",
        "ssm_a": "linear_attn.A_log",
        "ssm_dt.bias": "linear_attn.dt_bias",
        "ssm_conv1d": "linear_attn.conv1d",
        "ssm_norm": "linear_attn.norm",
        "ssm_out": "linear_attn.out_proj",
        "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
        **{f"ffn_{x}_shexp": f"mlp.shared_expert.{x}_proj" for x in ("gate", "up", "down")},
        **expert_names("mlp"),
    }

    def __init__(self, container: Container, architecture: str) -> None:
        if "blk.0.attn_norm.weight" not in container.tensors and any(
            ".nextn." in n for n in container.tensors
        ):
            raise ModelError(
                f"{container.metadata.source} holds only an MTP head. "
                "Use a file that has the model with its head."
            )
        super().__init__(container, architecture)
        settings = self.settings
        # The head's layers are counted and numbered after the model's.
        self._own_layers = self.layers - settings.integer("nextn_predict_layers", 0, minimum=0)
        if "attention.recurrent_layers" in settings:
            self._recurrent = self.layer_flags("attention.recurrent_layers")
        else:
            period = settings.integer("full_attention_interval", 4)
            self._recurrent = [n < self._own_layers and (n + 1) % period > 0 for n in range(self.layers)]
        self._key_heads, self._key_size = (
            settings.integer("ssm.group_count"),
            settings.integer("ssm.state_size"),
        )
        self._value_heads, self._values = (
            settings.integer("ssm.time_step_rank"),
            settings.integer("ssm.inner_size"),
        )
        self._queries_and_keys = 2 * self._key_heads * self._key_size
        if self._value_heads % self._key_heads or self._values % self._value_heads:
            raise self.error("its delta nets' values cannot be shared equally among their heads")

    def config(self) -> dict[str, object]:
        settings, kinds = self.settings, ("full_attention", "linear_attention")
        return self.common_config() | {
            "model_type": "qwen3_5_moe_text" if self.experts else "qwen3_5_text",
            "num_hidden_layers": self._own_layers,
            "mtp_num_hidden_layers": self.layers - self._own_layers,
            "layer_types": [kinds[recurrent] for recurrent in self._recurrent[: self._own_layers]],
            "intermediate_size": settings.get("feed_forward_length"),
            "num_key_value_heads": self.kv_heads(self.layers - 1),
            "rope_parameters": self.rope() | {"mrope_section": settings.get("rope.dimension_sections")},
            "linear_num_key_heads": self._key_heads,
            "linear_num_value_heads": self._value_heads,
            "linear_key_head_dim": self._key_size,
            "linear_value_head_dim": self._values // self._value_heads,
            "linear_conv_kernel_dim": settings.integer("ssm.conv_kernel"),
            "num_experts": self.experts,
            "num_experts_per_tok": settings.get("expert_used_count"),
            "moe_intermediate_size": settings.get("expert_feed_forward_length"),
            "shared_expert_intermediate_size": settings.get("expert_shared_feed_forward_length"),
        }

    def translate(self, name: str) -> str:
        return _HEAD_NAMES.get(name.removeprefix(f"blk.{self._own_layers}.")) or super().translate(name)

    def layer_prefix(self, layer: int) -> str:
        own = self._own_layers
        return super().layer_prefix(layer) if layer < own else f"mtp.layers.{layer - own}."

    def attention_rows(self, layer: int) -> Iterable[int]:
        queries, keys, values = super().attention_rows(layer)
        return 2 * queries, keys, values  # each query has a gate

    def fused_parts(self, layer: int, key: str, shape: tuple[int, ...]) -> Iterable[tuple[str, int]]:
        if not self._recurrent[layer]:
            return super().fused_parts(layer, key, shape)
        if key == "attn_qkv_gate.weight":
            return ("attn_qkv", self._queries_and_keys + self._values), ("attn_gate", self._values)
        if key == "ssm_beta_alpha.weight":
            return ("ssm_beta", self._value_heads), ("ssm_alpha", self._value_heads)
        return () if key == "attn_qkv.weight" else super().fused_parts(layer, key, shape)

    def restore(self, stem: str, tensor: Tensor) -> Tensor:
        if stem.endswith("norm") and stem != "ssm_norm":
            return less_one(tensor)
        if stem == "ffn_gate_inp_shexp":  # one row, which the quantiser stores as a vector
            return FloatTensor.of(tensor.name, tensor.to_float32().reshape(1, -1))
        if stem == "ssm_out" and tensor.shape[-1] == self._values:
            return tensor.columns(self._grouped(self._values))

        # The rows before the value heads, and those of the heads. Any other height is the model's to refuse.
        before = self._queries_and_keys if stem in ("attn_qkv", "ssm_conv1d") else 0
        rows = self._values if before or stem == "attn_gate" else self._value_heads
        if stem not in _BY_VALUE_HEAD or tensor.shape[0] != before + rows or len(tensor.shape) > 2:
            return tensor
        tensor = select(tensor, np.concatenate([np.arange(before), before + self._grouped(rows)]))
        if stem == "ssm_conv1d":
            return FloatTensor.of(tensor.name, tensor.to_float32()[:, None])
        if stem == "ssm_a" and len(tensor.shape) == 1:  # stored as -exp(A_log)
            logs = [log(-a) if -math.inf < a < 0 else math.nan for a in tensor.to_float32().tolist()]
            return FloatTensor.of(tensor.name, np.array(logs))
        return tensor

    def _grouped(self, size: int) -> NDArray[np.intp]:
        """Puts each key head's value heads together again. The converter deals them out in turns."""
        return np.arange(size).reshape(-1, self._key_heads, size // self._value_heads).swapaxes(0, 1).ravel()
