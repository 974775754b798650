"""A trie of pages: the path to a page spells the tokens whose keys and values it continues."""

from bisect import bisect_left, insort
from operator import attrgetter

_tokens_of = attrgetter("tokens")


class Page:
    __slots__ = ("children", "companion", "companion_users", "id", "parent", "tokens", "users")

    def __init__(self, page_id: int) -> None:
        self.id = page_id
        self.users = 0
        self.companion: int | None = None  # the same tokens in sliding-window layers, while they are kept
        self.companion_users = 0
        self.parent: Page | None = None  # None while it is not in the trie
        self.tokens: tuple[int, ...] = ()
        self.children: list[Page] = []  # sorted by tokens; only a full page has any

    def closest_child(self, tokens: tuple[int, ...]) -> tuple["Page | None", int]:
        """The child that starts with the most of `tokens`, and how many."""
        at = bisect_left(self.children, tokens, key=_tokens_of)
        best, most = None, 0
        for child in self.children[max(at - 1, 0) : at + 1]:  # in sorted order, it is a neighbour
            if (count := _common_length(child.tokens, tokens)) > most:
                best, most = child, count
        return best, most


class _Root(Page):
    __slots__ = ("salt",)

    def __init__(self, salt: str | None) -> None:
        super().__init__(-1)
        self.salt = salt


class PrefixTrie:
    """Each salt has its own root, so no page is ever found under another."""

    def __init__(self) -> None:
        self._roots: dict[str | None, _Root] = {}

    def root(self, salt: str | None) -> Page:
        return self._roots.get(salt) or _Root(salt)

    def link(self, parent: Page, page: Page, tokens: tuple[int, ...]) -> None:
        page.parent, page.tokens = parent, tokens
        insort(parent.children, page, key=_tokens_of)
        if isinstance(parent, _Root):
            self._roots[parent.salt] = parent

    def unlink(self, page: Page) -> None:
        """Takes a leaf out of the trie, if it is in it."""
        parent, page.parent = page.parent, None
        if parent is None:
            return
        del parent.children[bisect_left(parent.children, page.tokens, key=_tokens_of)]
        if isinstance(parent, _Root) and not parent.children:
            del self._roots[parent.salt]


def _common_length(a: tuple[int, ...], b: tuple[int, ...]) -> int:
    if a == b:
        return len(a)
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
