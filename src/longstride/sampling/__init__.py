"""What a request asks for, and how each of its tokens is picked."""

from longstride.sampling.logprobs import TokenLogprob, read_logprob
from longstride.sampling.params import SamplingParams
from longstride.sampling.sampler import Sampler, SamplingDefaults

__all__ = ["Sampler", "SamplingDefaults", "SamplingParams", "TokenLogprob", "read_logprob"]
