"""Turns samples into tensors, with the rows of the model's vocabulary matrices that they need."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from longstride import checkpoints
from longstride.training.samples import Sample


@dataclass(frozen=True)
class Batch:
    """A batch of texts, packed end to end. Each lacks its first token, which no state comes before."""

    lengths: list[int]
    tokens: Tensor
    embedded: Tensor
    before: Tensor  # the model's states, before each row's token
    after: Tensor
    candidates: Tensor  # for the token after each row's

    @property
    def positions(self) -> Tensor:
        """The position of each row in its text."""
        return torch.cat([torch.arange(length, device=self.tokens.device) for length in self.lengths])


class Vocabulary:
    """The model's embedding and output matrices, read by the row: whole, they could take gigabytes."""

    def __init__(
        self, embedding: checkpoints.Tensor, output: checkpoints.Tensor, device: torch.device
    ) -> None:
        self.size, self.hidden = output.shape
        self.device = device
        self._embedding = embedding
        self._output = output

    def output(self, tokens: Tensor) -> Tensor:
        return self._rows(self._output, tokens.cpu().numpy())

    def batch(self, samples: Sequence[Sample]) -> Batch:
        def joined(parts: list[NDArray[np.generic]], dtype: torch.dtype) -> Tensor:
            return torch.from_numpy(np.concatenate(parts)).to(self.device, dtype)

        tokens = joined([sample.tokens[1:] for sample in samples], torch.long)
        return Batch(
            [len(sample.tokens) - 1 for sample in samples],
            tokens,
            self._rows(self._embedding, tokens.cpu().numpy()),
            joined([sample.states[:-1] for sample in samples], torch.float32),
            joined([sample.states[1:] for sample in samples], torch.float32),
            joined([sample.candidates[1:] for sample in samples], torch.long),
        )

    def _rows(self, matrix: checkpoints.Tensor, tokens: NDArray[np.intp]) -> Tensor:
        return torch.from_numpy(matrix.rows(tokens).to_float32()).to(self.device)
