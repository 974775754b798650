"""An engine on a thread of this process, behind the server's interface."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial

from longstride.engine.results import Piece
from longstride.engine.sequence import Failure, Listener, Sequence
from longstride.engine.thread import EngineThread
from longstride.errors import LongstrideError
from longstride.loading.load import load_model, make_engine
from longstride.loading.options import EngineOptions
from longstride.sampling.sampler import NothingAllowedError, check_token_ids
from longstride.server.backend import Event, Prompt, Query, Started, Stats
from longstride.server.errors import ApiError
from longstride.server.local.events import EventMaker
from longstride.server.local.mailbox import Courier, Mailbox, letter_weight
from longstride.server.local.progress import Bookmark, Opening, Progress
from longstride.server.local.prompts import encode, make_requests
from longstride.server.workers import Workers, size_of
from longstride.text.tools import find_tool_format


class LocalBackend:
    def __init__(self, model: str, options: EngineOptions) -> None:
        self._model = load_model(model, options)
        self.name = self._model.name
        self.context = self._model.context
        self.is_context_cut = bool(self._model.context_advice)  # to what this machine's memory holds
        self.has_chat_template = self._model.tokenizer.has_chat_template
        self._tool_format = find_tool_format(self._model.tokenizer)
        self._encode = partial(encode, self._model.tokenizer, self._tool_format)
        self._closed = False
        self._workers = Workers()
        self._courier = Courier()
        self._thread = EngineThread(self._model, make_engine(self._model, options), self._courier.send)

    async def generate(self, query: Query) -> AsyncGenerator[list[Event], None]:
        async with aclosing(self.follow(query)) as updates:
            async for progress in updates:
                yield progress.events

    async def follow(self, query: Query, bookmark: Bookmark | None = None) -> AsyncGenerator[Progress, None]:
        """`generate`, with what a bookmark is made of. Given one, it opens again and goes on from there."""
        sequences: list[Sequence] = []
        mailbox = Mailbox(letter_weight, on_full=lambda: self._thread.pause(sequences))
        listener = self._courier.listener(mailbox, streamed=query.streamed)
        try:
            sequences, maker = await self._prepare(query, bookmark, listener)
            self._thread.start(sequences)
            requests = [sequence.request for sequence in sequences[:: query.params.n]]
            opening = Opening([request.prompt for request in requests], [r.seed for r in requests])
            yield Progress([Started(list(map(len, opening.prompts)), requests[0].params)], opening=opening)
            while maker.unfinished:
                if mailbox.full:  # the reader is back
                    self._thread.start(sequences)
                yield maker.progress([(_piece(event), time) for event, time in await mailbox.take()])
        except LongstrideError:
            if self._closed:
                raise ApiError("The server is shutting down.", 503) from None
            raise
        finally:
            self._thread.cancel(sequences)
            sequences = []  # breaks the cycle through the mailbox, so that they are freed at once

    def check_health(self) -> None:
        """An engine in this process lives as long as the server does."""

    async def tokenize(self, prompt: Prompt) -> list[int]:
        return await self._workers.run(partial(self._encode, prompt), size_of(prompt))

    async def detokenize(self, tokens: list[int]) -> str:
        def decode() -> str:
            check_token_ids(tokens, self._model.program.vocabulary, "tokens")
            return self._model.tokenizer.decode(tokens)

        return await self._workers.run(decode, size_of(tokens))

    async def stats(self) -> Stats:
        """Read while the engine runs, so the figures may straddle a step."""
        engine = self._thread.engine
        pool, scheduler, speculator = engine.pool, engine.scheduler, engine.speculator
        free, cached = pool.free, pool.cached
        return Stats(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            pages_used=pool.size - free - cached,
            pages_cached=cached,
            pages_free=free,
            preemptions=scheduler.preemptions,
            generated_tokens=self._courier.tokens,
            decode_steps=self._courier.steps,
            drafted=dict(speculator.drafted) if speculator else {},
            accepted=dict(speculator.accepted) if speculator else {},
        )

    def close(self) -> None:
        """From any thread. Queries in progress fail with a 503."""
        self._closed = True
        self._thread.close()

    async def _prepare(
        self, query: Query, bookmark: Bookmark | None, listener: Listener
    ) -> tuple[list[Sequence], EventMaker]:
        def encoded() -> list[list[int]]:
            return bookmark.opening.prompts if bookmark else [self._encode(p) for p in query.prompts]

        def prepared(prompts: list[list[int]]) -> tuple[list[Sequence], EventMaker]:
            seeds = bookmark.opening.seeds if bookmark else None
            requests = make_requests(self._model, self._tool_format, query, prompts, seeds)
            sequences = self._thread.prepare(requests, listener, streaming=True)
            use = query.tool_use
            parsers = [self._tool_format.parser(use.tools) for _ in sequences] if use else []
            maker = EventMaker(self._model.tokenizer, query, sequences, parsers)
            if bookmark:
                maker.resume(bookmark)
            return sequences, maker

        size = size_of((query.prompts, query.params.prediction, bookmark))
        if query.tool_use or query.params.constrained:
            return await self._workers.compile(partial(prepared, await self._workers.run(encoded, size)))
        return await self._workers.run(lambda: prepared(encoded()), size)


def _piece(event: Piece | Failure) -> Piece:
    if isinstance(event, Piece):
        return event
    if isinstance(event.error, NothingAllowedError):  # the client's doing, and a retry would fail as well
        raise ApiError(str(event.error))
    raise event.error
