"""From a model's name to the recording that is packed: the model, with the drafter that the options give."""

import os

from longstride import machine
from longstride.checkpoints import Checkpoint
from longstride.errors import OptionError
from longstride.graph import packed_bytes
from longstride.loading.automatic import Chooser, say
from longstride.loading.encoder import encodes
from longstride.loading.options import EngineOptions
from longstride.loading.recording import (
    Recording,
    open_draft,
    open_model,
    open_target,
    read_target,
    record_drafter,
    record_plain,
)

_GIVE_TEMPLATE = "To chat with it, give its publisher's Jinja template to --chat-template."


def record_model(
    name: str | os.PathLike[str],
    options: EngineOptions,
    progress: bool,
    *,
    available: int | None = None,
) -> Recording:
    """Opens and records a model and its drafter. `available` is the memory that an automatic one must fit."""
    target, wanted = open_target(name, options, progress), options.wanted_drafters()
    recording = record_plain(target, options)
    if options.draft == "auto":
        available = machine.available_memory() if available is None else available
        recording = Chooser(target, recording, options, progress).choose(available)
    elif (draft := options.named_draft()) is not None and ("model" in wanted or "mtp" in wanted):
        recording = record_drafter(target, recording, open_draft(draft, target, progress), options)
    if wanted:
        _require_named_drafters(options, recording)
    _say_what_widens(recording, progress)
    if target.checkpoint.presets.has_foreign_template and not target.tokenizer.has_chat_template:
        say(progress, f"{name} has a chat template only in Ollama's own form. {_GIVE_TEMPLATE}")
    return recording


def fetch_model(name: str, options: EngineOptions) -> Checkpoint:
    """Opens a model ahead of its load. The load will find it cached, so its drafter is downloaded here."""
    checkpoint = open_model(name, options, progress=True)
    if checkpoint.downloaded and options.draft == "auto" and not encodes(checkpoint):
        target = read_target(checkpoint, options)
        Chooser(target, record_plain(target, options), options, progress=True).download()
    return checkpoint


def _say_what_widens(recording: Recording, progress: bool) -> None:
    """People choose a file by its size, so they are told before the packing if it will take more."""
    graphs = recording.graphs
    stacks = (weights for graph in graphs for op in graph.ops for weights in op.weights())
    if types := sorted({name for weights in stacks for name in weights.widened_types}):
        say(
            progress,
            f"The weights will take {machine.format_size(packed_bytes(graphs))} of memory, since some "
            f"tensors of type {', '.join(types)} cannot run as they are stored, and are widened.",
        )


def _require_named_drafters(options: EngineOptions, recording: Recording) -> None:
    named = options.drafter_choices(auto=False)
    if "mtp" in named and recording.head is None:
        raise OptionError(
            f"The drafter 'mtp' needs a multi-token-prediction head, and {recording.checkpoint.name} has "
            "none. Name a Gemma 4 assistant, or a head from `longstride train-head`, with --draft, or draft=."
        )
    if "model" in named and recording.draft is None:
        if options.draft == "auto":
            raise OptionError("The drafter 'model' needs a draft model: name one with --draft, or draft=.")
        raise OptionError(f"{options.draft} is a head or an assistant, so its drafter is 'mtp', not 'model'.")
