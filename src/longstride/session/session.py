"""A model with its engine running on a thread of this process, and the answers that it gives."""

import asyncio
import os
import secrets
import sys
from collections.abc import AsyncGenerator, AsyncIterator, Generator
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace
from functools import partial
from queue import SimpleQueue

from longstride.engine.request import Request
from longstride.engine.sequence import Sequence
from longstride.engine.thread import EngineThread
from longstride.errors import RequestError
from longstride.loading.load import load_model, make_engine
from longstride.loading.model import Model
from longstride.loading.options import EngineOptions
from longstride.sampling.sampler import check_token_ids
from longstride.session import delivery
from longstride.session.answer import AnswerParser
from longstride.session.backend import Generation, ResumeState, Stats
from longstride.session.delivery import Dispatcher, EventQueue, Reader
from longstride.session.events import Failure, Piece, Started, join_pieces
from longstride.session.prompt import Encoded, encode, encode_again, encode_all, make_requests
from longstride.session.query import Chat, Prompt, Query
from longstride.session.workers import Workers, size_of


class Answer:
    """A query that has been checked. Iterating it, once, runs it, and closing the iterator cancels it."""

    def __init__(
        self,
        started: Started,
        sequences: list[Sequence],
        reader: Reader,
        thread: EngineThread,
        query: Query,
    ) -> None:
        self.started = started
        self._sequences, self._reader, self._thread = sequences, reader, thread
        self._streamed, self._call = query.streamed, query.call
        self._unfinished = len(sequences)

    def __iter__(self) -> Generator[Piece | Failure, None, None]:
        queue: SimpleQueue[Piece | Failure] = SimpleQueue()
        self._reader.deliver = queue.put
        self._reader.interval = 0 if self._streamed else delivery.UNSTREAMED_INTERVAL
        try:
            self._thread.start(self._sequences, self._call)
            while self._unfinished:
                yield self._counted(queue.get())
        finally:
            self._cancel()

    async def __aiter__(self) -> AsyncGenerator[list[Piece | Failure], None]:
        """Yields all that has happened since it was last asked. A reader that lags far pauses the query."""
        queue: EventQueue[Piece | Failure] = EventQueue(on_full=lambda: self._thread.pause(self._sequences))
        self._reader.deliver, self._reader.loop = queue.put, asyncio.get_running_loop()
        self._reader.interval = delivery.MIN_INTERVAL if self._streamed else delivery.UNSTREAMED_INTERVAL
        try:
            self._thread.start(self._sequences, self._call)
            while self._unfinished:
                if queue.full:  # the reader is back
                    self._thread.start(self._sequences, self._call)
                yield [self._counted(event) for event in await queue.take()]
        finally:
            self._cancel()

    def _counted(self, event: Piece | Failure) -> Piece | Failure:
        self._unfinished -= isinstance(event, Failure) or event.completion is not None
        return event

    def _cancel(self) -> None:
        self._thread.cancel(self._sequences)
        self._sequences = []  # breaks the cycle through the reader, so that they are freed at once


