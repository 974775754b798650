"""Undoes llama.cpp's conversion of a plain decoder. Other architectures extend this one."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import ClassVar

import numpy as np

from longstride.checkpoints.gguf_model.container import Container
from longstride.checkpoints.tensor import FloatTensor, Rows, Tensor
from longstride.errors import ModelError

ROPE_DIVISORS = "rope_freqs.weight"

_IN_LAYER = re.compile(r"blk\.(\d{1,6})\.(.+)", re.ASCII)


class Decoder:
    """A GGUF model's config and tensors, as transformers names and arranges them."""

    # From GGUF's names to transformers'. A key without `.weight` stands for a weight and its bias.
    names: ClassVar[dict[str, str]] = {
        "token_embd": "model.embed_tokens",
        "output_norm": "model.norm",
        "output": "lm_head",
    }
    layer_names: ClassVar[dict[str, str]] = {
        "attn_norm": "input_layernorm",
        "attn_q": "self_attn.q_proj",
        "attn_k": "self_attn.k_proj",
        "attn_v": "self_attn.v_proj",
        "attn_q_norm": "self_attn.q_norm",
        "attn_k_norm": "self_attn.k_norm",
        "attn_output": "self_attn.o_proj",
        "ffn_norm": "post_attention_layernorm",
        "ffn_gate": "mlp.gate_proj",
        "ffn_up": "mlp.up_proj",
        "ffn_down": "mlp.down_proj",
    }

    def __init__(self, container: Container, architecture: str) -> None:
        self.architecture = architecture
        self.stored = container
        self.settings = container.metadata.under(f"{architecture}.")
        self.layers = self.settings.integer("block_count")
        self.hidden = self.settings.integer("embedding_length")
        self.heads = self.settings.integer("attention.head_count")
        self.head_size = self.settings.integer("attention.key_length", self.hidden // self.heads)
        if self.layers > len(container.tensors):
            raise self.error(f"it has {len(container.tensors)} tensors, too few for {self.layers} layers")

    def error(self, fault: str) -> ModelError:
        return ModelError(f"Cannot run {self.settings.source}: {fault}.")

    def config(self) -> dict[str, object]:
        if self.settings.integer("expert_count", 0, minimum=0):
            raise self.error(f"a mixture of experts is not supported for '{self.architecture}'")
        return self.common_config() | {
            "model_type": self.architecture,
            "intermediate_size": self.settings.integer("feed_forward_length"),
            "num_key_value_heads": self.kv_heads(),
            "attention_bias": "blk.0.attn_output.bias" in self.stored.tensors,
            "mlp_bias": "blk.0.ffn_down.bias" in self.stored.tensors,
            "rope_parameters": self.rope(),
        }

    def common_config(self) -> dict[str, object]:
        if "token_embd.weight" not in self.stored.shapes:
            raise self.error("it has no tensor 'token_embd.weight'")
        return {
            "vocab_size": self.stored.shapes["token_embd.weight"][0],
            "hidden_size": self.hidden,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "head_dim": self.head_size,
            "max_position_embeddings": self.settings.integer("context_length"),
            "rms_norm_eps": self.settings.number("attention.layer_norm_rms_epsilon"),
            "tie_word_embeddings": "output.weight" not in self.stored.tensors,
        }

    def kv_heads(self) -> int:
        return self.settings.integer("attention.head_count_kv", self.heads)

    def rope(self) -> dict[str, object]:
        scaling = self.settings.under("rope.scaling.")
        factor = scaling.number("factor", self.settings.number("rope.scale_linear", 0, minimum=0), minimum=0)
        kind = scaling.text("type", "linear")
        for key in ("attn_factor", "yarn_ext_factor"):
            if scaling.number(key, 1, minimum=-1) not in (1, -1):
                raise self.error(f"'{self.architecture}.rope.scaling.{key}' is not supported")
        rotated = self.settings.integer("rope.dimension_count", self.head_size)
        return {
            "rope_type": "default" if kind == "none" or (kind == "linear" and not factor) else kind,
            "rope_theta": self.settings.number("rope.freq_base", 10_000.0),
            "partial_rotary_factor": rotated / max(self.head_size, 1),
            "frequency_divisors": self.rope_divisors(),
            "factor": factor,
            "original_max_position_embeddings": scaling.integer("original_context_length", None),
            "attention_factor": scaling.number("yarn_attn_factor", None),
            "beta_fast": scaling.number("yarn_beta_fast", None),
            "beta_slow": scaling.number("yarn_beta_slow", None),
            "truncate": scaling.flag("yarn_truncate", None),
        }

    def rope_divisors(self) -> list[float] | None:
        if ROPE_DIVISORS not in self.stored.tensors:
            return None
        if self.stored.shapes[ROPE_DIVISORS] != (self.head_size // 2,):
            raise self.error(f"'{ROPE_DIVISORS}' does not fit heads of {self.head_size}")
        divisors: list[float] = self.stored.tensors[ROPE_DIVISORS]().to_float32().tolist()
        return divisors

    def tensors(self) -> dict[str, Callable[[], Tensor]]:
        """A tensor that has no translation keeps its name, so that the model reports it as unread."""
        return {
            self.translate(name): partial(self._restored, name, read)
            for name, read in self._unfused().items()
            if name != ROPE_DIVISORS
        }

    def translate(self, name: str) -> str:
        match = _IN_LAYER.fullmatch(name)
        prefix, table, key = (
            (self.layer_prefix(int(match[1])), self.layer_names, match[2])
            if match
            else ("", self.names, name)
        )
        stem, _, suffix = key.rpartition(".")
        if key in table:
            return prefix + table[key]
        return f"{prefix}{table[stem]}.{suffix}" if stem in table else name

    def stored_name(self, name: str) -> str | None:
        """What GGUF calls the tensor that transformers calls `name`."""
        keys = [
            *self.names,
            *(f"blk.{n}.{key}" for n in re.findall(r"\.(\d+)\.", name) for key in self.layer_names),
        ]
        candidates = (key + suffix for key in keys for suffix in ("", ".weight", ".bias"))
        return next((stored for stored in candidates if self.translate(stored) == name), None)

    def layer_prefix(self, layer: int) -> str:
        return f"model.layers.{layer}."

    def fused_parts(self, layer: int, stem: str) -> dict[str, int]:
        """The names and heights of the tensors that the converter may have stacked as `stem`."""
        if stem != "attn_qkv":
            return {}
        keys = self.kv_heads() * self.head_size
        return {"attn_q": self.heads * self.head_size, "attn_k": keys, "attn_v": keys}

    def restore(self, stem: str, tensor: Tensor) -> Tensor:
        """Undoes what the converter did to a tensor's values. `stem` is its name less layer and suffix."""
        return tensor

    def _restored(self, name: str, read: Callable[[], Tensor]) -> Tensor:
        stem = name.split(".", 2)[2] if _IN_LAYER.fullmatch(name) else name
        tensor = self.restore(stem.removesuffix(".weight").removesuffix(".bias"), read())
        return replace(tensor, name=self.translate(name))

    def _unfused(self) -> dict[str, Callable[[], Tensor]]:
        tensors = {}
        for name, read in self.stored.tensors.items():
            match = _IN_LAYER.fullmatch(name)
            stem, _, suffix = match[2].rpartition(".") if match else ("", "", "")
            if not match or not (parts := self.fused_parts(int(match[1]), stem)):
                tensors[name] = read
                continue
            if self.stored.shapes[name][0] != sum(parts.values()):
                raise self.error(f"tensor '{name}' must have {sum(parts.values())} rows")
            for (part, rows), end in zip(parts.items(), accumulate(parts.values()), strict=True):
                tensors[f"blk.{match[1]}.{part}.{suffix}"] = partial(_part, read, slice(end - rows, end))
        return tensors


class Llama(Decoder):
    """Mistral too. The converter puts the two rows of each rotary pair side by side."""

    def config(self) -> dict[str, object]:
        window = self.settings.integer("attention.sliding_window", 0, minimum=0)
        return super().config() | ({"model_type": "mistral", "sliding_window": window} if window else {})

    def restore(self, stem: str, tensor: Tensor) -> Tensor:
        rows = tensor.shape[0]
        # A tensor of the wrong height is left for the model to refuse.
        if stem not in ("attn_q", "attn_k") or self.head_size % 2 or rows % self.head_size:
            return tensor
        return select(tensor, np.arange(rows).reshape(-1, self.head_size // 2, 2).swapaxes(1, 2).ravel())


def select(tensor: Tensor, chosen: Rows) -> Tensor:
    """Some rows of a matrix, or elements of a vector."""
    if len(tensor.shape) == 1:
        return FloatTensor.of(tensor.name, tensor.to_float32()[chosen])
    return tensor.rows(chosen)


def _part(read: Callable[[], Tensor], rows: slice) -> Tensor:
    return select(read(), rows)
