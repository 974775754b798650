"""Loads an embedder or a reranker. All is checked and sized before any weights are packed."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from longstride import _native, machine
from longstride.checkpoints import Checkpoint, GgufCheckpoint, Tensor, layout
from longstride.checkpoints.pipeline import Pipeline, has_pipeline, read_pipeline
from longstride.checkpoints.safetensors_file import SafetensorsFile
from longstride.errors import ModelError, OptionError
from longstride.graph import EncoderGraph, Program
from longstride.graph.smoothing import SmoothedWeights
from longstride.loading.memo import remembered
from longstride.loading.options import EngineOptions
from longstride.models import Decoder, Encoder, is_encoder, qwen3_reranker, read_encoder
from longstride.models.pooling import record_score, record_vector
from longstride.text.encoder_inputs import EncoderTokenizer, Frame

Task = Literal["embedding", "rerank"]

# An input runs in one pass, whose memory grows with its tokens and whose time grows with their square.
DEFAULT_CONTEXT = 8192
_MAX_CONTEXT = 1 << 15
# A pass of this many rows keeps its activations in the processor's caches, and every thread busy.
_PASS_ROWS, _ROWS_FOR_EACH_THREAD, _MAX_PASS_ROWS = 512, 64, 2048
_BASE_PREFIX = re.compile(r"^(?:bert|roberta|mpnet|nomic_bert)\.")
_OLD_SUFFIXES = {"gamma": "weight", "beta": "bias"}
_TRAINING_HEADS = ("pooler.", "cls.", "lm_head.")


class EncoderError(ModelError):
    """A model that was opened to generate text is an embedder or a reranker, and can be loaded as one."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(
            f"{checkpoint.name} is an embedding model or a reranker, which cannot generate text. "
            "Use llm.embed, llm.rerank, `longstride serve` or `longstride batch`, with no --replicas.",
            code="not_generative",
        )
        self.checkpoint = checkpoint

    def __reduce__(self) -> tuple[type[ModelError], tuple[object, ...]]:
        """Leaves the open files behind when it crosses to another process."""
        return ModelError, (str(self), None, self.code)


@dataclass(frozen=True)
class EncoderRecording:
    """An embedder or a reranker that has been checked and recorded, and not yet packed."""

    checkpoint: Checkpoint
    task: Task
    architecture: Encoder | Decoder
    pipeline: Pipeline
    tokenizer: EncoderTokenizer
    frame: Frame
    graph: EncoderGraph
    context: int  # the most tokens in an input, its frame included
    context_advice: str  # for errors: how to get a longer one, if the model has more
    pass_rows: int  # that a pass holds, unless one input is longer

    @property
    def max_rows(self) -> int:
        return max(self.context, self.pass_rows)

    @property
    def memory_bytes(self) -> int:
        return self.graph.memory_bytes(self.max_rows)

    def pack(self, runtime: _native.Runtime, check: Callable[[], None]) -> Program:
        """Makes the program. `check` is called for each block of weights, and raises to give up."""
        try:
            program = Program(self.graph, runtime, pages=0, max_rows=self.max_rows, advance=lambda _: check())
        except MemoryError as error:
            size = machine.format_size(self.memory_bytes)
            raise OptionError(f"Not enough memory: the system refused the model's {size}.") from error
        self.checkpoint.require_unchanged()
        return program


def encodes(checkpoint: Checkpoint) -> bool:
    """Whether this is an embedder or a reranker. For a decoder, only the files beside it say so."""
    return is_encoder(checkpoint.config) or has_pipeline(checkpoint) or qwen3_reranker.is_named(checkpoint)


