"""Earlier requests and their answers, for lookup to search. Each cache salt sees only its own."""

from collections import deque

from longstride import _native

_MOST_TOKENS = 1 << 18  # about 25 MB of index
_MOST_VOLUMES = 1024


class History:
    """Texts go into volumes, each of one salt. When there is too much, the oldest volume goes."""

    def __init__(self, most_tokens: int = _MOST_TOKENS) -> None:
        self.tokens = 0
        self._most_tokens = most_tokens
        self._volume_tokens = most_tokens // 4
        self._volumes: dict[str | None, list[_native.SuffixIndex]] = {}  # newest first
        self._ages: deque[str | None] = deque()  # the salt of each volume, oldest first

    def indexes(self, salt: str | None) -> list[_native.SuffixIndex]:
        return self._volumes.get(salt, [])

    def add(self, salt: str | None, tokens: list[int]) -> None:
        text = [*tokens, _native.END_OF_TEXT][-self._volume_tokens :]
        volumes = self._volumes.setdefault(salt, [])
        if not volumes or len(volumes[0]) + len(text) > self._volume_tokens:
            volumes.insert(0, _native.SuffixIndex())
            self._ages.append(salt)
        volumes[0].extend(text)
        self.tokens += len(text)
        while self.tokens > self._most_tokens or len(self._ages) > _MOST_VOLUMES:
            oldest = self._ages.popleft()
            self.tokens -= len(self._volumes[oldest].pop())
            if not self._volumes[oldest]:
                del self._volumes[oldest]
