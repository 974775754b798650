"""Keeps the engine fed with the requests that have no record yet, and writes each answer's."""

import asyncio
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from longstride.batch import pictures, records
from longstride.batch.identity import Identity, row_digest
from longstride.batch.items import Item
from longstride.batch.observer import Observer
from longstride.batch.output import Output
from longstride.batch.requests import Call, Request, custom_id
from longstride.batch.source import Source
from longstride.engine.scheduler import Limits
from longstride.errors import RequestError
from longstride.loading.vision import Vision
from longstride.protocols.errors import ApiError
from longstride.protocols.fields import Json
from longstride.session.embedding import EncoderSession
from longstride.session.session import Session

# A second batch waits behind the one that runs, so that a place is filled in the step after it is freed.
_WINDOW = 2 * Limits().sequences
_CHARACTERS_A_PLACE = 1 << 16  # a huge request takes several places, which bounds the text in memory
_BYTES_A_PLACE = 1 << 20  # of pictures
_TICK_SECONDS = 0.5
_SYNC_SECONDS = 5


@dataclass(frozen=True)
class Feeder:
    session: Session | EncoderSession
    source: Source
    output: Output
    identity: Identity
    flags: dict[str, Any]
    read: Callable[[Item], Request]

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
            if isinstance(self.session, EncoderSession):
                observer.advanced(self.session.packer.tokens)
            else:
                observer.advanced((await self.session.stats()).generated_tokens)
            if time.monotonic() > synced + _SYNC_SECONDS:
                self.output.check_place()
                self.output.sync()
                synced = time.monotonic()

    def _pending(self) -> Iterator[tuple[int, Item]]:
        return ((index, item) for index, item in enumerate(self.source.items()) if index not in self.output)

    def _start(self, index: int, item: Item) -> tuple[asyncio.Future[Json], int]:
        place = records.Place(index, item.line, custom_id(item), row_digest(item))
        try:
            call = Call(self.read(item), self.session, self.flags, index)
        except RequestError as error:
            return _ready(records.unreadable(place, self.identity, str(error), error.param)), 1
        except ApiError as error:
            return _ready(records.refused(place, self.identity, error)), 1
        picture_bytes = sum(map(len, call.pictures))
        characters = max(0, len(item.text) - picture_bytes)
        places = max(call.choices, characters // _CHARACTERS_A_PLACE, picture_bytes // _BYTES_A_PLACE)
        return asyncio.create_task(self._answer(place, call)), places

    async def _answer(self, place: records.Place, call: Call) -> Json:
        try:
            record = records.answered(place, self.identity, await call.reply())
        except ApiError as error:
            return records.refused(place, self.identity, error)
        if call.pictures:
            record["pictures"] = pictures.describe(call.pictures, self._encoder)
        return record

    @cached_property
    def _encoder(self) -> str | None:
        vision = self.session.model.vision if isinstance(self.session, Session) else None
        return pictures.encoder_digest(vision.recording) if isinstance(vision, Vision) else None


def _ready(record: Json) -> asyncio.Future[Json]:
    future: asyncio.Future[Json] = asyncio.Future()
    future.set_result(record)
    return future
