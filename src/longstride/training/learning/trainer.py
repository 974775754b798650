"""A head in training: its steps, its tests and its checkpoints."""

import io
import random
import zipfile
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save

from longstride import checkpoints, machine
from longstride.errors import LongstrideError
from longstride.models.trained_head import HeadShape
from longstride.training.files import write_atomically
from longstride.training.learning import objective
from longstride.training.learning.batches import Batch, Vocabulary
from longstride.training.learning.device import autocast, choose_device
from longstride.training.learning.network import Network
from longstride.training.learning.optimizer import Optimizer
from longstride.training.samples import Entry, SampleStore

_BATCH_ROWS = 1024
_FITTING_ROWS = 32768
_RATE = 1e-3
_WARM_STEPS = 10
_MAX_PASSES = 16  # with a GPU or a small disk, more would only learn the samples by heart
# Later draft steps cost as much as the first, and have little to learn from until that is good.
_SHALLOW_SHARE = 0.6
_DEPTHS = (1, 2, 2, objective.DEPTH)


class Trainer:
    def __init__(
        self,
        shape: HeadShape,
        matrices: tuple[checkpoints.Tensor, checkpoints.Tensor],
        store: SampleStore,
        threads: int | None,
    ) -> None:
        torch.set_num_threads(threads or machine.usable_threads())
        torch.manual_seed(0)
        self._store = store
        self._vocabulary = Vocabulary(*matrices, choose_device())
        self._network = Network(shape).to(self._vocabulary.device)
        self._autocast = autocast(self._vocabulary.device)
        self._optimizer = Optimizer(self._network.parameters(), shape.hidden_size, self._autocast)
        self._entries = [entry for entry in store.entries if not entry.held_out]
        self._order: list[Entry] = []  # this pass's
        self._read = 0  # samples, over all passes
        self.shortlist = objective.choose_shortlist(store.favourites(), self._vocabulary.size)
        self.done = 0.0
        self.loss = 0.0  # a running mean

    @property
    def steps(self) -> int:
        return self._optimizer.steps

    @property
    def passes(self) -> float:
        return self._read / len(self._entries)

    def step(self, done: float) -> None:
        """Trains on one batch. `done`, the share of time spent, or that of epochs sets the learning rate."""
        if not self.steps:
            count = max(1, min(_FITTING_ROWS, self._store.rows) // _BATCH_ROWS)
            self._network.fit_linear_part(self._next_batch() for _ in range(count))
        self.done = min(max(done, self.passes / _MAX_PASSES), 1.0)
        depth = 1 if self.done < _SHALLOW_SHARE else _DEPTHS[self.steps % len(_DEPTHS)]
        with self._autocast:
            total, first = objective.loss(self._network, self._vocabulary, self._next_batch(), depth)
        if not total.isfinite():
            raise LongstrideError("Training failed: the loss is not finite.")
        torch.autograd.backward(total)
        torch.nn.utils.clip_grad_norm_(self._network.parameters(), 1.0)
        self._optimizer.step(_RATE * min((self.steps + 1) / _WARM_STEPS, 1, 1.5 * (1 - self.done)))
        self.loss += (first - self.loss) / min(self.steps, 20)

    def test(self) -> list[float]:
        held_out = (self._store.read(entry) for entry in self._store.entries if entry.held_out)
        texts = (self._vocabulary.batch([sample]) for sample in held_out)
        return objective.acceptance(self._network, self._vocabulary, texts, self.shortlist)

    def export(self) -> bytes:
        tensors = {
            name: values.to("cpu", torch.bfloat16) for name, values in self._network.state_dict().items()
        }
        return save(tensors | {"shortlist": torch.from_numpy(self.shortlist.astype(np.int32))})

    def save(self, path: Path) -> None:
        data, counts = io.BytesIO(), (self.steps, self._read, self.done, self.loss)
        torch.save((self._network.state_dict(), self._optimizer.state, counts), data)
        write_atomically(path, data.getbuffer())

    def load(self, path: Path) -> None:
        if not _is_whole(path):
            raise LongstrideError(
                f"{path} is damaged. Delete it, and run the command again: the samples are kept."
            )
        weights, self._optimizer.state, counts = torch.load(path, self._vocabulary.device, weights_only=True)
        self._network.load_state_dict(weights)
        self._optimizer.steps, self._read, self.done, self.loss = counts

    def _next_batch(self) -> Batch:
        chosen: list[Entry] = []
        while sum(entry.rows for entry in chosen) < _BATCH_ROWS and len(chosen) < len(self._entries):
            passes, place = divmod(self._read, len(self._entries))
            if place == 0 or not self._order:
                self._order = random.Random(passes).sample(self._entries, len(self._entries))
            chosen.append(self._order[place])
            self._read += 1
        return self._vocabulary.batch([self._store.read(entry) for entry in chosen])


def _is_whole(checkpoint: Path) -> bool:
    """Checks a file's checksums, since torch's errors do not tell damage from a lack of memory."""
    try:
        with zipfile.ZipFile(checkpoint) as archive:
            return archive.testzip() is None
    except (zipfile.BadZipFile, EOFError):
        return False
