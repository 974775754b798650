"""Undoes llama.cpp's conversion of Phi-3 and Phi-4, which keeps their projections together."""

from collections.abc import Iterable

from longstride.checkpoints.gguf_model.decoder import Decoder


class Phi3(Decoder):
    layer_names = Decoder.layer_names | {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}
    unused = ("rope_factors_long.", "rope_factors_short.")

    def config(self) -> dict[str, object]:
        window = self.settings.integer("attention.sliding_window", 0, minimum=0)
        return super().config() | {"sliding_window": window or None}

    def rope(self) -> dict[str, object]:
        if "rope_factors_long.weight" not in self.stored.tensors:
            return super().rope()
        scaling = self.settings.under("rope.scaling.")
        rotated = self.settings.integer("rope.dimension_count", None)
        return self.plain_rope() | {
            "rope_type": "longrope",
            "long_factor": self.rope_divisors("rope_factors_long.weight", rotated),
            "short_factor": self.rope_divisors("rope_factors_short.weight", rotated),
            "original_max_position_embeddings": scaling.integer("original_context_length"),
            "attention_factor": scaling.number("attn_factor", None),
        }

    def fused_parts(self, layer: int, key: str, shape: tuple[int, ...]) -> Iterable[tuple[str, int]]:
        return ()
