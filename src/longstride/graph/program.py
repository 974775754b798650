"""Turns a recorded graph into a native program: packs its weights and lays out its buffers."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TypeAlias

from longstride import _native
from longstride.checkpoints.packing import StackedWeights
from longstride.graph.recorder import Buffer, Graph, Value

# One sequence's part of a pass: (tokens, chain, parents, page table, wanted).
# Its slots hold `chain` tokens in order, then a draft node for each of `parents` (an earlier node, or -1 for
# the end of the chain). `tokens` are those of its last slots, and the last `wanted` of them get logits.
Span: TypeAlias = tuple[Sequence[int], int, Sequence[int], Sequence[int], int]


class Program:
    """A model, ready to run. After `run`, `logits` holds the wanted rows of all spans, in order."""

    def __init__(
        self,
        graph: Graph,
        logits: Value,
        runtime: _native.Runtime,
        *,
        pages: int,
        max_rows: int,
        advance: Callable[[float], None] = lambda _: None,
    ) -> None:
        self.runtime = runtime
        self.store = _native.KvStore(graph.kv_layers, pages)
        self.vocabulary = logits.width
        self.max_rows = max_rows
        self.weight_bytes, self.page_bytes = graph.weight_bytes, graph.page_bytes
        self._native = _native.Program(runtime, self.store, max_rows, max_rows)
        matrices = {
            weights: weights.pack(runtime, advance) for stacks in graph.weights.values() for weights in stacks
        }
        buffers = self._share_buffers(graph, logits)

        def view(value: Value) -> _native.View:
            return _native.View(buffers[value.buffer], value.start, value.width)

        def bind(argument: object) -> object:
            if isinstance(argument, Value):
                return view(argument)
            return matrices[argument] if isinstance(argument, StackedWeights) else argument

        for op in graph.ops:
            op.method(self._native, *map(bind, op.arguments))
        self.logits = self._native.output(view(logits))

        # Every pass reads these whole; an embedding that is not also the head is only looked up.
        streamed = [
            argument
            for op in graph.ops
            for argument in op.arguments
            if op.method == _native.Program.linear and isinstance(argument, StackedWeights)
        ]
        self.streamed_matrices = [matrices[weights] for weights in streamed]
        self.streamed_bytes = sum(weights.packed_bytes for weights in streamed)

    def run(self, spans: Sequence[Span]) -> bool:
        """One pass, without the GIL. False if it was abandoned."""
        return self._native.run(spans)

    def abandon(self) -> None:
        """From any thread: cuts this pass and all later ones short."""
        self._native.abandon()

    @property
    def seconds(self) -> list[float]:
        """What the last pass spent on matrix products, on attention, and on everything else."""
        return self._native.seconds

    def _share_buffers(self, graph: Graph, output: Value) -> dict[Buffer, int]:
        """Gives each buffer the memory of one that is no longer read, so that activations stay in cache."""
        used_by_op = [
            dict.fromkeys(argument.buffer for argument in op.arguments if isinstance(argument, Value))
            for op in graph.ops
        ]
        last_use = {buffer: index for index, used in enumerate(used_by_op) for buffer in used}
        last_use[output.buffer] = len(graph.ops)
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
