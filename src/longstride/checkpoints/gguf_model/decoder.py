"""Undoes llama.cpp's conversion of a plain decoder. Other architectures extend this one."""

import math
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import ClassVar, TypeVar

import numpy as np

from longstride.checkpoints.gguf_model.container import Container
from longstride.checkpoints.gguf_model.scales import fold_scales
from longstride.checkpoints.tensor import FloatTensor, Rows, Tensor
from longstride.errors import ModelError

ROPE_DIVISORS = "rope_freqs.weight"

_IN_LAYER = re.compile(r"blk\.(\d{1,6})\.(.+)", re.ASCII)
_OF_EXPERT = re.compile(r"(\w+)\.(\d+)\.weight", re.ASCII)
_EXPERTS = re.compile(r"ffn_(gate|up|gate_up|down)_exps\.weight")
_MAX_TENSORS = 1 << 18

_T = TypeVar("_T")


def expert_names(module: str, parts: Iterable[str] = ("gate_proj", "up_proj", "down_proj")) -> dict[str, str]:
    """Returns the entries of `Decoder.layer_names` for a router and its experts."""
    roles = zip(("gate", "up", "down"), parts, strict=True)
    experts = {f"ffn_{role}.{{}}": f"{module}.experts.{{}}.{part}" for role, part in roles}
    return experts | {"ffn_gate_inp": f"{module}.gate"}


