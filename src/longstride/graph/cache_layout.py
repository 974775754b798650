"""The layers of a model's cache, in two groups: those that keep every token, and those that keep a window."""

from dataclasses import dataclass

from longstride import _native

NO_WINDOW = 2**31 - 1


@dataclass(eq=False)
class CacheLayer:
    heads: int  # none, for one plain vector for each token
    head_size: int
    reach: int = 0  # how far back its readers look: positions before the row's own
    format: _native.KvFormat = _native.KvFormat.q8  # of keys and values. Plain vectors are always f16


class CacheLayout:
    def __init__(self) -> None:
        self.layers: dict[str, CacheLayer] = {}

    @property
    def whole(self) -> list[CacheLayer]:
        windowed = self.windowed
        return [layer for layer in self.layers.values() if layer not in windowed]

    @property
    def windowed(self) -> list[CacheLayer]:
        """The sliding-window layers, or none if all are: the prefix cache is a trie of the others' pages."""
        attended = [layer for layer in self.layers.values() if layer.heads]
        windowed = [layer for layer in attended if layer.reach < NO_WINDOW]
        return windowed if len(windowed) < len(attended) else []

    @property
    def reach(self) -> int:
        return max((layer.reach for layer in self.windowed), default=0)

    def most_window_pages(self, max_rows: int) -> int:
        """Counts the pages that one sequence needs: its window, a pass's rows, and a part at each end."""
        return (self.reach + max_rows) // _native.PAGE_SLOTS + 3


def page_bytes(layers: list[CacheLayer]) -> int:
    return _native.KvStore.page_bytes(_shapes(layers), [x.format for x in layers]) if layers else 0


def make_store(layers: list[CacheLayer], pages: int) -> _native.KvStore:
    return _native.KvStore(_shapes(layers), pages, [layer.format for layer in layers])


def _shapes(layers: list[CacheLayer]) -> list[tuple[int, int]]:
    return [(layer.heads, layer.head_size) for layer in layers]
