"""What apps show of a model in their lists: its family, its size and its settings."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from longstride.checkpoints import Checkpoint, GgufCheckpoint
from longstride.checkpoints.gguf_model.header import ARCHITECTURE
from longstride.checkpoints.ollama_model import PARAMETER_NAMES
from longstride.graph import Graph
from longstride.identity import model_files
from longstride.loading.recording import Recording
from longstride.models import text_config
from longstride.text.channels import find_reasoning_style


@dataclass(frozen=True, kw_only=True)
class About:
    family: str = "unknown"
    format: str = ""  # of its files
    quantization: str = ""
    parameters: int = 0
    width: int = 0  # of its hidden state, or of an embedder's vectors
    modified: float = 0  # in Unix time
    template: str = ""
    system: str = ""
    sampling: Mapping[str, object] = field(default_factory=dict)  # of its Modelfile, under Ollama's names
    reasons: bool = False  # whether it can think before it answers

    @classmethod
    def of(cls, checkpoint: Checkpoint, graph: Graph) -> Self:
        """Describes a model of any kind. `graph` is its recorded pass."""
        counts: Counter[str] = Counter()
        for weights in {weights for op in graph.ops for weights in op.weights()}:
            counts[weights.format.name.upper()] += math.prod(weights.shape)
        about = cls(
            family=checkpoint.config.text("model_type", "unknown"),
            format="safetensors",
            quantization=max(counts, key=counts.__getitem__),
            parameters=counts.total(),
            width=text_config(checkpoint.config).integer("hidden_size", 0),
            modified=max(path.stat().st_mtime for path in model_files(checkpoint)),
        )
        if not isinstance(checkpoint, GgufCheckpoint):
            return about
        from gguf.constants import LlamaFileType  # slow to import, and only GGUF has a use for it

        metadata = checkpoint.vocabulary.metadata
        kinds = (kind for kind in LlamaFileType if kind == metadata.get("general.file_type"))
        quantization = next((kind.name.partition("_")[2] for kind in kinds), about.quantization)
        return replace(about, family=metadata.text(ARCHITECTURE), format="gguf", quantization=quantization)

    @classmethod
    def of_writer(cls, recording: Recording) -> Self:
        """Describes a model that writes text."""
        template, presets = recording.tokenizer.template, recording.checkpoint.presets
        sampling = {PARAMETER_NAMES.get(name, name): value for name, value in presets.sampling.items()}
        return replace(
            cls.of(recording.checkpoint, recording.target.graph),
            template=template.tool_source if template else "",
            system=presets.system,
            sampling={name: value for name, value in sampling.items() if value is not None},
            reasons=bool(template and find_reasoning_style(recording.tokenizer)),
        )
