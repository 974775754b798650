"""A trie of pages: the path to a page spells the content whose keys and values it continues."""

from bisect import bisect_left, insort
from operator import attrgetter

_content_of = attrgetter("content")


class Page:
    __slots__ = ("children", "content", "id", "parent", "users", "window_id", "window_users")

    def __init__(self, page_id: int) -> None:
        self.id = page_id
        self.users = 0
        self.window_id: int | None = None  # its window page, while that is kept
        self.window_users = 0
        self.parent: Page | None = None  # None while it is not in the trie
        self.content: tuple[int, ...] = ()
        self.children: list[Page] = []  # sorted by content; only a full page has any

    def closest_child(self, content: tuple[int, ...]) -> tuple["Page | None", int]:
        """Finds the child that shares the most leading slots with `content`, and how many."""
        at = bisect_left(self.children, content, key=_content_of)
        best, most = None, 0
        for child in self.children[max(at - 1, 0) : at + 1]:  # in sorted order, it is a neighbour
            if (count := _common_length(child.content, content)) > most:
                best, most = child, count
        return best, most


class _Root(Page):
    __slots__ = ("namespace",)

    def __init__(self, namespace: bytes) -> None:
        super().__init__(-1)
        self.namespace = namespace


class PrefixTrie:
    """The cached pages. Each namespace has its own root, so no page is ever found under another."""

    def __init__(self) -> None:
        self._roots: dict[bytes, _Root] = {}

    def root(self, namespace: bytes) -> Page:
        return self._roots.get(namespace) or _Root(namespace)

    def link(self, parent: Page, page: Page, content: tuple[int, ...]) -> None:
        page.parent, page.content = parent, content
        insort(parent.children, page, key=_content_of)
        if isinstance(parent, _Root):
            self._roots[parent.namespace] = parent

    def unlink(self, page: Page) -> None:
        """Takes a leaf out of the trie, if it is in it."""
        parent, page.parent = page.parent, None
        if parent is None:
            return
        del parent.children[bisect_left(parent.children, page.content, key=_content_of)]
        if isinstance(parent, _Root) and not parent.children:
            del self._roots[parent.namespace]


def _common_length(a: tuple[int, ...], b: tuple[int, ...]) -> int:
    if a == b:
        return len(a)
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
