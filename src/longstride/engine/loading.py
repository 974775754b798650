"""From a model's name to a program, a tokenizer and an engine."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from longstride import _native, machine
from longstride.checkpoints import Checkpoint, open_checkpoint
from longstride.drafters import (
    CallableDrafter,
    Drafter,
    GrammarDrafter,
    LookupDrafter,
    ModelDrafter,
    PredictionDrafter,
    RecycleDrafter,
)
from longstride.engine import budget
from longstride.engine.costs import StepCosts
from longstride.engine.model import DraftModel, Model
from longstride.engine.options import EngineOptions
from longstride.engine.planner import Planner
from longstride.engine.scheduler import Limits
from longstride.engine.speculator import Speculator
from longstride.engine.step import Engine
from longstride.errors import ModelError, OptionError
from longstride.graph import Graph, Program, Value
from longstride.models import read_architecture, record
from longstride.sampling import SamplingDefaults
from longstride.sampling.grammar import GrammarCompiler
from longstride.text import Tokenizer
from longstride.text.reasoning import ReasoningStyle


@dataclass(frozen=True)
class _Recorded:
    """A checkpoint that has been checked and sized, but not yet packed."""

    checkpoint: Checkpoint
    tokenizer: Tokenizer
    graph: Graph
    logits: Value
    max_positions: int

    def sampling_defaults(self) -> SamplingDefaults:
        generation, config = self.checkpoint.generation_config, self.checkpoint.config
        eos_tokens = generation.integers("eos_token_id") or config.integers("eos_token_id")
        if self.tokenizer.eos_token_id is not None:
            eos_tokens.append(self.tokenizer.eos_token_id)
        return SamplingDefaults.read(generation, eos_tokens, self.logits.width)


def load_model(
    name: str | os.PathLike[str],
    options: EngineOptions,
    *,
    max_rows: int = Limits().rows,
    progress: bool = True,
) -> Model:
    target = _record(name, options.weight_format(), progress)
    defaults, parts = target.sampling_defaults(), [target]
    if options.draft is not None and options.speculates() and "model" in options.drafter_choices():
        # Never cut to 4 bits: a small model would lose 15% of its tokens a step, to save 6% of the step.
        parts.append(_record(options.draft, None, progress))
        _check_vocabularies(*parts)

    weight_bytes = sum(part.graph.weight_bytes for part in parts)
    fitted = budget.fit(
        options,
        weight_bytes=weight_bytes,
        page_bytes=sum(part.graph.page_bytes for part in parts),
        max_positions=target.max_positions,
        available=machine.available_memory(),
    )
    try:
        with _progress_bar(weight_bytes, shown=progress and sys.stderr.isatty()) as advance:
            runtime = options.make_runtime()
            program, *drafts = [
                Program(
                    part.graph, part.logits, runtime, pages=fitted.pages, max_rows=max_rows, advance=advance
                )
                for part in parts
            ]
    except MemoryError as error:
        raise OptionError(
            f"Not enough memory: the system refused room for {machine.format_size(weight_bytes)} of weights "
            "and the cache. Try weights q4, or less cache memory."
        ) from error
    return Model(
        target.checkpoint.name,
        program,
        target.tokenizer,
        defaults,
        fitted.context,
        fitted.advice,
        GrammarCompiler(target.tokenizer, program.vocabulary, defaults.eos_tokens),
        ReasoningStyle.find(target.tokenizer),
        DraftModel(drafts[0], parts[1].max_positions) if drafts else None,
    )


def make_engine(model: Model, options: EngineOptions) -> Engine:
    if not options.speculates():
        return Engine(model.program, None, Limits())
    return Engine(model.program, make_speculator(model, options, StepCosts.measure(model.program)), Limits())


def make_speculator(model: Model, options: EngineOptions, costs: StepCosts) -> Speculator:
    return Speculator(
        _make_drafters(model, options), Planner(costs), int(options.max_draft or Limits().draft_nodes)
    )


def _record(name: str | os.PathLike[str], weight_format: _native.Format | None, progress: bool) -> _Recorded:
    checkpoint = open_checkpoint(name, progress=progress, check_config=read_architecture)
    architecture = read_architecture(checkpoint.config)
    graph = Graph(checkpoint, weight_format)
    logits = record(architecture, checkpoint, graph)
    return _Recorded(
        checkpoint, Tokenizer.from_checkpoint(checkpoint), graph, logits, architecture.max_positions
    )


def _check_vocabularies(target: _Recorded, draft: _Recorded) -> None:
    """Padding and added tokens may differ, as they do within one family."""
    ours, theirs = target.tokenizer.base_vocabulary(), draft.tokenizer.base_vocabulary()
    if ours != theirs:
        differing = sum(theirs.get(text) != token for text, token in ours.items())
        raise ModelError(
            f"{draft.checkpoint.name} cannot draft for {target.checkpoint.name}: its vocabulary has "
            f"{len(theirs)} tokens and the model's has {len(ours)}, of which {differing} differ. "
            "Use a smaller model of the same family."
        )


def _make_drafters(model: Model, options: EngineOptions) -> list[Drafter]:
    makers: dict[str, Callable[[], Drafter]] = {
        "lookup": LookupDrafter,
        "prediction": PredictionDrafter,
        "recycle": partial(RecycleDrafter, model.program.runtime),
        "grammar": GrammarDrafter,
    }
    if model.draft:
        makers["model"] = partial(ModelDrafter, model.draft.program, model.draft.context)
    drafters: dict[str, Drafter] = {}
    for choice in options.drafter_choices():
        if isinstance(choice, str):
            drafters[choice] = makers[choice]()
            continue
        name = getattr(choice, "__name__", type(choice).__name__)
        while name in drafters or name in makers:
            name += "'"
        drafters[name] = CallableDrafter(choice, model.program.vocabulary, name)
    return list(drafters.values())


@contextmanager
def _progress_bar(total: int, *, shown: bool) -> Iterator[Callable[[float], None]]:
    if not shown:
        yield lambda _: None
        return
    from rich.console import Console  # slow to import, and a pipe has no use for it
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("Loading weights", total=total)
        yield lambda done: bar.advance(task, done)
