"""Runs a job from start to end: checks all that it can, loads the model, and keeps the engine fed."""

import asyncio
import gc
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from longstride.batch import records
from longstride.batch.identity import Identity, differences, identify
from longstride.batch.items import Item
from longstride.batch.output import Output, Tally
from longstride.batch.requests import Call, custom_id, read_request
from longstride.batch.source import Source
from longstride.batch.template import Template
from longstride.checkpoints import Checkpoint
from longstride.engine.scheduler import Limits
from longstride.errors import OptionError, RequestError
from longstride.loading.adapters import Adapters, open_adapters
from longstride.loading.options import EngineOptions
from longstride.loading.preparing import fetch_model
from longstride.protocols.errors import ApiError
from longstride.protocols.fields import Json
from longstride.sampling import SamplingParams
from longstride.session.embedding import EncoderSession
from longstride.session.kinds import open_session
from longstride.session.query import Query
from longstride.session.session import Session

# A second batch waits behind the one that runs, so that a place is filled in the step after it is freed.
_WINDOW = 2 * Limits().sequences
_CHARACTERS_A_PLACE = 1 << 16  # a huge request takes several places, which bounds the text in memory
_TICK_SECONDS = 0.5
_SYNC_SECONDS = 5


@dataclass(frozen=True, kw_only=True)
class Job:
    model: str
    engine: EngineOptions
    input: Path
    output: Path
    sampling: dict[str, Any]  # keywords for SamplingParams
    template: str | None = None
    raw: bool = False
    truncate: bool = False


@dataclass
class Survey:
    """What one pass over the input finds, before any time is spent on it."""

    total: int = 0
    unreadable: int = 0
    first_fault: str = ""
    has_prompts: bool = False


class Observer(Protocol):
    def surveyed(self, survey: Survey, tally: Tally) -> None:
        """Reports that the job is sound. `tally` is kept up to date from here on."""

    def started(self) -> None:
        """Reports that the model is loaded. A job with nothing left to do never starts."""

    def advanced(self, tokens: int) -> None:
        """Reports, often, the number of tokens generated in this run."""

    def failed(self, line: int, message: str) -> None: ...


def run(job: Job, observer: Observer) -> Tally:
    params = SamplingParams(**job.sampling)
    flags = {name: getattr(params, name) for name in job.sampling}
    flags |= {"truncate": True} if job.truncate else {}
    template = None if job.template is None else Template(job.template)
    with Output(job.output) as output:
        output.read()
        with output.explained():
            source = Source(job.input, output.scratch(), template)
        survey = _survey(source, job.raw)
        adapters = open_adapters(job.engine, progress=True)
        with closing(fetch_model(job.model, job.engine)) as checkpoint:
            identity = _identify(job, checkpoint, adapters, flags, source, output)
        if output.last_index >= survey.total:
            raise OptionError(f"{output.name} has records of requests that {source.name} does not hold.")
        observer.surveyed(survey, output.tally)
        output.repair()
        if output.tally.done < survey.total:
            with closing(_load(job, identity.get("context"))) as session:
                checkpoint.require_unchanged()  # or the records would name a model that did not answer
                for adapter in adapters.values():
                    adapter.require_unchanged()
                _check_model(session, job, survey, params)
                gc.freeze()  # or each full collection would walk the libraries' objects, holding the GIL
                identity["context"] = session.context
                asyncio.run(_Feeder(session, source, output, identity, flags, job.raw).run(observer))
        output.check_place()
        output.finish()
        return output.tally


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
        return
    if job.truncate:
        raise OptionError("--truncate is for embedding models and rerankers, and this model generates text.")
    if survey.has_prompts and not (job.raw or session.has_chat_template):
        raise OptionError("This model has no chat template. Add --raw to continue the prompts.")
    if params.constrained:
        session.start(Query([[0]], [replace(params, max_tokens=0)]))


