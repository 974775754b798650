"""Receives request bodies, within limits on time and on the memory that they take together."""

import asyncio
from collections.abc import AsyncIterator

from longstride.protocols import limits
from longstride.protocols.body import picture_bytes
from longstride.protocols.errors import ApiError


class Uploads:
    """Counts the large bodies of all requests in progress. Small ones are never turned away.

    When there is no room, the unfinished upload that has been silent longest gives way. So stalled uploads
    cannot keep out a live one of any size.
    """

    def __init__(self) -> None:
        self.held: dict[Upload, int] = {}  # the bytes of each, the longest silent first
        self._total = 0

    def hold(self, upload: "Upload", size: int) -> None:
        self.release(upload)
        while self._total + size > limits.ALL_BODIES_BYTES:
            stalled = next((other for other in self.held if other.is_receiving), None)
            if stalled is None:
                raise _no_room()
            stalled.give_way()
        self.held[upload] = size
        self._total += size

    def release(self, upload: "Upload") -> None:
        self._total -= self.held.pop(upload, 0)


class Upload:
    """One request's body. It counts until `close`, since what is parsed from it lives as long."""

    def __init__(self, uploads: Uploads) -> None:
        self.is_receiving = False
        self._uploads = uploads
        self._timeout = asyncio.timeout(None)
        self._gave_way = False

    async def read(self, chunks: AsyncIterator[bytes], content_length: str) -> bytearray:
        _check_size(int(content_length) if content_length.isdecimal() else 0)
        now, body = asyncio.get_running_loop().time, bytearray()
        deadline = now() + limits.TRANSFER_SECONDS
        self.is_receiving = True
        try:
            async with asyncio.timeout(limits.SILENCE_SECONDS) as self._timeout:
                async for chunk in chunks:
                    if self._gave_way or self._timeout.expired():
                        raise TimeoutError
                    body += chunk
                    _check_size(len(body))
                    self.hold(len(body))
                    self._timeout.reschedule(min(deadline, now() + limits.SILENCE_SECONDS))
        except BaseException as error:
            body.clear()  # the traceback would keep it until the next collection
            if isinstance(error, TimeoutError):
                raise _no_room() if self._gave_way else _too_slow() from None
            raise
        finally:
            self.is_receiving = False
        return body

    def hold(self, size: int) -> None:
        if size > limits.SMALL_BODY_BYTES:
            self._uploads.hold(self, size)

    def give_way(self) -> None:
        self._gave_way = True
        if not self._timeout.expired():
            self._timeout.reschedule(0)
        self.close()

    def close(self) -> None:
        self._uploads.release(self)


def check_text_size(body: bytearray) -> None:
    """Refuses a large body unless it is large for its pictures. This reads all of it."""
    if len(body) > limits.BODY_BYTES and len(body) - picture_bytes(body) > limits.BODY_BYTES:
        raise _too_large()


def _check_size(size: int) -> None:
    if size > limits.BODY_BYTES_WITH_PICTURES:
        raise _too_large()


def _too_large() -> ApiError:
    message = (
        f"The body is over the limit of {limits.BODY_BYTES} bytes, "
        f"or {limits.BODY_BYTES_WITH_PICTURES} with its pictures."
    )
    return ApiError(message, 413)


def _too_slow() -> ApiError:
    message = (
        f"The body did not arrive in time. It may pause for {limits.SILENCE_SECONDS:g} s, "
        f"and take {limits.TRANSFER_SECONDS:g} s in all."
    )
    return ApiError(message, 408)


def _no_room() -> ApiError:
    message = (
        f"Requests in progress have reached the limit of {limits.ALL_BODIES_BYTES} bytes. Try again shortly."
    )
    return ApiError(message, 429, code="rate_limit_exceeded")
