"""Which page of the KV cache holds what, and the sharing of prefixes."""

from longstride.cache.pages import PAGE_SLOTS, PagePool, PageTable, pages_for
from longstride.cache.states import StatePool
from longstride.cache.windows import WindowPool

__all__ = ["PAGE_SLOTS", "PagePool", "PageTable", "StatePool", "WindowPool", "pages_for"]
