"""Which part of a large output head a drafter scores for one sequence, beyond the commonest tokens."""

from longstride._native import PANEL

_MOST_PANELS = 1024  # as many again as Qwen3.5's common tokens


class Shortlist:
    """The panels that hold the context's rarer tokens: a panel costs what one of its tokens would."""

    def __init__(self, common: int) -> None:
        self._common = common
        self._panels: dict[int, None] = {}  # least recently seen first
        self._read = 0

    def after(self, tokens: list[int]) -> list[int]:
        """`tokens` only grows from call to call."""
        panels = self._panels
        for token in tokens[self._read :]:
            if token >= self._common:
                panels.pop(token // PANEL, None)
                panels[token // PANEL] = None
        self._read = len(tokens)
        listed = list(panels)
        for panel in listed[:-_MOST_PANELS]:
            del panels[panel]
        return listed[-_MOST_PANELS:]