class Decoder:
    """A GGUF model's config and tensors, as transformers names and arranges them."""

    # From GGUF's names to transformers'. A key without `.weight` stands for a weight and its bias,
    # and `{}` for the number of an expert.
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
    unused: ClassVar[tuple[str, ...]] = (ROPE_DIVISORS,)  # how the names start that the model never reads
    may_have_experts: ClassVar[bool] = False
    causal: ClassVar[bool] = True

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
        self.experts = self.settings.integer("expert_count", 0, minimum=0)
        self._kv_heads = self.per_layer("attention.head_count_kv", self.heads)

    def error(self, fault: str) -> ModelError:
        return ModelError(f"Cannot run {self.settings.source}: {fault}.")

    def config(self) -> dict[str, object]:
        return self.common_config() | {
            "model_type": self.architecture,
            "intermediate_size": self.settings.integer("feed_forward_length"),
            "num_key_value_heads": self.kv_heads(0),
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

    def experts_config(self) -> dict[str, object]:
        if self.settings.integer("expert_group_count", 0, minimum=0) > 1:
            raise self.error(f"'{self.architecture}.expert_group_count' is not supported")
        return {
            "num_experts": self.settings.integer("expert_count"),
            "num_experts_per_tok": self.settings.integer("expert_used_count"),
            "moe_intermediate_size": self.inputs_of("ffn_down_exps.weight"),
        }

    def inputs_of(self, key: str) -> int | None:
        """Returns the width of a layer's matrix, if any has it. Some files' settings omit or misstate it."""
        return next((self.stored.shapes[f"blk.{layer}.{key}"][-1] for layer in self.layers_with(key)), None)

    def layers_with(self, key: str) -> list[int]:
        return [layer for layer in range(self.layers) if f"blk.{layer}.{key}" in self.stored.tensors]

    def kv_heads(self, layer: int) -> int:
        return self._kv_heads[layer]

    def per_layer(self, key: str, default: int | None = None) -> list[int]:
        """Reads a setting that is one number for all layers, or a list with one for each."""
        if not isinstance(self.settings.get(key), list):
            value = self.settings.integer(key) if default is None else self.settings.integer(key, default)
            return [value] * self.layers
        return self._one_for_each_layer(key, self.settings.integers(key))

    def layer_flags(self, key: str) -> list[bool]:
        flags = self.settings.get(key)
        return self._one_for_each_layer(key, list(map(bool, flags)) if isinstance(flags, list) else [])

    def rope(self) -> dict[str, object]:
        """Reads the RoPE settings. As in llama.cpp, `yarn_attn_factor` is not among them.

        The converter fills it from a config's `attn_factor` too, which is no magnitude and which transformers
        ignores. DeepSeek-R1-0528-Qwen3-8B has 0.878 there, and a magnitude of 1.139.
        """
        scaling = self.settings.under("rope.scaling.")
        factor = scaling.number("factor", self.settings.number("rope.scale_linear", 0, minimum=0), minimum=0)
        kind = scaling.text("type", "linear")
        for key in ("attn_factor", "yarn_ext_factor"):
            if scaling.number(key, 1, minimum=-1) not in (1, -1):
                raise self.error(f"'{self.architecture}.rope.scaling.{key}' is not supported")
        return self.plain_rope() | {
            "rope_type": "default" if kind == "none" or (kind == "linear" and not factor) else kind,
            "frequency_divisors": self.rope_divisors(),
            "factor": factor,
            "original_max_position_embeddings": scaling.integer("original_context_length", None),
            "beta_fast": scaling.number("yarn_beta_fast", None),
            "beta_slow": scaling.number("yarn_beta_slow", None),
            "truncate": scaling.flag("yarn_truncate", None),
        }

    def plain_rope(self) -> dict[str, object]:
        rotated = self.settings.integer("rope.dimension_count", self.head_size)
        return {
            "rope_theta": self.settings.number("rope.freq_base", 10_000.0),
            "partial_rotary_factor": rotated / max(self.head_size, 1),
        }

    def rope_divisors(self, name: str = ROPE_DIVISORS, rotated: int | None = None) -> list[float] | None:
        if name not in self.stored.tensors:
            return None
        if self.stored.shapes[name] != ((rotated or self.head_size) // 2,):
            raise self.error(f"'{name}' does not fit heads of {self.head_size}")
        divisors: list[float] = self.stored.tensors[name]().to_float32().tolist()
        return divisors

    def tensors(self) -> dict[str, Callable[[], Tensor]]:
        """Translates the tensors. An unknown one keeps its name, so the model reports it as unread."""
        return {
            self.translate(name): partial(self._restored, name, read)
            for name, read in self._unfused().items()
            if not name.startswith(self.unused)
        }

    def translate(self, name: str) -> str:
        prefix, table, key, expert = "", self.names, name, ""
        if match := _IN_LAYER.fullmatch(name):
            prefix, table, key = self.layer_prefix(int(match[1])), self.layer_names, match[2]
            if match := _OF_EXPERT.fullmatch(key):
                key, expert = f"{match[1]}.{{}}.weight", match[2]
        stem, _, suffix = key.rpartition(".")
        if key in table:
            return prefix + table[key]
        return f"{prefix}{table[stem].format(expert)}.{suffix}" if stem in table else name

    def stored_name(self, name: str) -> str | None:
        """Returns GGUF's name for the tensor that transformers calls `name`."""
        layers = (n for n in range(self.layers) if name.startswith(self.layer_prefix(n)))
        keys = [*self.names, *(f"blk.{layer}.{key}" for layer in layers for key in self.layer_names)]
        candidates = (key + suffix for key in keys for suffix in ("", ".weight", ".bias"))
        return next((stored for stored in candidates if self.translate(stored) == name), None)

    def layer_prefix(self, layer: int) -> str:
        return f"model.layers.{layer}."

    def attention_rows(self, layer: int) -> Iterable[int]:
        """Returns the heights of the query, key and value matrices."""
        keys = self.kv_heads(layer) * self.head_size
        return self.heads * self.head_size, keys, keys

    def fused_parts(self, layer: int, key: str, shape: tuple[int, ...]) -> Iterable[tuple[str, int]]:
        """Returns the names and heights of any tensors that the converter stacked into this one."""
        if key in ("attn_qkv.weight", "attn_qkv.bias"):
            return zip(("attn_q", "attn_k", "attn_v"), self.attention_rows(layer), strict=True)
        if (match := _EXPERTS.fullmatch(key)) and len(shape) == 3:
            roles = match[1].split("_")
            return ((f"ffn_{role}.{n}", shape[1] // len(roles)) for n in range(shape[0]) for role in roles)
        return ()

    def restore(self, stem: str, tensor: Tensor) -> Tensor:
        """Undoes what the converter did to a tensor's values. `stem` is its name less layer and suffix."""
        return tensor

    def _restored(self, name: str, read: Callable[[], Tensor]) -> Tensor:
        stem = name.split(".", 2)[2] if _IN_LAYER.fullmatch(name) else name
        tensor = self.restore(stem.removesuffix(".weight").removesuffix(".bias"), read())
        return replace(tensor, name=self.translate(name))

    def _unfused(self) -> dict[str, Callable[[], Tensor]]:
        tensors: dict[str, Callable[[], Tensor]] = {}
        own = tuple(key for key in self.layer_names if key.endswith(".scale"))
        for name, read in fold_scales(self.stored, own).items():
            shape, end = self.stored.shapes[name], 0
            if (match := _IN_LAYER.fullmatch(name)) and int(match[1]) < self.layers:
                for part, rows in self.fused_parts(int(match[1]), match[2], shape):
                    part_name = f"blk.{match[1]}.{part}.{name.rpartition('.')[2]}"
                    if part_name in tensors or part_name in self.stored.tensors:
                        raise self.error(f"it has both '{name}' and '{part_name}'")
                    if len(tensors) > _MAX_TENSORS:
                        raise self.error(f"with its experts, it has over {_MAX_TENSORS:,} tensors")
                    tensors[part_name] = partial(_part, read, slice(end, end + rows))
                    end += rows
            if not end:
                tensors[name] = read
            elif end != math.prod(shape[:-1] or shape):
                raise self.error(f"tensor '{name}' has shape {shape}, but its settings imply {end} rows")
        return tensors

    def _one_for_each_layer(self, key: str, values: list[_T]) -> list[_T]:
        if len(values) != self.layers:
            raise self.error(
                f"'{self.architecture}.{key}' must have a value for each of {self.layers} layers"
            )
        return values


class Llama(Decoder):
    """A Llama or Mistral model, whose converter puts the two rows of each rotary pair side by side."""

    def config(self) -> dict[str, object]:
        window = self.settings.integer("attention.sliding_window", 0, minimum=0)
        return super().config() | ({"model_type": "mistral", "sliding_window": window} if window else {})

    def restore(self, stem: str, tensor: Tensor) -> Tensor:
        rows = tensor.shape[0]
        # A tensor of the wrong height is left for the model to refuse.
        if stem not in ("attn_q", "attn_k") or self.head_size % 2 or rows % self.head_size:
            return tensor
        return select(tensor, np.arange(rows).reshape(-1, self.head_size // 2, 2).swapaxes(1, 2).ravel())


class Qwen3Moe(Decoder):
    may_have_experts = True
    layer_names = Decoder.layer_names | expert_names("mlp")

    def config(self) -> dict[str, object]:
        # GGUF does not say whether the chosen experts' weights are normalised. In Qwen's models they are.
        return (
            super().config()
            | self.experts_config()
            | {
                "model_type": "qwen3_moe",
                "norm_topk_prob": True,
                "mlp_only_layers": self.layers_with("ffn_down.weight"),
            }
        )


def select(tensor: Tensor, chosen: Rows) -> Tensor:
    """Selects some rows of a matrix, or elements of a vector."""
    if len(tensor.shape) == 1:
        return FloatTensor.of(tensor.name, tensor.to_float32()[chosen])
    return tensor.rows(chosen)


def less_one(norm: Tensor) -> Tensor:
    """Recovers the weight w of a norm that multiplies by 1 + w, for which the converter stores the sum."""
    return FloatTensor.of(norm.name, norm.to_float32() - np.float32(1))


def _part(read: Callable[[], Tensor], rows: slice) -> Tensor:
    return select(read(), rows)
