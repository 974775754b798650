"""Opens a model and its drafters, and records their passes. All is checked and sized before any is packed."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from longstride.checkpoints import Checkpoint, Config, open_checkpoint
from longstride.checkpoints.checkpoint import read_config
from longstride.engine.scheduler import Limits
from longstride.errors import ModelError, OptionError
from longstride.graph import Graph, Weights, packed_bytes
from longstride.graph.adapters import FittedAdapter
from longstride.graph.cache_formats import choose_formats
from longstride.graph.recorder import PICTURES
from longstride.loading.adapters import (
    Adapters,
    base_of,
    fit_adapters,
    open_adapted,
    open_adapters,
    require_own_base,
    warn_of_own_templates,
)
from longstride.loading.budget import Budget, Footprint
from longstride.loading.encoder import EncoderError, encodes
from longstride.loading.memo import remembered
from longstride.loading.options import EngineOptions
from longstride.loading.vision import NoVision, VisionRecording, find_vision
from longstride.models import (
    Decoder,
    Head,
    built_in_head,
    is_assistant,
    is_encoder,
    is_trained_head,
    read_architecture,
    read_assistant,
    record,
    require_supported,
    trained_head,
)
from longstride.text import Tokenizer
from longstride.text.files import read_folder
from longstride.text.gguf_tokenizer import require_known_tokenizer


@dataclass(frozen=True)
class Pass:
    graph: Graph
    max_positions: int
    adapters: Mapping[str | None, FittedAdapter] = field(default_factory=dict)


@dataclass(frozen=True)
class Target:
    """A model that has been opened, and not yet recorded."""

    checkpoint: Checkpoint
    architecture: Decoder
    weights: Weights
    tokenizer: Tokenizer
    adapters: Adapters = field(default_factory=dict)
    vision: VisionRecording | NoVision = field(default_factory=NoVision)


@dataclass(frozen=True)
class Recording:
    checkpoint: Checkpoint
    tokenizer: Tokenizer
    target: Pass
    draft: Pass | None
    head: Pass | None
    drafter: str | None = None  # the name of a draft model or head from outside the checkpoint
    fitted: Budget | None = None  # the budget on which `--draft auto` chose it
    vision: VisionRecording | NoVision = field(default_factory=NoVision)

    @property
    def is_automatic(self) -> bool:
        return self.fitted is not None

    @property
    def graphs(self) -> list[Graph]:
        return [part.graph for part in (self.target, self.draft, self.head) if part]

    @property
    def limits(self) -> Limits:
        return Limits.for_sparsity(self.target.graph.sparsity)

    def footprint(self, options: EngineOptions) -> Footprint:
        """Gives each cache layer its format, and returns the sizes that follow."""
        cached = [part.graph for part in (self.target, self.draft) if part]
        for graph in cached:
            choose_formats(graph, options.kv_format())
        return Footprint(
            weight_bytes=packed_bytes(self.graphs)
            + sum(one.packed_bytes for one in set(self.target.adapters.values())),
            page_bytes=sum(graph.page_bytes for graph in cached),
            window_page_bytes=sum(graph.window_page_bytes for graph in cached),
            most_window_pages=max(
                graph.layout.most_window_pages(self.limits.rows + self.vision.extra_rows) for graph in cached
            ),
            state_bytes=sum(graph.state_bytes for graph in cached),
            picture_bytes=self.vision.memory_bytes,
        )


def open_model(name: str | os.PathLike[str], options: EngineOptions, progress: bool) -> Checkpoint:
    """Opens a model's files. One that cannot be run is refused before its weights are downloaded."""

    def open_whole(model: str | os.PathLike[str], revision: str | None) -> Checkpoint:
        return open_checkpoint(
            model,
            revision=revision,
            progress=progress,
            pictures=options.mmproj == "auto",
            check_config=require_supported,
            check_tokenizer=lambda source: _early_tokenizer(os.fspath(model), source),
        )

    return open_adapted(name, options.revision, progress, open_whole)


def read_generator(checkpoint: Checkpoint) -> Decoder:
    """Reads the architecture of a model that generates text. For any other it raises EncoderError."""
    if encodes(checkpoint):
        raise EncoderError(checkpoint)
    return read_architecture(checkpoint.config)


def read_target(checkpoint: Checkpoint, options: EngineOptions) -> Target:
    architecture, weights = read_generator(checkpoint), Weights(checkpoint, options.weight_format())
    tuned = checkpoint.adapter and checkpoint.adapter.stamps
    tokenizer = remembered(
        "tokenizer",
        (checkpoint.stamps, tuned, options.chat_template, checkpoint.presets.fallback_template),
        lambda: Tokenizer.from_checkpoint(checkpoint, options.chat_template),
    )
    return Target(checkpoint, architecture, weights, tokenizer)


