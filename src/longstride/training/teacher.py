"""The model that a head learns from, loaded so that its hidden states can be read back."""

import numpy as np
from numpy.typing import NDArray

from longstride.checkpoints import Tensor
from longstride.engine.sequence import Sequence
from longstride.graph import Graph, Program, Span
from longstride.loading.load import make_engine, pack_model
from longstride.loading.options import EngineOptions
from longstride.loading.recording import Target, record_passes
from longstride.models.decoder import FINAL_NORM

_STATES = "teacher.states"


class Teacher:
    """An engine whose program has the final hidden states as an output.

    They are kept in the KV cache too, since rows that hit the prefix cache are never computed again.
    """

    def __init__(self, target: Target, options: EngineOptions) -> None:
        recording = record_passes(target, None, target.weights, outputs=[FINAL_NORM])
        graph = recording.target.graph
        graph.remember(_STATES, graph.outputs[FINAL_NORM])
        self.model = pack_model(recording, options)
        self.engine = make_engine(self.model, options)
        reader, program = Graph(target.weights, beside=graph), self.model.program
        reader.outputs[_STATES] = reader.previous(_STATES)
        self._reader = Program(reader, program.runtime, pages=0, max_rows=program.max_rows, beside=program)

    def states(self, sequence: Sequence, first: int) -> NDArray[np.float16]:
        """Returns the state after each of a running sequence's cached tokens, from `first` on."""
        reader, out = self._reader, self._reader.outputs[_STATES].array()
        end = sequence.cursor + 1  # a row is given the state of the one before it
        end = min(end, self.engine.pool.grow(sequence.table, end))
        pages, parts = sequence.table.ids, [out[:0].astype(np.float16)]
        for start in range(first + 1, end, reader.max_rows):
            rows = min(reader.max_rows, end - start)
            reader.run([Span([0] * rows, start + rows, (), pages, 0, window_pages=[0] * len(pages))])
            parts.append(out[:rows].astype(np.float16))
        return np.concatenate(parts)


def vocabulary_matrices(target: Target) -> tuple[Tensor, Tensor]:
    """Returns the embedding and the output head, which stay in the model's files."""
    model, weights = target.architecture, target.weights
    shape = model.vocabulary, model.hidden
    output = weights.output_name(*shape, tied=model.tied_head)
    return weights.tensor("model.embed_tokens.weight", *shape), weights.tensor(f"{output}.weight", *shape)
