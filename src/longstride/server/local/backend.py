"""An engine on a thread of this process, behind the server's interface."""

import pickle
from collections.abc import AsyncGenerator
from functools import partial

from longstride.engine.loading import load_model, make_engine
from longstride.engine.options import EngineOptions
from longstride.engine.results import Piece
from longstride.engine.sequence import Failure, Listener, Sequence
from longstride.engine.thread import EngineThread
from longstride.errors import LongstrideError
from longstride.sampling.picker import NothingAllowedError, check_token_ids
from longstride.server.backend import Event, Prompt, Query, Started, Stats
from longstride.server.errors import ApiError
from longstride.server.local.events import EventMaker
from longstride.server.local.mailbox import Courier, Mailbox
from longstride.server.local.prompts import encode, make_requests
from longstride.server.workers import Workers
from longstride.text.tools import ToolParser, find_tool_format


class LocalBackend:
    def __init__(self, model: str, options: EngineOptions) -> None:
        self._model = load_model(model, options)
        self.name = self._model.name
        self.context = self._model.context
        self.has_chat_template = self._model.tokenizer.has_chat_template
        self._tool_format = find_tool_format(self._model.tokenizer)
        self._encode = partial(encode, self._model.tokenizer, self._tool_format)
        self._closed = False
        self._workers = Workers()
        self._courier = Courier()
        self._thread = EngineThread(self._model, make_engine(self._model, options), self._courier.send)

    async def generate(self, query: Query) -> AsyncGenerator[list[Event], None]:
        sequences: list[Sequence] = []
        mailbox = Mailbox(on_full=lambda: self._thread.pause(sequences))
        listener = self._courier.listener(mailbox, streamed=query.streamed)
        try:
            sequences, parsers = await self._prepare(query, listener)
            self._thread.start(sequences)
            requests = [sequence.request for sequence in sequences[:: query.params.n]]
            yield [Started([len(request.prompt) for request in requests], requests[0].params)]
            maker = EventMaker(self._model.tokenizer, query, sequences, parsers)
            while maker.unfinished:
                if mailbox.full:  # the reader is back
                    self._thread.start(sequences)
                yield maker.events([(_piece(event), time) for event, time in await mailbox.take()])
        except LongstrideError:
            if self._closed:
                raise ApiError("The server is shutting down.", 503) from None
            raise
        finally:
            self._thread.cancel(sequences)
            sequences = []  # breaks the cycle through the mailbox, so that they are freed at once

    async def tokenize(self, prompt: Prompt) -> list[int]:
        return await self._workers.run(partial(self._encode, prompt), _size(prompt))

    async def detokenize(self, tokens: list[int]) -> str:
        def decode() -> str:
            check_token_ids(tokens, self._model.program.vocabulary, "tokens")
            return self._model.tokenizer.decode(tokens)

        return await self._workers.run(decode, _size(tokens))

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

    async def _prepare(self, query: Query, listener: Listener) -> tuple[list[Sequence], list[ToolParser]]:
        def encoded() -> list[list[int]]:
            return [self._encode(prompt) for prompt in query.prompts]

        def prepared(prompts: list[list[int]]) -> tuple[list[Sequence], list[ToolParser]]:
            requests = make_requests(self._model, self._tool_format, query, prompts)
            sequences = self._thread.prepare(requests, listener, streaming=True)
            use = query.tool_use
            return sequences, [self._tool_format.parser(use.tools) for _ in sequences] if use else []

        size = _size((query.prompts, query.params.prediction))
        if query.tool_use or query.params.constrained:
            return await self._workers.compile(partial(prepared, await self._workers.run(encoded, size)))
        return await self._workers.run(lambda: prepared(encoded()), size)


def _piece(event: Piece | Failure) -> Piece:
    if isinstance(event, Piece):
        return event
    if isinstance(event.error, NothingAllowedError):  # the client's doing, and a retry would fail as well
        raise ApiError(str(event.error))
    raise event.error


def _size(data: object) -> int:
    """A measure of any plain data, taken at native speed."""
    return len(pickle.dumps(data))
