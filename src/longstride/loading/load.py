"""From a model's name to a program, a tokenizer and an engine."""

import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial

from longstride import _native, machine
from longstride.cache import PagePool
from longstride.cache.disk import DiskCache
from longstride.cache.disk_pool import DiskBackedPool
from longstride.engine.step import Engine
from longstride.errors import ModelError, OptionError
from longstride.graph import Program
from longstride.loading import budget
from longstride.loading.automatic import say, say_skipped
from longstride.loading.budget import Budget, Footprint, Room
from longstride.loading.disk import identify, open_disk_cache, open_folder
from longstride.loading.model import DraftModel, Model
from longstride.loading.options import EngineOptions
from longstride.loading.preparing import fetch_model, record_model
from longstride.loading.recording import Recording, read_generator
from longstride.models import text_config
from longstride.sampling import SamplingDefaults
from longstride.sampling.grammar import GrammarCompiler
from longstride.speculation.costs import StepCosts
from longstride.speculation.drafters.callable import CallableDrafter
from longstride.speculation.drafters.grammar import GrammarDrafter
from longstride.speculation.drafters.lookup import LookupDrafter
from longstride.speculation.drafters.model import ModelDrafter
from longstride.speculation.drafters.mtp import MtpDrafter
from longstride.speculation.drafters.prediction import PredictionDrafter
from longstride.speculation.drafters.protocol import Drafter
from longstride.speculation.drafters.recycle import RecycleDrafter
from longstride.speculation.meter import Meter
from longstride.speculation.planner import Planner
from longstride.speculation.speculator import Speculator
from longstride.text.channels import Channels, find_reasoning_style
from longstride.text.template_traits import end_of_turn
from longstride.text.tools import find_tool_format


@dataclass(frozen=True)
class SizedModel:
    """A model that has been recorded and fitted into its room, and of whose weights none is packed yet."""

    name: str | os.PathLike[str]
    options: EngineOptions
    room: Room
    recording: Recording
    footprint: Footprint
    budget: Budget


@dataclass(frozen=True)
class Host:
    """What one model is packed onto."""

    runtime: _native.Runtime  # holds this model's weights and no other's, though its threads may be shared
    check: Callable[[], None] = lambda: None  # is called for each block of weights, and raises to give up


def load_model(
    name: str | os.PathLike[str],
    options: EngineOptions,
    *,
    progress: bool = True,
) -> Model:
    """Loads a model that has this machine's free memory, and its threads, to itself."""
    sized = size_model(name, options, Room(machine.available_memory()), progress=progress)
    return load_sized(sized, Host(options.make_runtime()), progress=progress)


def size_model(
    name: str | os.PathLike[str],
    options: EngineOptions,
    room: Room,
    *,
    progress: bool = True,
) -> SizedModel:
    open_folder(options)  # a bad one is refused before anything is downloaded
    if room.models > 1 and options.context:  # one option for models of several lengths is a ceiling
        longest = read_generator(fetch_model(os.fspath(name), options)).max_positions
        options = replace(options, context=min(options.context, longest))
    recording = record_model(name, options, progress, available=room.available)
    footprint = recording.footprint(options)
    fitted = _fit(recording, footprint, options, room.available)
    if room.models > 1 and options.cache_memory is None:
        fitted = budget.among(fitted, footprint, room.models)
    return SizedModel(name, options, room, recording, footprint, fitted)


def load_sized(sized: SizedModel, host: Host, *, progress: bool = True) -> Model:
    recording, options = sized.recording, sized.options
    try:
        model = _load(sized, host, progress)
    except (ModelError, OptionError) as error:
        if not recording.is_automatic or options.insists_on_draft():
            raise
        fault = str(error)
    else:
        if recording.is_automatic:
            say(progress, f"Drafting with {recording.drafter}. --draft none turns that off.")
        return model
    # Damaged weights, and memory that the system refuses, show only in packing. If the fault is the model's
    # own, it comes again. This is outside the handler, whose traceback holds what the first try packed.
    plain = replace(options, draft="none")
    sized = size_model(sized.name, plain, sized.room, progress=progress)
    model = load_sized(sized, replace(host, runtime=host.runtime.sibling()), progress=progress)
    say_skipped(progress, recording.drafter, fault)
    return model


def _fit(recording: Recording, footprint: Footprint, options: EngineOptions, available: int) -> Budget:
    return recording.fitted or budget.fit(
        options, **asdict(footprint), max_positions=recording.target.max_positions, available=available
    )


def _load(sized: SizedModel, host: Host, progress: bool) -> Model:
    recording, options = sized.recording, sized.options
    with ThreadPoolExecutor(1) as beside:
        identity = beside.submit(identify, recording, options) if options.disk_cache else None
        model = pack_model(recording, options, progress=progress, fitted=sized.budget, host=host)
    return replace(model, disk_identity=identity.result()) if identity else model