def _survey(source: Source, raw: bool) -> Survey:
    survey = Survey()
    for item in source.items():
        survey.total += 1
        try:
            survey.has_prompts |= read_request(item, source.template, raw).prompt is not None
        except RequestError as error:
            survey.unreadable += 1
            survey.first_fault = survey.first_fault or f"Line {item.line}: {error}"
    if survey.unreadable == survey.total:
        usable = " that can be read" if survey.total else ""
        raise RequestError(f"{source.name} holds no requests{usable}. {survey.first_fault}".rstrip())
    return survey


def _identify(
    job: Job,
    checkpoint: Checkpoint,
    adapters: Adapters,
    flags: dict[str, Any],
    source: Source,
    output: Output,
) -> Identity:
    """Returns the job's identity, and refuses to add to another job's records."""
    context = job.engine.context or (output.job or {}).get("context")
    kv = None if job.engine.kv == "auto" else job.engine.kv
    lora = sorted((name or "", adapter.digest) for name, adapter in adapters.items())
    others = {"kv": kv, "lora": lora, "template": job.template, "raw": job.raw, "context": context}
    others["chat_template"] = job.engine.chat_template
    given = flags | {name: value for name, value in others.items() if value}
    identity = identify(source.digest(), checkpoint, job.engine.weights, given)
    if output.job is not None and (changes := differences(output.job, identity)):
        raise OptionError(
            f"{output.name} was begun by a different job: {', and '.join(changes)}. "
            "Undo that to resume it, or choose another output, or delete this one to start afresh."
        )
    return identity


@dataclass(frozen=True)
class _Feeder:
    session: Session | EncoderSession
    source: Source
    output: Output
    identity: Identity
    flags: dict[str, Any]
    raw: bool

    async def run(self, observer: Observer) -> None:
        """Answers what is left. Only this task writes, so no interruption is recorded as a line's failure."""
        observer.started()
        running: dict[asyncio.Future[Json], int] = {}  # with the places that each takes
        try:
            await self._feed(running, observer)
        finally:
            for future in running:  # also stops asyncio from logging the failure of each
                future.cancel()

    async def _feed(self, running: dict[asyncio.Future[Json], int], observer: Observer) -> None:
        pending = self._pending()
        synced = time.monotonic()
        while True:
            room = _WINDOW - sum(running.values())
            while room > 0 and (entry := next(pending, None)):
                future, places = self._start(*entry)
                running[future] = places
                room -= places
            if not running:
                return
            done, _ = await asyncio.wait(running, timeout=_TICK_SECONDS, return_when=asyncio.FIRST_COMPLETED)
            for future in [future for future in running if future in done]:
                del running[future]
                self.output.append(record := future.result())
                if record["error"]:
                    observer.failed(record["line"], record["error"]["message"])
            observer.advanced((await self.session.stats()).generated_tokens)
            if time.monotonic() > synced + _SYNC_SECONDS:
                self.output.check_place()
                self.output.sync()
                synced = time.monotonic()

    def _pending(self) -> Iterator[tuple[int, Item]]:
        return ((index, item) for index, item in enumerate(self.source.items()) if index not in self.output)

    def _start(self, index: int, item: Item) -> tuple[asyncio.Future[Json], int]:
        place = records.Place(index, item.line, custom_id(item))
        try:
            call = Call(read_request(item, self.source.template, self.raw), self.session, self.flags, index)
        except RequestError as error:
            return _ready(records.unreadable(place, self.identity, str(error), error.param)), 1
        except ApiError as error:
            return _ready(records.refused(place, self.identity, error)), 1
        places = max(call.choices, item.characters // _CHARACTERS_A_PLACE)
        return asyncio.create_task(self._answer(place, call)), places

    async def _answer(self, place: records.Place, call: Call) -> Json:
        try:
            return records.answered(place, self.identity, await call.reply())
        except ApiError as error:
            return records.refused(place, self.identity, error)


def _ready(record: Json) -> asyncio.Future[Json]:
    future: asyncio.Future[Json] = asyncio.Future()
    future.set_result(record)
    return future
