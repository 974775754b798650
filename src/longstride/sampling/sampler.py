"""Picks a sequence's tokens, with the model's defaults for what its request leaves unset."""

import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from longstride import _native
from longstride.checkpoints import Config
from longstride.errors import FieldError, GenerationError, ModelError
from longstride.sampling.logprobs import not_finite
from longstride.sampling.params import SamplingParams, with_defaults

_CONFIG_KEYS = {
    "max_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
}


@dataclass(frozen=True)
class SamplingDefaults:
    params: SamplingParams
    eos_tokens: frozenset[int]
    vocabulary: int

    @classmethod
    def read(
        cls,
        config: Config,
        eos_tokens: Iterable[int],
        vocabulary: int,
        preset: Mapping[str, Any] | None = None,
    ) -> "SamplingDefaults":
        """Reads a generation config. `preset` has keywords for SamplingParams, which go before it."""
        values: dict[str, Any] = {name: config.get(key) for name, key in _CONFIG_KEYS.items()}
        if not config.flag("do_sample", True):
            values["temperature"] = 0.0
        try:
            params = SamplingParams(**values | dict(preset or {}))
        except FieldError as error:
            key = _CONFIG_KEYS.get(error.param or "")
            raise ModelError(f"{config.source}: {error.renamed(key) if key else error}") from error
        return cls(params, frozenset(token for token in eos_tokens if token < vocabulary), vocabulary)

    def fill(self, params: SamplingParams) -> SamplingParams:
        """`params` with these defaults, a seed, and every token that stops it in `stop_token_ids`."""
        for name in ("logit_bias", "stop_token_ids"):
            check_token_ids(getattr(params, name) or (), self.vocabulary, name)
        params = with_defaults(params, self.params)
        stops = {*(params.stop_token_ids or ()), *(() if params.ignore_eos else self.eos_tokens)}
        # 53 bits, so that the seed survives a JSON reader that has only doubles.
        seed = secrets.randbits(53) if params.seed in (None, -1) else params.seed
        return replace(params, seed=seed, stop_token_ids=sorted(stops))


def check_token_ids(tokens: Iterable[int], vocabulary: int, name: str) -> None:
    for token in tokens:
        if not 0 <= token < vocabulary:
            raise FieldError(
                f"Token id {token} in ", name, f" is outside the vocabulary, 0 to {vocabulary - 1}."
            )


class NothingAllowedError(GenerationError):
    """The mask and the ban on stop tokens leave nothing to pick."""


class Sampler:
    """Picks one sample's tokens, each from the logits, the parameters and the tokens before it alone."""

    def __init__(
        self,
        runtime: _native.Runtime,
        vocabulary: int,
        params: SamplingParams,
        prompt: list[int],
        sample: int,
    ) -> None:
        self._sampler = _native.Sampler(
            runtime,
            vocabulary,
            prompt,
            seed=(params.seed or 0) % 2**64,
            sample=sample,
            bias=list((params.logit_bias or {}).items()),
            repetition_penalty=params.repetition_penalty or 1.0,
            frequency_penalty=params.frequency_penalty or 0.0,
            presence_penalty=params.presence_penalty or 0.0,
            stop_tokens=params.stop_token_ids or (),
            first_stop_position=min(len(prompt) + (params.min_tokens or 0), 2**31 - 1),
            temperature=1.0 if params.temperature is None else params.temperature,
            top_k=max(params.top_k or 0, 0),
            top_p=1.0 if params.top_p is None else params.top_p,
            min_p=params.min_p or 0.0,
        )

    def contenders(
        self, logits: _native.Output, row: int, position: int, count: int
    ) -> list[tuple[int, float]]:
        """A draft model's best tokens, each with its logit plus the noise that `pick` will give it."""
        return self._sampler.contenders(logits, row, position, count)

    def pick(
        self, logits: _native.Output, row: int, position: int, mask: NDArray[np.int32] | None = None
    ) -> int:
        """The token at `position`, which then counts towards the penalties."""
        token = self._sampler.pick(logits, row, position, mask)
        if token == _native.NOT_FINITE:
            raise not_finite()
        if token == _native.NOTHING_ALLOWED:
            raise NothingAllowedError(f"The request's settings rule out every token at position {position}.")
        self.accept(token)
        return token

    def accept(self, token: int) -> None:
        """Counts a token of the answer towards the penalties."""
        self._sampler.accept(token)
