"""The model that a head learns from, loaded so that its hidden states can be read back."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from longstride.checkpoints import Tensor
from longstride.engine.sequence import Sequence
from longstride.graph import Graph, Span, Value
from longstride.loading.load import make_engine, pack_model
from longstride.loading.options import EngineOptions
from longstride.loading.recording import Target, record_passes

_STATES = "teacher.states"


@dataclass(frozen=True)
class _Tap:
    """A head whose pass gives back the states that the model's left in the cache, as a real one sees them."""

    reads_every_row: bool = True

    def follow(self, g: Graph, states: Value) -> None:
        g.remember(_STATES, states)

    def logits(self, g: Graph) -> Value:
        return g.wanted_rows(g.previous(_STATES))


class Teacher:
    def __init__(self, target: Target, options: EngineOptions) -> None:
        self.model = pack_model(record_passes(target, _Tap(), target.weights), options)
        self.engine = make_engine(self.model, options)

    def states(self, sequence: Sequence, first: int) -> NDArray[np.float16]:
        """After each of a running sequence's tokens from `first` on, as far as the model has read."""
        tap, pool = self.model.head, self.engine.pool
        assert tap is not None
        end = sequence.cursor + 1  # a row is given the state of the one before it
        end = min(end, pool.grow(sequence.table, end))
        pages, parts = sequence.table.ids, [np.zeros((0, tap.vocabulary), np.float16)]
        for start in range(first + 1, end, tap.max_rows):
            rows = min(tap.max_rows, end - start)
            tap.run([Span([0] * rows, start + rows, (), pages, rows, window_pages=[0] * len(pages))])
            parts.append(tap.logits.array()[:rows].astype(np.float16))
        return np.concatenate(parts)


def vocabulary_matrices(target: Target) -> tuple[Tensor, Tensor]:
    """The embedding and the output head, which stay in the model's files."""
    model, weights = target.architecture, target.weights
    shape = model.vocabulary, model.hidden
    output = weights.output_name(*shape, tied=model.tied_head)
    return weights.tensor("model.embed_tokens.weight", *shape), weights.tensor(f"{output}.weight", *shape)
