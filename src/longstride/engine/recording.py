"""Opens a model and its drafters, and records their passes. All is checked and sized before any is packed."""

import os
from dataclasses import dataclass

from longstride.checkpoints import Checkpoint, Config, open_checkpoint
from longstride.engine.options import EngineOptions
from longstride.errors import ModelError, OptionError
from longstride.graph import Graph, Value, Weights
from longstride.models import Head, built_in_head, is_assistant, read_architecture, read_assistant, record
from longstride.text import Tokenizer


@dataclass(frozen=True)
class Pass:
    graph: Graph
    logits: Value
    max_positions: int


@dataclass(frozen=True)
class Recording:
    checkpoint: Checkpoint
    tokenizer: Tokenizer
    target: Pass
    draft: Pass | None
    head: Pass | None


def record_model(name: str | os.PathLike[str], options: EngineOptions, progress: bool) -> Recording:
    wanted = options.drafter_choices() if options.speculates() else []
    checkpoint = open_checkpoint(name, progress=progress, check_config=read_architecture)
    architecture, weights = read_architecture(checkpoint.config), Weights(checkpoint, options.weight_format())
    tokenizer = Tokenizer.from_checkpoint(checkpoint)
    # A draft is never cut to 4 bits: a small model would lose 15% of its tokens a step, to save 6% of it.
    draft_format = options.weight_format() if options.weights == "bf16" else None

    def check_draft(config: Config) -> None:
        if is_assistant(config):
            read_assistant(config, os.fspath(options.draft or ""), architecture, weights)
        else:
            read_architecture(config)

    head: Head | None = built_in_head(architecture, weights) if "mtp" in wanted else None
    head_weights, draft = weights, None
    if options.draft is not None and ("model" in wanted or "mtp" in wanted):
        other = open_checkpoint(options.draft, progress=progress, check_config=check_draft)
        if is_assistant(other.config) and "mtp" in wanted:
            head, head_weights = (
                read_assistant(other.config, other.name, architecture, weights),
                Weights(other, draft_format),
            )
        elif not is_assistant(other.config) and "model" in wanted:
            draft = _record_draft(other, checkpoint.name, tokenizer)
    if options.speculates():
        _require_named_drafters(options, checkpoint.name, head, draft)

    graph = Graph(weights)
    target = Pass(graph, record(architecture, graph, head), architecture.max_positions)
    if head is None:
        return Recording(checkpoint, tokenizer, target, draft, None)
    graph = Graph(head_weights, beside=graph)
    logits = head.logits(graph)
    head_weights.require_all_read()
    return Recording(checkpoint, tokenizer, target, draft, Pass(graph, logits, target.max_positions))


def _record_draft(checkpoint: Checkpoint, target: str, tokenizer: Tokenizer) -> Pass:
    """Padding and added tokens may differ from the target's, as they do within one family."""
    architecture, graph = read_architecture(checkpoint.config), Graph(Weights(checkpoint, None))
    logits = record(architecture, graph)
    ours, theirs = tokenizer.base_vocabulary(), Tokenizer.from_checkpoint(checkpoint).base_vocabulary()
    if ours != theirs:
        differing = sum(theirs.get(text) != token for text, token in ours.items())
        raise ModelError(
            f"{checkpoint.name} cannot draft for {target}: its vocabulary has "
            f"{len(theirs)} tokens and the model's has {len(ours)}, of which {differing} differ. "
            "Use a smaller model of the same family."
        )
    return Pass(graph, logits, architecture.max_positions)


def _require_named_drafters(
    options: EngineOptions, model: str, head: Head | None, draft: Pass | None
) -> None:
    named = options.drafter_choices(auto=False)
    if "mtp" in named and head is None:
        raise OptionError(
            f"The drafter 'mtp' needs a multi-token-prediction head, and {model} has none. "
            "For Gemma 4, name its assistant with --draft, or draft=."
        )
    if "model" in named and draft is None:
        raise OptionError(f"{options.draft} is an assistant, so its drafter is 'mtp', not 'model'.")
