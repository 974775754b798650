"""Runs a job from start to end: checks all that it can, loads the model, answers, and writes the table."""

import asyncio
import gc
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from longstride.batch.columns import AnswerColumns
from longstride.batch.feeder import Feeder
from longstride.batch.identity import NO_SYSTEM, Identity, identify
from longstride.batch.items import Item
from longstride.batch.migration import migrate
from longstride.batch.observer import Observer
from longstride.batch.output import Output, Tally
from longstride.batch.pictures import encoder_digest
from longstride.batch.requests import has_system_field, read_request
from longstride.batch.resuming import check_input, check_settings
from longstride.batch.source import InputFile, Source
from longstride.batch.survey import Survey, survey_input
from longstride.batch.table import Table
from longstride.batch.template import Template
from longstride.checkpoints import Checkpoint
from longstride.errors import OptionError
from longstride.loading.adapters import Adapters, open_adapters
from longstride.loading.encoder import encodes
from longstride.loading.options import EngineOptions
from longstride.loading.preparing import fetch_model
from longstride.loading.recording import read_target
from longstride.loading.vision import NoVision, VisionRecording, find_vision
from longstride.protocols.fields import Json
from longstride.sampling import SamplingParams
from longstride.session.embedding import EncoderSession
from longstride.session.kinds import open_session
from longstride.session.query import Query
from longstride.session.session import Session

# What an output of that suffix is likely to be meant as.
_TABLE_SUFFIXES = {".csv": ".csv", ".tsv": ".csv", ".xlsx": ".xlsx", ".xls": ".xlsx", ".ods": ".xlsx"}


@dataclass(frozen=True, kw_only=True)
class Job:
    model: str
    engine: EngineOptions
    input: InputFile | Iterable[Item]
    output: Path
    sampling: dict[str, Any]  # keywords for SamplingParams
    table: Path | None = None
    retry: bool = False
    template: str | None = None
    image_columns: Sequence[str] = ()
    system: str | None = None
    raw: bool = False
    truncate: bool = False


def run(job: Job, observer: Observer, collect: Callable[[int, Json], None] | None = None) -> Tally:
    """Runs the job. At its end, `collect` gets each request's index, and its answer as a table's columns."""
    params = SamplingParams(**job.sampling)
    flags = {name: getattr(params, name) for name in job.sampling}
    flags |= {"truncate": True} if job.truncate else {}
    if job.system and job.raw:
        raise OptionError("--system needs a chat template, which --raw leaves out.")
    files = [job.output, job.input.path] if isinstance(job.input, InputFile) else [job.output]
    table = Table(job.table, files) if job.table else None
    with Output(job.output) as output:
        output.read()
        if output.job is None and (suffix := _TABLE_SUFFIXES.get(job.output.suffix.lower())):
            advice = f"For a spreadsheet, give --table {job.output.with_suffix(suffix)}."
            raise OptionError(f"-o holds the job's records, as JSON Lines. {advice}")
        template = _template(job, output.was_format_1)
        with output.explained():
            source = Source(job.input, output.scratch, template, output.was_format_1)
        if job.system is None and _was_begun_ignoring_system(output, source):
            observer.noted("The job was begun without the input's system field, and goes on so.")
            job = replace(job, system="")
        survey = survey_input(source, job.raw, job.system)
        columns = AnswerColumns(flags.get("json_schema"), survey.columns)
        if table:
            table.check_size(survey.total, len(survey.columns) + len(columns.names))
        adapters = open_adapters(job.engine, progress=True)
        with closing(fetch_model(job.model, job.engine)) as checkpoint:
            vision = cache(partial(_vision, job, checkpoint))
            if job.image_columns and isinstance(blind := vision(), NoVision):
                raise OptionError(
                    f"--image-column needs a model that reads pictures. {blind.reason}".rstrip()
                )
            identity = _identify(job, checkpoint, adapters, flags, survey, output)
            _resume(output, source, identity, job.retry, cache(lambda: encoder_digest(vision())))
            vision.cache_clear()
        if output.was_format_1:
            observer.noted("An earlier release began the job, so braces and quotes are read as they were.")
        observer.surveyed(survey, output.tally)
        output.repair()
        if output.tally.done < survey.total:
            with closing(_load(job, identity.get("context"))) as session, _frozen_heap():
                checkpoint.require_unchanged()  # or the records would name a model that did not answer
                for adapter in adapters.values():
                    adapter.require_unchanged()
                _check_model(session, job, survey, params)
                identity["context"] = session.context
                read = partial(read_request, template=source.template, raw=job.raw, system=job.system)
                asyncio.run(Feeder(session, source, output, identity, flags, read).run(observer))
        output.check_place()
        output.finish()
        if table:
            rows = zip(map(survey.cells, source.items()), output.all_records(), strict=True)
            names = [*survey.columns, *columns.names]
            table.write(names, ([*cells, *columns.values(record)] for cells, record in rows))
        if collect:
            for index, record in enumerate(output.all_records()):
                collect(index, dict(zip(columns.names, columns.values(record), strict=True)))
        return output.tally


