"""The CPU back end: packs a graph's weights, lays out its buffers and lowers its ops to native code."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from longstride import _native
from longstride.checkpoints.packing import StackedWeights
from longstride.graph.adapters import FittedAdapter, LoadedAdapter
from longstride.graph.cache_layout import CacheLayer, make_store
from longstride.graph.ops import Buffer, Experts, Reach, Routing, Value
from longstride.graph.recorder import PICTURES, Graph, packed_bytes


class Span(NamedTuple):
    """The part of a forward pass that belongs to one sequence.

    Its slots hold `chain` tokens in order, then a draft node for each of `parents`: an earlier node, or -1
    for the end of the chain. `tokens` are those of its last slots, and the last `wanted` of them get logits.
    """

    tokens: Sequence[int]
    chain: int
    parents: Sequence[int]
    pages: Sequence[int]
    wanted: int
    state: int = 0  # for recurrent layers. It holds the slots before `tokens`, and is left at the chain's end
    saves: Sequence[tuple[int, int]] = ()  # a length of the chain, and a state to copy it to there
    shortlist: Sequence[int] = ()  # panels of the output head, for a program that scores only some
    window_pages: Sequence[int] = ()  # the page table of the sliding-window layers, if there are any
    adapter: int = 0  # the number of one of the program's adapters, or 0 for none
    grids: Sequence[_native.Grid] = ()  # the slots of its pictures' tiles, in order


class Program:
    """A graph that is ready to run. After `run`, each of `outputs` holds the rows of all spans, in order."""

    def __init__(
        self,
        graph: Graph,
        runtime: _native.Runtime,
        *,
        pages: int,
        max_rows: int,
        window_pages: int = 0,
        states: int = 1,
        beside: "Program | None" = None,
        adapters: Mapping[str | None, FittedAdapter] = {},
        advance: Callable[[float], None] = lambda _: None,
    ) -> None:
        """Lowers `graph`. A program `beside` another shares its cache, and the weights that both read."""
        self.runtime = runtime
        whole, windowed = graph.layout.whole, graph.layout.windowed
        self.store: _native.KvStore = beside.store if beside else make_store(whole, pages)
        self.window_store: _native.KvStore | None = None
        if windowed:
            self.window_store = beside.window_store if beside else make_store(windowed, window_pages or pages)
        self.window_reach = graph.layout.reach
        self.most_window_pages = graph.layout.most_window_pages(max_rows)
        self.vocabulary = graph.outputs["logits"].width if "logits" in graph.outputs else 0
        self.common_tokens, self.listed_tokens = graph.common_tokens, graph.listed_tokens
        self.max_rows = max_rows
        self.weight_bytes, self.page_bytes = packed_bytes([graph]), graph.page_bytes
        self.states = states if graph.state_bytes else 0
        self._native = _native.Program(
            runtime, self.store, max_rows, max_rows, self.states, self.window_store
        )
        self._matrices: dict[StackedWeights, _native.Matrix] = dict(beside._matrices) if beside else {}
        for op in graph.ops:
            for weights in op.weights():
                if weights not in self._matrices:
                    self._matrices[weights] = weights.pack(runtime, advance)
        for table in graph.lookups.values():
            table.record_checksums()
        graph.weights.checkpoint.require_unchanged()
        self.adapters, updates = _pack_adapters(adapters, runtime, advance)
        buffers = self._share_buffers(graph)

        def view(value: Value) -> _native.View:
            return _native.View(buffers[value.buffer], value.start, value.width)

        def bind(argument: object) -> object:
            if isinstance(argument, Value):
                return view(argument)
            if isinstance(argument, CacheLayer):
                return [*whole, *windowed].index(argument)
            if isinstance(argument, Reach):
                return _native.Reach(*argument)
            if isinstance(argument, Routing):
                return _native.Routing(*argument)
            if isinstance(argument, Experts):
                return [[self._matrices[weights] for weights in own] for own in argument.matrices]
            return self._matrices[argument] if isinstance(argument, StackedWeights) else argument

        for op in graph.ops:
            kind, arguments = str(op.kind), [*map(bind, op.arguments)]
            if kind == "linear" and (own := updates.get(next(op.weights()))):
                kind, arguments = "adapted_linear", [*arguments, own]
            getattr(self._native, kind)(*arguments)
        self.outputs = {name: self._native.output(view(x)) for name, x in graph.outputs.items()}
        self._inputs = {name: self._native.output(view(x)).array() for name, x in graph.inputs.items()}
        # Before a pass, the caller puts here the vector of each row that lies in a grid.
        self.picture_rows = self._inputs.pop(PICTURES, np.empty((0, 0), np.float32))
        self._lookups = graph.lookups

        # What a pass of one row reads whole. An embedding that is not also the head is only looked up.
        products = [op for op in graph.ops if op.kind in ("linear", "mix_experts")]
        streamed = [weights for op in products for weights in op.weights(for_one_row=True)]
        self.streamed_matrices = [self._matrices[weights] for weights in streamed]
        self.streamed_bytes = sum(weights.packed_bytes for weights in streamed)

    @cached_property
    def logits(self) -> _native.Output:
        return self.outputs["logits"]

    def run(self, spans: Sequence[Span], inputs: Mapping[str, NDArray[np.float32]] = {}) -> bool:
        """Runs one pass, without the GIL, on a row of each input for each token. False if abandoned.

        If a table that stays in its file has changed there, it raises ModelError before it writes anything.
        """
        for name, rows in self._inputs.items():
            tokens = np.array([token for span in spans for token in span.tokens], np.intp)
            given = self._lookups[name].rows(tokens).to_float32() if name in self._lookups else inputs[name]
            rows[: len(tokens)] = given.reshape(len(tokens), rows.shape[1])  # or one row would be broadcast
        return self._native.run(spans)

    def keep_path(self, span: Span, path: Sequence[int]) -> None:
        """Makes a path of nodes, from a span of the last pass, the next tokens of its chain."""
        self.store.keep_path(span.pages, span.chain, path)
        if self.window_store:
            self.window_store.keep_path(span.window_pages, span.chain, path)
        self._native.keep_path(span.state, path)

    def copy_state(self, source: int, target: int) -> None:
        self._native.copy_state(source, target)

    @property
    def state_bytes(self) -> int:
        return self._native.state_bytes

    def read_state(self, state: int, out: NDArray[np.uint8]) -> None:
        """Copies out a state that no pass is using. Any thread may call it, as it may `write_state`."""
        self._native.read_state(state, out)

    def write_state(self, state: int, data: NDArray[np.uint8]) -> None:
        self._native.write_state(state, data)

    def abandon(self) -> None:
        """Cuts this pass and all later ones short. Any thread may call it."""
        self._native.abandon()

    @property
    def seconds(self) -> list[float]:
        """The time that the last pass spent on matrix products, on attention, and on everything else."""
        return self._native.seconds

    def _share_buffers(self, graph: Graph) -> dict[Buffer, int]:
        """Gives each buffer the memory of one that is no longer read, so that activations stay in cache."""
        used_by_op = [dict.fromkeys(value.buffer for value in graph.inputs.values())] + [
            dict.fromkeys(argument.buffer for argument in op.arguments if isinstance(argument, Value))
            for op in graph.ops
        ]
        last_use = {buffer: index for index, used in enumerate(used_by_op) for buffer in used}
        last_use |= {value.buffer: len(used_by_op) for value in graph.outputs.values()}
        spare: dict[tuple[int, bool], list[int]] = defaultdict(list)
        placed: dict[Buffer, int] = {}
        for index, used in enumerate(used_by_op):
            for buffer in used:
                if buffer not in placed:
                    shape = buffer.width, buffer.narrowed
                    placed[buffer] = spare[shape].pop() if spare[shape] else self._native.add_buffer(*shape)
            for buffer in used:
                if last_use[buffer] == index:
                    spare[buffer.width, buffer.narrowed].append(placed[buffer])
        return placed


def _pack_adapters(
    adapters: Mapping[str | None, FittedAdapter], runtime: _native.Runtime, advance: Callable[[float], None]
) -> tuple[dict[str | None, LoadedAdapter], dict[StackedWeights, list[tuple[int, int, _native.LowRank]]]]:
    """Numbers the distinct adapters from 1. Returns them by name, and the native updates of each product."""
    numbers = {fitted: number for number, fitted in enumerate(dict.fromkeys(adapters.values()), 1)}
    updates = defaultdict(list)
    for fitted, number in numbers.items():
        for stack, panel, weights in fitted.pack(runtime):
            updates[stack].append((number, panel, weights))
        advance(fitted.packed_bytes)
    loaded = {
        name: LoadedAdapter(numbers[fitted], fitted.adapter.digest, fitted.changes_vision)
        for name, fitted in adapters.items()
    }
    return loaded, updates