def record_encoder(checkpoint: Checkpoint, options: EngineOptions, available: int) -> EncoderRecording:
    """Checks and records a model, which must fit in the `available` bytes."""
    if checkpoint.adapter or options.adapter_sources():
        raise ModelError(
            f"{checkpoint.name} is an embedding model or a reranker, and those take no adapter. "
            "Merge the adapter into the weights, with PEFT's merge_and_unload."
        )
    architecture, pipeline = read_encoder(checkpoint.config), read_pipeline(checkpoint)
    tokenizer = remembered(
        "encoder tokenizer",
        (checkpoint.stamps, pipeline.lowercases),
        lambda: EncoderTokenizer(checkpoint, lowercases=pipeline.lowercases),
    )
    if tokenizer.size > architecture.vocabulary:
        raise ModelError(
            f"{checkpoint.name} has {tokenizer.size} tokens, but embeddings for {architecture.vocabulary}."
        )
    task = _task(checkpoint, pipeline)
    if task == "rerank" and isinstance(architecture, Decoder):
        answers = qwen3_reranker.answer_tokens(
            checkpoint, pipeline, tokenizer.token_id, tokenizer.chat_template
        )
        pipeline = replace(pipeline, answer_tokens=answers)
        frame = tokenizer.chat_frame(qwen3_reranker.OPENING, qwen3_reranker.ENDING)
    else:
        frame = tokenizer.frame(pair=task == "rerank")
    if isinstance(checkpoint, GgufCheckpoint) and isinstance(architecture, Decoder) and not frame.after:
        # Qwen3-Embedding pools at this token, which its first GGUF files leave to the caller.
        frame = replace(frame, after=next(tokenizer.encode(["<|endoftext|>"])))

    weights = SmoothedWeights(_renamed(checkpoint, architecture, pipeline), options.weight_format())
    graph = EncoderGraph(weights, causal=isinstance(architecture, Decoder) and not architecture.two_way)
    graph.outputs["result"] = (record_score if task == "rerank" else record_vector)(
        graph, architecture, pipeline
    )
    weights.ignore(*_TRAINING_HEADS)
    weights.require_all_read()

    limit = min(pipeline.max_tokens, architecture.max_positions, _MAX_CONTEXT)
    context = min(limit, int(options.context or DEFAULT_CONTEXT))
    if context < len(frame) + 2:
        raise OptionError(
            f"A context of {context} leaves no room beside the model's {len(frame)} own tokens."
        )
    advice = f" With --context, or context=, the model takes up to {limit}." if context < limit else ""
    threads = int(options.threads or machine.usable_threads())
    rows = min(max(_PASS_ROWS, _ROWS_FOR_EACH_THREAD * threads), _MAX_PASS_ROWS)
    model = EncoderRecording(
        checkpoint, task, architecture, pipeline, tokenizer, frame, graph, context, advice, rows
    )
    if model.memory_bytes > available:
        raise OptionError(
            f"Not enough memory: {checkpoint.name} needs {machine.format_size(model.memory_bytes)}, and "
            f"{machine.format_size(available)} is available. Try a shorter context."
        )
    return model


def _task(checkpoint: Checkpoint, pipeline: Pipeline) -> Task:
    config = checkpoint.config
    if pipeline.pooling:
        return "rerank" if pipeline.is_cross_encoder else "embedding"
    if any(name.endswith("ForSequenceClassification") for name in config.texts("architectures") or ()):
        # transformers leaves the labels out of a config that has the usual two.
        if (labels := len(config.section("id2label")) or config.integer("num_labels", 2)) != 1:
            raise ModelError(f"{checkpoint.name} is a classifier with {labels} labels. A reranker has one.")
        return "rerank"
    # A decoder with no pooling can only be asked for a judgement.
    return "embedding" if is_encoder(config) else "rerank"


def _renamed(checkpoint: Checkpoint, architecture: Encoder | Decoder, pipeline: Pipeline) -> Checkpoint:
    """Gives the tensors the names that the architecture reads, and adds those of the Dense stages."""

    def rename(name: str) -> str:
        if isinstance(architecture, Decoder):
            return name if name.startswith(("model.", "lm_head.")) else f"model.{name}"
        stem, _, suffix = _BASE_PREFIX.sub("", name).rpartition(".")
        return f"{stem}.{_OLD_SUFFIXES.get(suffix, suffix)}"

    tensors: dict[str, Callable[[], Tensor]] = {
        rename(name): partial(checkpoint.tensor, name) for name in checkpoint.tensor_names
    }
    for dense in pipeline.dense:
        file = SafetensorsFile(checkpoint.folder / dense.path / layout.WEIGHTS)
        tensors |= {f"{dense.path}.{name}": partial(file.tensor, name) for name in file.tensor_names}
    return Checkpoint(
        checkpoint.name, checkpoint.folder, checkpoint.config, checkpoint.generation_config, tensors
    )
