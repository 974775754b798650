"""Hands the sampler logits of a test's own choosing."""

import numpy as np

from longstride import SamplingParams, _native
from longstride.sampling import Sampler


class Logits:
    """One row of a program's output that no model writes."""

    def __init__(self, values, isa=None):
        self.runtime = _native.Runtime(isa or _native.instruction_sets()[0], 1)
        program = _native.Program(self.runtime, _native.KvStore([(1, 2)], 1), 1, 1, 0)
        self.output = program.output(_native.View(program.add_buffer(len(values), True), 0, len(values)))
        self.output.array()[0] = values
        self.values = self.output.array()[0].astype(np.float64)

    def sampler(self, prompt=(), sample=0, **settings):
        params = SamplingParams(**{"seed": 0} | settings)
        return Sampler(self.runtime, len(self.values), params, list(prompt), sample)

    def pick(self, position=0, **settings):
        return self.sampler(**settings).pick(self.output, 0, position)

    def picks(self, count, **settings):
        """One sequence's picks, at positions from 0."""
        sampler = self.sampler(**settings)
        return np.array([sampler.pick(self.output, 0, position) for position in range(count)])