def _template(job: Job, format_1: bool) -> Template | None:
    if job.image_columns and job.raw:
        raise OptionError("--image-column needs a chat template, which --raw leaves out.")
    if job.image_columns and job.template is None:
        raise OptionError("--image-column needs a --template, as in 'Describe this picture.' or '{prompt}'.")
    folder = job.input.path.parent if isinstance(job.input, InputFile) else Path()
    return None if job.template is None else Template(job.template, job.image_columns, folder, format_1)


def _vision(job: Job, checkpoint: Checkpoint) -> VisionRecording | NoVision:
    if encodes(checkpoint):
        return NoVision()
    target = read_target(checkpoint, job.engine)
    return find_vision(checkpoint, target.architecture, target.tokenizer, job.engine)


def _was_begun_ignoring_system(output: Output, source: Source) -> bool:
    """Jobs of format 1 ignored a field called system. One job's rows must all be asked alike."""
    if output.text_digests:
        return any(has_system_field(item, source.template) for item in source.items())
    return (output.job or {}).get("system") == NO_SYSTEM


def _resume(
    output: Output, source: Source, identity: Identity, retry: bool, encoder: Callable[[], str | None]
) -> None:
    """Refuses an output that is another job's, and leaves it knowing which requests are done."""
    if output.text_digests:
        migrate(output, source, identity, retry)
    check_settings(output, identity, retry)
    check_input(output, source, identity["requests"], retry, encoder)
    if retry:
        output.read(retry=True)


@contextmanager
def _frozen_heap() -> Iterator[None]:
    """Spares each full collection a walk over the libraries' objects, during which it holds the GIL."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def _load(job: Job, context: int | None) -> Session | EncoderSession:
    """Loads the model with the job's first context, since the default varies and it ends long answers."""
    try:
        return open_session(job.model, replace(job.engine, context=context))
    except OptionError as error:
        if context == job.engine.context:
            raise
        raise OptionError(f"{error} The job was begun with a context of {context}, and keeps it.") from error


def _check_model(session: Session | EncoderSession, job: Job, survey: Survey, params: SamplingParams) -> None:
    """Refuses what would fail on every line: once, and not for each."""
    if isinstance(session, EncoderSession):
        if survey.has_prompts and session.task == "rerank":
            raise OptionError("This model is a reranker, so each line must be a request for /v1/rerank.")
        if job.system:
            raise OptionError("--system is for models that generate text, and this one does not.")
        return
    if job.truncate:
        raise OptionError("--truncate is for embedding models and rerankers, and this model generates text.")
    if survey.has_prompts and not (job.raw or session.has_chat_template):
        raise OptionError("This model has no chat template. Add --raw to continue the prompts.")
    if params.constrained:
        session.start(Query([[0]], [replace(params, max_tokens=0)]))


def _identify(
    job: Job,
    checkpoint: Checkpoint,
    adapters: Adapters,
    flags: dict[str, Any],
    survey: Survey,
    output: Output,
) -> Identity:
    context = job.engine.context or (output.job or {}).get("context")
    kv = None if job.engine.kv == "auto" else job.engine.kv
    lora = sorted((name or "", adapter.digest) for name, adapter in adapters.items())
    others = {"kv": kv, "lora": lora, "template": job.template, "raw": job.raw, "context": context}
    others["chat_template"] = job.engine.chat_template
    others["image_column"] = list(job.image_columns)
    given = flags | {name: value for name, value in others.items() if value}
    given |= {} if job.system is None else {"system": job.system}  # an empty one has a meaning too
    given |= {"begun_in": 1} if output.was_format_1 else {}
    return identify(survey.digest, checkpoint, job.engine.weights, given | {"requests": survey.total})