def pack_model(
    recording: Recording,
    options: EngineOptions,
    *,
    progress: bool = True,
    fitted: Budget | None = None,
    host: Host | None = None,
) -> Model:
    target, draft, head, tokenizer = recording.target, recording.draft, recording.head, recording.tokenizer
    defaults = _sampling_defaults(recording)
    suppressed = recording.checkpoint.generation_config.integers("suppress_tokens")
    footprint = recording.footprint(options)
    weight_bytes = footprint.weight_bytes
    fitted = fitted or _fit(recording, footprint, options, machine.available_memory())
    host = host or Host(options.make_runtime())
    runtime, check = host.runtime, host.check
    try:
        with _progress_bar(weight_bytes, shown=progress and sys.stderr.isatty()) as show:

            def advance(done: float) -> None:
                check()
                show(done)

            build = partial(
                Program,
                pages=fitted.pages,
                window_pages=fitted.window_pages,
                states=fitted.states,
                max_rows=recording.limits.rows,
                advance=advance,
            )
            program = build(
                target.graph,
                runtime,
                adapters=target.adapters,
                max_rows=recording.limits.rows + recording.vision.extra_rows,
            )
            pages = fitted.draft_pages
            build_draft = partial(build, pages=pages, window_pages=pages) if pages else build
            draft_model = (
                DraftModel(build_draft(draft.graph, runtime), draft.max_positions) if draft else None
            )
            head_program = build(head.graph, runtime, beside=program) if head else None
    except MemoryError as error:
        raise OptionError(
            f"Not enough memory: the system refused room for {machine.format_size(weight_bytes)} of weights "
            "and the cache. Try weights q4, or less cache memory."
        ) from error
    return Model(
        recording.checkpoint.name,
        program,
        recording.limits,
        tokenizer,
        defaults,
        [token for token in suppressed if token < program.vocabulary],
        fitted.context,
        fitted.advice,
        GrammarCompiler(tokenizer, program.vocabulary, defaults.eos_tokens),
        find_reasoning_style(tokenizer),
        find_tool_format(tokenizer),
        draft_model,
        head_program,
        recording.drafter,
        recording.checkpoint.presets,
        recording.vision.on(runtime),
    )


def make_engine(model: Model, options: EngineOptions) -> Engine:
    disk, speculator = open_disk_cache(options, model.disk_identity), None
    if options.speculates():
        speculator = make_speculator(model, options, StepCosts.measure(model.program), disk)
    return Engine(model.program, _make_pool(model, model.program, disk), speculator, model.limits, disk)


def make_speculator(
    model: Model, options: EngineOptions, costs: StepCosts, disk: DiskCache | None = None
) -> Speculator:
    max_nodes = int(options.max_draft or model.limits.draft_nodes)
    meter = Meter(costs, model.program.runtime.clock)
    return Speculator(_make_drafters(model, options, disk), Planner(meter), max_nodes)


def _make_pool(model: Model, program: Program, disk: DiskCache | None) -> PagePool:
    if disk is None or (identity := model.disk_identity) is None:
        return PagePool.of(program, model.defaults.eos_tokens)
    own = identity.target if program is model.program else identity.draft
    return DiskBackedPool(program, model.defaults.eos_tokens, disk, own)


def _sampling_defaults(recording: Recording) -> SamplingDefaults:
    generation, config = recording.checkpoint.generation_config, recording.checkpoint.config
    sources = (generation, config, text_config(config))
    eos_tokens = next(filter(None, (source.integers("eos_token_id") for source in sources)), [])
    ends = recording.tokenizer.eos_token_id, end_of_turn(recording.tokenizer)
    eos_tokens += [token for token in ends if token is not None]
    presets, vocabulary = recording.checkpoint.presets, recording.target.graph.outputs["logits"].width
    eos_tokens += presets.stop_tokens
    if channels := Channels.find(recording.tokenizer):
        eos_tokens = channels.ends(eos_tokens)
    return SamplingDefaults.read(generation, eos_tokens, vocabulary, presets.sampling)


def _make_drafters(model: Model, options: EngineOptions, disk: DiskCache | None) -> list[Drafter]:
    makers: dict[str, Callable[[], Drafter]] = {
        "lookup": LookupDrafter,
        "prediction": PredictionDrafter,
        "recycle": partial(RecycleDrafter, model.program.runtime),
        "grammar": GrammarDrafter,
    }
    if model.head:
        makers["mtp"] = partial(MtpDrafter, model.head)
    if model.draft:
        pool = _make_pool(model, model.draft.program, disk)
        makers["model"] = partial(ModelDrafter, model.draft.program, pool, model.draft.context)
    drafters: dict[str, Drafter] = {}
    for choice in options.drafter_choices():
        if isinstance(choice, str):
            if choice in makers:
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
