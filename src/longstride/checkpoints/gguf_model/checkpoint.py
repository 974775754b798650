"""A GGUF model as a checkpoint. Everything comes from the file, and nothing in it runs."""

from pathlib import Path

from longstride.checkpoints.checkpoint import Checkpoint
from longstride.checkpoints.config import Config
from longstride.checkpoints.gguf_model.bert import Bert, NomicBert
from longstride.checkpoints.gguf_model.container import Container
from longstride.checkpoints.gguf_model.decoder import Decoder, Llama, Qwen3Moe
from longstride.checkpoints.gguf_model.dialect import from_ollama
from longstride.checkpoints.gguf_model.gemma import Gemma3, Gemma4, Gemma4Assistant
from longstride.checkpoints.gguf_model.gpt_oss import GptOss
from longstride.checkpoints.gguf_model.header import ARCHITECTURE
from longstride.checkpoints.gguf_model.lfm2 import Lfm2
from longstride.checkpoints.gguf_model.llama_like import Granite, Mistral3, SmolLm3
from longstride.checkpoints.gguf_model.phi3 import Phi3
from longstride.checkpoints.gguf_model.qwen35 import Qwen35
from longstride.checkpoints.gguf_model.vocabulary import Vocabulary
from longstride.checkpoints.tensor import Tensor
from longstride.errors import ModelError

_ARCHITECTURES: dict[str, type[Decoder]] = {
    "llama": Llama,
    "qwen2": Decoder,
    "qwen3": Decoder,
    "qwen3moe": Qwen3Moe,
    "qwen35": Qwen35,
    "qwen35moe": Qwen35,
    "gpt-oss": GptOss,
    "gptoss": GptOss,
    "granite": Granite,
    "lfm2": Lfm2,
    "lfm2moe": Lfm2,
    "mistral3": Mistral3,
    "phi3": Phi3,
    "smollm3": SmolLm3,
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "gemma4-assistant": Gemma4Assistant,
    "bert": Bert,
    "nomic-bert": NomicBert,
}
_SAMPLING_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


class GgufCheckpoint(Checkpoint):
    def __init__(self, name: str, path: Path) -> None:
        container = Container(path)
        from_ollama(container)
        metadata = container.metadata
        require_runnable(name, metadata)
        architecture = metadata.text(ARCHITECTURE)
        decoder = _ARCHITECTURES[architecture](container, architecture)
        pooling = {"pooling_type": metadata.get(f"{architecture}.pooling_type")}  # only embedders have one
        config = Config(decoder.config() | pooling, metadata.source)
        self.vocabulary = Vocabulary(metadata)
        self.path = path
        self.projector_path: Path | None = None  # if it was packaged with its vision encoder
        self._decoder: Decoder | None = decoder

        generation = {ours: metadata.get(f"general.sampling.{key}") for ours, key in _SAMPLING_KEYS.items()}
        generation["eos_token_id"] = self.vocabulary.stop_tokens()
        generation["suppress_tokens"] = metadata.get("tokenizer.ggml.suppress_tokens")
        generation_config = Config(generation, metadata.source)
        super().__init__(
            name, path.parent, config, generation_config, decoder.tensors(), (), [container.stamps]
        )

    def tensor(self, name: str, shape: tuple[int, ...] | None = None) -> Tensor:
        if name not in self and self._decoder and (stored := self._decoder.stored_name(name)):
            raise ModelError(f"{self.name} has no tensor '{stored}', which its settings imply.")
        return super().tensor(name, shape)

    def close(self) -> None:
        super().close()
        self._decoder = None


def require_runnable(name: str, metadata: Config) -> None:
    """Refuses an unsupported architecture. A file's first bytes are enough, which spares its download."""
    architecture = metadata.text(ARCHITECTURE)
    if architecture not in _ARCHITECTURES:
        raise ModelError(
            f"{name} has the GGUF architecture {architecture!r:.80}, which is not supported. "
            f"Longstride runs {', '.join(_ARCHITECTURES)}."
        )
    if metadata.get(f"{architecture}.expert_count") and not _ARCHITECTURES[architecture].may_have_experts:
        raise ModelError(f"{name} is a mixture of experts, which is not supported for '{architecture}'.")
    # These files have a supported architecture's tensors, and would load and give nonsense.
    if (kind := metadata.text("general.type", "model")) != "model":
        raise ModelError(f"{name} is a GGUF {kind!r:.80}, not a model. Use a whole model.")
    if _ARCHITECTURES[architecture].causal and not metadata.flag(f"{architecture}.attention.causal", True):
        raise ModelError(f"{name} is an encoder, which is not supported for '{architecture}'.")
    if "prism.hadamard.version" in metadata:
        raise ModelError(f"{name} has Hadamard-rotated weights, which are not supported. Use another file.")
