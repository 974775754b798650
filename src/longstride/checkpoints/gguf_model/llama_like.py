"""The architectures that llama.cpp converts as it does Llama, with a few more settings."""

import math

from longstride.checkpoints.gguf_model.decoder import Llama


class Mistral3(Llama):
    def config(self) -> dict[str, object]:
        # Each of Ollama's names stands in for a missing one of llama.cpp's.
        def number(key: str, ollamas: str) -> float | None:
            return self.settings.number(key, self.settings.number(ollamas, None, minimum=0), minimum=0)

        rope = self.rope() | {
            "beta_fast": number("rope.scaling.yarn_beta_fast", "rope.scaling.beta_fast"),
            "beta_slow": number("rope.scaling.yarn_beta_slow", "rope.scaling.beta_slow"),
            "mscale": 1.0,  # which GGUF does not store
            "mscale_all_dim": number("rope.scaling.yarn_log_multiplier", "rope.scaling.mscale_all_dim"),
            "llama_4_scaling_beta": number("attention.temperature_scale", "rope.scaling_beta"),
        }
        return super().config() | {"model_type": "ministral3", "rope_parameters": rope}


class Granite(Llama):
    def config(self) -> dict[str, object]:
        def multiplier(key: str) -> float | None:
            return self.settings.number(key, 0, minimum=0) or None

        rotates = self.settings.flag("rope.scaling.finetuned", True)  # the converter's switch for RoPE
        return super().config() | {
            "model_type": "granite",
            "intermediate_size": self.inputs_of("ffn_down.weight"),
            "attention_multiplier": multiplier("attention.scale") or 1 / math.sqrt(self.head_size),
            "embedding_multiplier": multiplier("embedding_scale"),
            "residual_multiplier": multiplier("residual_scale"),
            "logits_scaling": multiplier("logit_scale"),
            "position_embedding_type": "rope" if rotates else "nope",
        }


class SmolLm3(Llama):
    def config(self) -> dict[str, object]:
        key = "attention.rope_pattern"
        rotates = list(map(int, self.layer_flags(key))) if key in self.settings else None
        return super().config() | {"model_type": "smollm3", "no_rope_layers": rotates}