class Session:
    """Takes queries from any number of threads and event loops, and batches them together."""

    def __init__(
        self, model: str | os.PathLike[str] | Model, options: EngineOptions, *, progress: bool = True
    ) -> None:
        """Takes a model's name, or a model that has been loaded with these options."""
        if not isinstance(model, Model):
            model = load_model(model, options, progress=progress)
        self.model = model
        self.engine = make_engine(model, options)
        self.name, self.context = model.name, model.context
        self.has_chat_template = model.tokenizer.has_chat_template
        self._workers = Workers()
        self._dispatcher = Dispatcher()
        self._thread = EngineThread(self.engine, model.programs, self._dispatcher.send)

    def start(self, query: Query, resume: ResumeState | None = None) -> Answer:
        """Checks every prompt before any runs. With `resume`, the answer goes on where another left off."""
        return self._answer(query, resume, None)

    async def astart(self, query: Query, resume: ResumeState | None = None) -> Answer:
        """As `start`, with the work kept off the event loop."""
        # A small file may hold many pixels.
        size = sys.maxsize if query.pictures else size_of((query.prompts, query.params[:1], resume))
        if not (query.uses_tools or any(params.constrained for params in query.params)):
            return await self._workers.run(partial(self.start, query, resume), size)
        encoded = None if resume else await self._workers.run(partial(encode_all, self.model, query), size)
        return await self._workers.compile(partial(self._answer, query, resume, encoded))

    @asynccontextmanager
    async def generate(self, query: Query, resume: ResumeState | None = None) -> AsyncIterator[Generation]:
        answer = await self.astart(query, resume)
        async with aclosing(_until_failure(answer)) as batches:
            yield answer.started, batches

    def check_health(self) -> None:
        """Does nothing: an engine in this process lives as long as the process does."""

    async def tokenize(self, prompt: Prompt) -> list[int]:
        size = sys.maxsize if isinstance(prompt, Chat) and prompt.pictures else size_of(prompt)
        return await self._workers.run(partial(encode, self.model, prompt), size)

    async def detokenize(self, tokens: list[int]) -> str:
        def decode() -> str:
            check_token_ids(tokens, self.model.program.vocabulary, "tokens")
            return self.model.tokenizer.decode(tokens)

        return await self._workers.run(decode, size_of(tokens))

    def prefill_progress(self) -> tuple[int, int]:
        reading = [sequence for sequence in list(self.engine.scheduler.running) if not sequence.steps]
        return sum(one.cursor for one in reading), sum(one.prompt_length for one in reading)

    async def stats(self) -> Stats:
        """Reads the engine's counts while it runs, so they may straddle a step."""
        pool, scheduler, speculator = self.engine.pool, self.engine.scheduler, self.engine.speculator
        free, cached = pool.free, pool.cached
        prefill_read, prefill_total = self.prefill_progress()
        return Stats(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            prefill_read=prefill_read,
            prefill_total=prefill_total,
            pages_used=pool.size - free - cached,
            pages_cached=cached,
            pages_free=free,
            preemptions=scheduler.preemptions,
            generated_tokens=self._dispatcher.tokens,
            decode_steps=self._dispatcher.steps,
            drafted=dict(speculator.drafted) if speculator else {},
            accepted=dict(speculator.accepted) if speculator else {},
            drafter_steps=dict(speculator.steps) if speculator else {},
        )

    def close(self) -> None:
        """Stops the engine, from any thread. Queries in progress fail with the code "closed"."""
        self._workers.close()
        self._thread.close()
        self.model.vision.close()

    def _answer(self, query: Query, resume: ResumeState | None, encoded: list[Encoded] | None) -> Answer:
        if resume:
            query = replace(query, params=resume.started.params)
            encoded = encode_again(self.model, query, resume.started.prompts)
        requests = make_requests(self.model, query, encoded)
        _check_copies(requests, query.max_sampled_tokens)
        query_id = resume.started.id if resume else secrets.token_hex(12)
        reader, sequences = Reader(), []
        send = partial(self._dispatcher.put, reader)
        samples = [(request, sample) for request in requests for sample in range(request.params.n)]
        for index, (request, sample) in enumerate(samples):
            if not (resume and index in resume.finished):
                parser = AnswerParser(
                    self.model, request, send, index=index, query_id=query_id, progress=query.reports_progress
                )
                sequences.append(parser.sequence(sample))
                for earlier in join_pieces(resume.pieces.get(index, [])) if resume else ():
                    parser.resume(sequences[-1], earlier)
        started = Started(query_id, [r.prompt for r in requests], [r.params for r in requests])
        return Answer(started, sequences, reader, self._thread, query)


def _check_copies(requests: list[Request], limit: int | None) -> None:
    """Each sample has its own copy of the prompt, the prediction and the biases."""
    total = sum(
        r.params.n * (len(r.prompt) + len(r.prediction) + len(r.params.logit_bias or ())) for r in requests
    )
    if limit is not None and total > limit:
        counted = "the tokens of the prompts, with any prediction and logit_bias,"
        raise RequestError(f"n times {counted} is {total}, but the limit is {limit}.", "n")


async def _until_failure(answer: Answer) -> AsyncGenerator[list[Piece], None]:
    async with aclosing(answer.__aiter__()) as batches:
        async for events in batches:
            if pieces := [event for event in events if isinstance(event, Piece)]:
                yield join_pieces(pieces)
            for event in events:
                if isinstance(event, Failure):
                    raise event.error
