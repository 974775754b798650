"""Earlier requests and their answers, for lookup to search. Each cache salt sees only its own."""

from collections import OrderedDict

from longstride import _native

_MAX_TOKENS = 1 << 18  # about 25 MB of index
_MAX_VOLUMES = 1024


class History:
    """Keeps texts in volumes, each of one salt, and drops the stalest volume when there is too much."""

    def __init__(self, max_tokens: int = _MAX_TOKENS) -> None:
        self.tokens = 0
        self._max_tokens = max_tokens
        self._volume_tokens = max_tokens // 4
        self._volumes: dict[str | None, list[_native.SuffixIndex]] = {}  # newest first
        self._salts: OrderedDict[_native.SuffixIndex, str | None] = OrderedDict()  # last written last

    def indexes(self, salt: str | None) -> list[_native.SuffixIndex]:
        return self._volumes.get(salt, [])

    def add(self, salt: str | None, tokens: list[int]) -> None:
        text = [*tokens, _native.END_OF_TEXT][-self._volume_tokens :]
        volumes = self._volumes.setdefault(salt, [])
        if not volumes or len(volumes[0]) + len(text) > self._volume_tokens:
            volumes.insert(0, _native.SuffixIndex())
            self._salts[volumes[0]] = salt
        volumes[0].extend(text)
        self._salts.move_to_end(volumes[0])
        self.tokens += len(text)
        while self.tokens > self._max_tokens or len(self._salts) > _MAX_VOLUMES:
            _, oldest = self._salts.popitem(last=False)
            self.tokens -= len(self._volumes[oldest].pop())
            if not self._volumes[oldest]:
                del self._volumes[oldest]
