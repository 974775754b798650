"""From a model's name to a program, a tokenizer and an engine."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from longstride import machine
from longstride.checkpoints import open_checkpoint
from longstride.engine import budget
from longstride.engine.costs import StepCosts
from longstride.engine.model import Model
from longstride.engine.options import EngineOptions
from longstride.engine.planner import Planner
from longstride.engine.scheduler import Limits
from longstride.engine.speculator import Speculator
from longstride.engine.step import Engine
from longstride.errors import OptionError
from longstride.graph import Graph, Program
from longstride.models import read_architecture, record
from longstride.sampling import SamplingDefaults
from longstride.sampling.grammar import GrammarCompiler
from longstride.text import Tokenizer
from longstride.text.reasoning import ReasoningStyle


def load_model(
    name: str | os.PathLike[str],
    options: EngineOptions,
    *,
    max_rows: int = Limits().rows,
    progress: bool = True,
) -> Model:
    checkpoint = open_checkpoint(name, progress=progress, check_config=read_architecture)
    architecture = read_architecture(checkpoint.config)
    graph = Graph(checkpoint, options.weight_format())
    logits = record(architecture, checkpoint, graph)
    tokenizer = Tokenizer.from_folder(checkpoint.folder)
    eos_tokens = checkpoint.generation_config.integers("eos_token_id") or checkpoint.config.integers(
        "eos_token_id"
    )
    if tokenizer.eos_token_id is not None:
        eos_tokens.append(tokenizer.eos_token_id)
    defaults = SamplingDefaults.read(checkpoint.generation_config, eos_tokens, logits.width)

    weight_bytes = graph.weight_bytes
    fitted = budget.fit(
        options,
        weight_bytes=weight_bytes,
        page_bytes=graph.page_bytes,
        max_positions=architecture.max_positions,
        available=machine.available_memory(),
    )
    try:
        with _progress_bar(weight_bytes, shown=progress and sys.stderr.isatty()) as advance:
            runtime = options.make_runtime()
            program = Program(graph, logits, runtime, pages=fitted.pages, max_rows=max_rows, advance=advance)
    except MemoryError as error:
        raise OptionError(
            f"Not enough memory: the system refused room for {machine.format_size(weight_bytes)} of weights "
            "and the cache. Try weights q4, or less cache memory."
        ) from error
    grammars = GrammarCompiler(tokenizer, program.vocabulary, defaults.eos_tokens)
    style = ReasoningStyle.find(tokenizer)
    return Model(checkpoint.name, program, tokenizer, defaults, fitted.context, grammars, style)


def make_engine(model: Model, options: EngineOptions) -> Engine:
    limits, program = Limits(), model.program
    drafters = options.make_drafters(program.vocabulary)
    speculator = (
        Speculator(drafters, Planner(StepCosts.measure(program)), limits.draft_nodes) if drafters else None
    )
    return Engine(program, speculator, limits)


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