def open_target(name: str | os.PathLike[str], options: EngineOptions, progress: bool) -> Target:
    """Opens a model with its adapters. Those come first, since they are small and may be refused."""
    adapters = dict(open_adapters(options, progress))
    checkpoint = open_model(name, options, progress)
    for adapter in adapters.values():
        require_own_base(adapter, base_of(checkpoint.adapter) if checkpoint.adapter else name)
    if (
        checkpoint.adapter
        and adapters.setdefault(None, checkpoint.adapter).digest != checkpoint.adapter.digest
    ):
        raise OptionError(
            f"{checkpoint.name} has an adapter of its own. Give the other a name: --lora NAME=PATH."
        )
    checkpoint.adapter = checkpoint.adapter or adapters.get(None)  # so it brings its tokenizer and template
    target = read_target(checkpoint, options)
    if not options.chat_template:
        warn_of_own_templates(adapters, target.tokenizer)
    vision = find_vision(checkpoint, target.architecture, target.tokenizer, options)
    return replace(target, adapters=adapters, vision=vision)


def record_plain(target: Target, options: EngineOptions) -> Recording:
    """Records the model with no drafter but the head in its own checkpoint."""
    head = built_in_head(target.architecture, target.weights) if "mtp" in options.wanted_drafters() else None
    return record_passes(target, head, target.weights)


def record_drafter(target: Target, plain: Recording, other: Checkpoint, options: EngineOptions) -> Recording:
    """Adds a draft model to the plain recording, or records the model anew with another head."""
    wanted = options.wanted_drafters()
    if not _is_head(other.config):
        return (
            replace(plain, draft=_record_draft(other, target), drafter=other.name)
            if "model" in wanted
            else plain
        )
    if "mtp" not in wanted:
        return plain
    # A draft is never cut to 4 bits: a small model would lose 15% of its tokens a step, to save 6%.
    head_weights = Weights(other, options.weight_format() if options.weights == "bf16" else None)
    head = (
        read_assistant(other.config, other.name, target.architecture, target.weights)
        if is_assistant(other.config)
        else trained_head.read(other.config, head_weights, target.architecture, target.weights)
    )
    return replace(record_passes(target, head, head_weights), drafter=other.name)


def record_passes(
    target: Target,
    head: Head | None,
    head_weights: Weights,
    outputs: Sequence[str] = (),
) -> Recording:
    graph, positions = Graph(target.weights), target.architecture.max_positions
    if isinstance(target.vision, VisionRecording):
        graph.input(PICTURES, target.architecture.hidden)
    record(target.architecture, graph, head, outputs)
    own, beside = Pass(graph, positions, fit_adapters(target.adapters, graph)), None
    if head is not None:
        graph = Graph(head_weights, beside=graph)
        graph.outputs["logits"] = head.logits(graph)
        beside = Pass(graph, positions)
        head_weights.require_all_read()
    return Recording(target.checkpoint, target.tokenizer, own, None, beside, vision=target.vision)


def open_draft(draft: str | os.PathLike[str], target: Target, progress: bool) -> Checkpoint:
    name = os.fspath(draft)

    def check(config: Config) -> None:
        if is_assistant(config):
            read_assistant(config, name, target.architecture, target.weights)
        elif is_trained_head(config):
            trained_head.check(config, name, target.weights)
        else:
            read_architecture(config)

    def check_tokenizer(source: Path | Config) -> None:
        if isinstance(source, Path) and _is_head(read_config(source)):
            return  # it uses the model's
        if tokenizer := _early_tokenizer(name, source):
            _require_same_vocabulary(name, tokenizer, target)

    try:
        return open_checkpoint(
            draft, progress=progress, pictures=False, check_config=check, check_tokenizer=check_tokenizer
        )
    except ModelError:
        if os.path.isdir(Path(name, trained_head.UNFINISHED)):  # noqa: PTH112 (which raises on a long name)
            raise ModelError(
                f"{name} holds no head yet: its training has not ended. Run the same train-head again."
            ) from None
        raise


def _is_head(config: Config) -> bool:
    return is_assistant(config) or is_trained_head(config)


def _early_tokenizer(name: str, source: Path | Config) -> Tokenizer | None:
    """Reads the tokenizer of a model that has no weights yet. A GGUF file's start only names its kind."""
    if isinstance(source, Config):
        require_known_tokenizer(source)
        return None
    try:
        if is_encoder(read_config(source)):  # it turns no tokens into text, so any kind of tokenizer will do
            read_folder(source)
            return None
        return Tokenizer.from_folder(source)
    except ModelError as error:
        raise ModelError(f"{name} cannot be run, so its weights were not downloaded. {error}") from error


def _record_draft(checkpoint: Checkpoint, target: Target) -> Pass:
    architecture, graph = read_architecture(checkpoint.config), Graph(Weights(checkpoint, None))
    record(architecture, graph)
    remembered(
        "draft vocabulary",
        (checkpoint.stamps, target.checkpoint.stamps),
        lambda: _require_same_vocabulary(checkpoint.name, Tokenizer.from_checkpoint(checkpoint), target),
    )
    return Pass(graph, architecture.max_positions)


def _require_same_vocabulary(name: str, tokenizer: Tokenizer, target: Target) -> None:
    """Refuses a draft model with other tokens. Its padding and added tokens may differ, as in one family."""
    ours, theirs = target.tokenizer.base_vocabulary(), tokenizer.base_vocabulary()
    if ours != theirs:
        differing = sum(theirs.get(text) != token for text, token in ours.items())
        raise ModelError(
            f"{name} cannot draft for {target.checkpoint.name}: its vocabulary has "
            f"{len(theirs)} tokens and the model's has {len(ours)}, of which {differing} differ. "
            "Use a smaller model of the same family."
        )
