"""One engine, as the front calls it."""

import asyncio
import pickle
from collections.abc import AsyncGenerator
from contextlib import aclosing, closing
from importlib.metadata import version
from itertools import count
from typing import Any

from longstride.cluster import fleet
from longstride.cluster.fleet import Description, ReplicaUnreachedError, Report, order_of
from longstride.errors import ModelError, OptionError, RequestError
from longstride.identity import Numerics, model_digest
from longstride.loading.options import EngineOptions
from longstride.loading.preparing import fetch_model
from longstride.loading.vision import Vision
from longstride.protocols.errors import ApiError
from longstride.session.session import Session


class Replica:
    def __init__(self, name: str, model: str, options: EngineOptions) -> None:
        self.name = name
        with closing(fetch_model(model, options)) as checkpoint:
            numerics = Numerics(model_digest(checkpoint), options.weights, options.kv_format().name)
        self.session = session = Session(model, options)
        if session.model.context_advice:  # where a long answer ends would depend on the machine
            session.close()
            raise OptionError(
                f"This machine's memory holds a context of {session.context} tokens, less than the model's. "
                "Replicas must all have the same: set it with --context."
            )
        try:
            checkpoint.require_unchanged()  # or the digest is not that of the model that was loaded
        except ModelError:
            session.close()
            raise
        self.description = Description(
            order_of(model, options),
            numerics,
            version("longstride"),
            session.context,
            session.has_chat_template,
            session.model.infill is not None,
            {name: one.digest for name, one in session.model.program.adapters.items()},
            vision.recording.digest() if isinstance(vision := session.model.vision, Vision) else None,
        )
        self._serials = count()

    async def serve(self, addressee: str, request: bytes) -> AsyncGenerator[bytes, None]:
        """Runs a call, yielding reports and heartbeats. Errors go as reports, to keep type and fields."""
        outbox: asyncio.Queue[bytes | None] = asyncio.Queue(1)
        work = asyncio.create_task(self._work(addressee, request, outbox))
        try:
            while (message := await _take(outbox)) is not None:
                yield message
        finally:
            work.cancel()

    async def _work(self, addressee: str, request: bytes, outbox: asyncio.Queue[bytes | None]) -> None:
        async def report(result: object) -> None:
            await outbox.put(pickle.dumps(Report(result, await self.session.stats(), next(self._serials))))

        try:
            if addressee != self.name:
                raise ReplicaUnreachedError("it is not taking calls")
            async with aclosing(self._results(*pickle.loads(request))) as results:
                async for result in results:
                    await report(result)
        except (ReplicaUnreachedError, RequestError) as error:
            await report(error)
        except Exception as error:
            await report(ApiError.wrapping(error))
        await outbox.put(None)

    async def _results(self, method: str, *arguments: Any) -> AsyncGenerator[object, None]:
        match method:
            case "generate":
                async with self.session.generate(*arguments) as (started, batches):
                    yield started
                    async for pieces in batches:
                        yield pieces
            case "tokenize":
                yield await self.session.tokenize(*arguments)
            case "detokenize":
                yield await self.session.detokenize(*arguments)
            case "ping":
                yield None


async def _take(outbox: asyncio.Queue[bytes | None]) -> bytes | None:
    try:
        async with asyncio.timeout(fleet.HEARTBEAT_SECONDS):
            return await outbox.get()
    except TimeoutError:
        return fleet.HEARTBEAT
