"""Opens a model and its drafters, and records their passes. All is checked and sized before any is packed."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from longstride.checkpoints import Checkpoint, Config, open_checkpoint
from longstride.errors import ModelError, OptionError
from longstride.graph import Graph, Weights
from longstride.loading.options import EngineOptions
from longstride.models import (
    Decoder,
    Head,
    built_in_head,
    is_assistant,
    is_trained_head,
    read_architecture,
    read_assistant,
    record,
    trained_head,
)
from longstride.text import Tokenizer


@dataclass(frozen=True)
class Pass:
    graph: Graph
    max_positions: int


@dataclass(frozen=True)
class Target:
    """A model that has been opened, and not yet recorded."""

    checkpoint: Checkpoint
    architecture: Decoder
    weights: Weights
    tokenizer: Tokenizer


@dataclass(frozen=True)
class Recording:
    checkpoint: Checkpoint
    tokenizer: Tokenizer
    target: Pass
    draft: Pass | None
    head: Pass | None


def open_target(name: str | os.PathLike[str], options: EngineOptions, progress: bool) -> Target:
    checkpoint = open_checkpoint(name, progress=progress, check_config=read_architecture)
    architecture, weights = read_architecture(checkpoint.config), Weights(checkpoint, options.weight_format())
    return Target(checkpoint, architecture, weights, Tokenizer.from_checkpoint(checkpoint))


def record_model(name: str | os.PathLike[str], options: EngineOptions, progress: bool) -> Recording:
    wanted = options.drafter_choices() if options.speculates() else []
    target = open_target(name, options, progress)
    head = built_in_head(target.architecture, target.weights) if "mtp" in wanted else None
    head_weights, draft = target.weights, None
    if options.draft is not None and ("model" in wanted or "mtp" in wanted):
        other = _open_draft(options.draft, target, progress)
        if not (is_assistant(other.config) or is_trained_head(other.config)):
            draft = _record_draft(other, target) if "model" in wanted else None
        elif "mtp" in wanted:
            # A draft is never cut to 4 bits: a small model would lose 15% of its tokens a step, to save 6%.
            head_weights = Weights(other, options.weight_format() if options.weights == "bf16" else None)
            head = (
                read_assistant(other.config, other.name, target.architecture, target.weights)
                if is_assistant(other.config)
                else trained_head.read(other.config, head_weights, target.architecture, target.weights)
            )
    if options.speculates():
        _require_named_drafters(options, target.checkpoint.name, head, draft)
    return record_passes(target, head, head_weights, draft)


def record_passes(
    target: Target,
    head: Head | None,
    head_weights: Weights,
    draft: Pass | None = None,
    outputs: Sequence[str] = (),
) -> Recording:
    graph, positions = Graph(target.weights), target.architecture.max_positions
    record(target.architecture, graph, head, outputs)
    own, beside = Pass(graph, positions), None
    if head is not None:
        graph = Graph(head_weights, beside=graph)
        graph.outputs["logits"] = head.logits(graph)
        beside = Pass(graph, positions)
        head_weights.require_all_read()
    return Recording(target.checkpoint, target.tokenizer, own, draft, beside)


def _open_draft(draft: str | os.PathLike[str], target: Target, progress: bool) -> Checkpoint:
    name = os.fspath(draft)

    def check(config: Config) -> None:
        if is_assistant(config):
            read_assistant(config, name, target.architecture, target.weights)
        elif is_trained_head(config):
            trained_head.check(config, name, target.weights)
        else:
            read_architecture(config)

    try:
        return open_checkpoint(draft, progress=progress, check_config=check)
    except ModelError:
        if os.path.isdir(Path(name, trained_head.UNFINISHED)):  # noqa: PTH112 (which raises on a long name)
            raise ModelError(
                f"{name} holds no head yet: its training has not ended. Run the same train-head again."
            ) from None
        raise


def _record_draft(checkpoint: Checkpoint, target: Target) -> Pass:
    """Records a draft model. Its padding and added tokens may differ from the target's, as in one family."""
    architecture, graph = read_architecture(checkpoint.config), Graph(Weights(checkpoint, None))
    record(architecture, graph)
    ours, theirs = target.tokenizer.base_vocabulary(), Tokenizer.from_checkpoint(checkpoint).base_vocabulary()
    if ours != theirs:
        differing = sum(theirs.get(text) != token for text, token in ours.items())
        raise ModelError(
            f"{checkpoint.name} cannot draft for {target.checkpoint.name}: its vocabulary has "
            f"{len(theirs)} tokens and the model's has {len(ours)}, of which {differing} differ. "
            "Use a smaller model of the same family."
        )
    return Pass(graph, architecture.max_positions)


def _require_named_drafters(
    options: EngineOptions, model: str, head: Head | None, draft: Pass | None
) -> None:
    named = options.drafter_choices(auto=False)
    if "mtp" in named and head is None:
        raise OptionError(
            f"The drafter 'mtp' needs a multi-token-prediction head, and {model} has none. "
            "Name a Gemma 4 assistant, or a head from `longstride train-head`, with --draft, or draft=."
        )
    if "model" in named and draft is None:
        raise OptionError(f"{options.draft} is a head or an assistant, so its drafter is 'mtp', not 'model'.")
