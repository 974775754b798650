"""Undoes llama.cpp's conversion of BERT and nomic-bert. It stores XLM-R as BERT, with positions from 0."""

from collections.abc import Iterable
from typing import ClassVar

from longstride.checkpoints.gguf_model.decoder import Decoder
from longstride.checkpoints.tensor import FloatTensor, Tensor

_EMBEDDINGS = {"token_embd": "embeddings.word_embeddings", "token_types": "embeddings.token_type_embeddings"}


class Bert(Decoder):
    causal = False
    names: ClassVar = _EMBEDDINGS | {
        "position_embd": "embeddings.position_embeddings",
        "token_embd_norm": "embeddings.LayerNorm",
        "cls": "classifier.dense",
        "cls.output": "classifier.out_proj",
    }
    layer_names: ClassVar = {
        "attn_q": "attention.self.query",
        "attn_k": "attention.self.key",
        "attn_v": "attention.self.value",
        "attn_output": "attention.output.dense",
        "attn_output_norm": "attention.output.LayerNorm",
        "ffn_up": "intermediate.dense",
        "ffn_down": "output.dense",
        "layer_output_norm": "output.LayerNorm",
    }

    def config(self) -> dict[str, object]:
        shapes = self.stored.shapes
        if "token_embd.weight" not in shapes:
            raise self.error("it has no tensor 'token_embd.weight'")
        if (scores := "cls.output.weight" in shapes) and "cls.weight" not in shapes:
            raise self.error("its conversion dropped the reranker's pooler. Use the safetensors model")
        return {
            "model_type": self.architecture.replace("-", "_"),
            "architectures": ["BertForSequenceClassification"] if scores else None,
            "num_labels": _as_matrix(shapes.get("cls.output.weight", (1, 0)))[0],
            "vocab_size": shapes["token_embd.weight"][0],
            "type_vocab_size": _as_matrix(shapes.get("token_types.weight", (0, 0)))[0],
            "hidden_size": self.hidden,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "intermediate_size": self.settings.integer("feed_forward_length"),
            "max_position_embeddings": self.settings.integer("context_length"),
            "layer_norm_eps": self.settings.number("attention.layer_norm_epsilon"),
        }

    def layer_prefix(self, layer: int) -> str:
        return f"encoder.layer.{layer}."

    def restore(self, stem: str, tensor: Tensor) -> Tensor:
        if stem in ("token_types", "cls.output") and tensor.shape == (self.hidden,):
            return FloatTensor.of(tensor.name, tensor.to_float32()[None])
        return tensor


class NomicBert(Bert):
    names: ClassVar = _EMBEDDINGS | {"token_embd_norm": "emb_ln"}
    layer_names: ClassVar = {
        "attn_qkv": "attn.Wqkv",
        "attn_output": "attn.out_proj",
        "attn_output_norm": "norm1",
        "ffn_up": "mlp.fc11",
        "ffn_gate": "mlp.fc12",
        "ffn_down": "mlp.fc2",
        "layer_output_norm": "norm2",
    }

    def config(self) -> dict[str, object]:
        return super().config() | {"rotary_emb_base": self.settings.number("rope.freq_base", 1000.0)}

    def layer_prefix(self, layer: int) -> str:
        return f"encoder.layers.{layer}."

    def fused_parts(self, layer: int, key: str, shape: tuple[int, ...]) -> Iterable[tuple[str, int]]:
        return ()


def _as_matrix(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The converter stores a matrix of one row as a vector."""
    return (1, *shape) if len(shape) == 1 else shape
