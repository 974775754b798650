"""The sampling settings for a person who has chosen none."""

from dataclasses import replace

from longstride.sampling.params import SamplingParams


def with_usual_sampling(params: SamplingParams, defaults: SamplingParams) -> SamplingParams:
    """Gives usual settings where nobody has chosen any: the whole vocabulary at temperature 1 rambles."""
    names = ("temperature", "top_k", "top_p", "min_p")
    if any(getattr(source, name) is not None for source in (params, defaults) for name in names):
        return params
    return replace(params, temperature=0.8, top_k=40, min_p=0.05)
