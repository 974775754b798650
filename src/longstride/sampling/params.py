"""A request's sampling parameters, checked as they are made."""

import json
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any

from longstride.errors import FieldError

_LARGEST_COUNT = 2**31 - 1
MAX_SAMPLES = 4096

_INTEGER_RANGES = {
    "max_tokens": (0, _LARGEST_COUNT),
    "min_tokens": (0, _LARGEST_COUNT),
    "top_k": (-1, _LARGEST_COUNT),
    "seed": (-(2**63), 2**64 - 1),
    "n": (1, MAX_SAMPLES),
    "logprobs": (0, _LARGEST_COUNT),
    "prompt_logprobs": (0, _LARGEST_COUNT),
    "reasoning_budget": (0, _LARGEST_COUNT),
}
CONSTRAINTS = ("json_schema", "regex", "choice", "grammar")
_NUMBER_RANGES = {
    "temperature": (0, 100),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "frequency_penalty": (-2, 2),
    "presence_penalty": (-2, 2),
}
_WITH_DEFAULTS = ("max_tokens", "min_tokens", "top_k", "seed", "stop", *_NUMBER_RANGES)


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to generate. None leaves a value to the model's generation_config.json.

    Failing that, it is temperature 1 with no filter or penalty, until the context is full.
    """

    max_tokens: int | None = None
    min_tokens: int | None = None
    """No stop token is picked, and no stop string counts, until this many tokens are out."""
    temperature: float | None = None
    """0 is greedy."""
    top_k: int | None = None
    """0 or -1 is off."""
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    """Divides the logits of tokens in the prompt or the output."""
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = None
    seed: int | None = None
    n: int = 1
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    logprobs: int | None = None
    """How many top alternatives to report with each token; 0 reports the token's own logprob only."""
    prompt_logprobs: int | None = None
    json_schema: Mapping[str, Any] | type | str | None = None
    """A JSON Schema, its JSON text, or a pydantic class. {"type": "object"} is any JSON object."""
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None
    """Lark or GBNF."""
    reasoning_budget: int | None = None
    """The most tokens that a chat model may think for. Its reasoning is then closed, and it answers."""
    prediction: str | None = None
    """Text that much of the answer is expected to repeat, such as a file being edited. It only adds speed."""
    speculate: bool = True
    """False turns drafting off for this request. The answer is the same."""

    def __post_init__(self) -> None:
        values: dict[str, object] = {}
        for name, (low, high) in _INTEGER_RANGES.items():
            if getattr(self, name) is not None or name == "n":
                values[name] = _integer(name, getattr(self, name), low, high)
        for name, (least, most) in _NUMBER_RANGES.items():
            if getattr(self, name) is not None:
                values[name] = _number(name, getattr(self, name), least, most)
        for name in ("ignore_eos", "speculate"):
            if not isinstance(getattr(self, name), bool):
                raise _invalid(name, "True or False", getattr(self, name))
        if self.stop is not None:
            values["stop"] = _strings("stop", [self.stop] if isinstance(self.stop, str) else self.stop)
        if self.stop_token_ids is not None:
            ids = _items("stop_token_ids", self.stop_token_ids)
            values["stop_token_ids"] = tuple(_token_id("stop_token_ids", token) for token in ids)
        if self.logit_bias is not None:
            values["logit_bias"] = _bias(self.logit_bias)
        if len(given := [name for name in CONSTRAINTS if getattr(self, name) is not None]) > 1:
            raise FieldError(f"Give one constraint, not {' and '.join(given[:-1])} and ", given[-1], ".")
        if self.json_schema is not None:
            values["json_schema"] = _schema(self.json_schema)
        if self.choice is not None:
            values["choice"] = _strings("choice", self.choice)
            if not values["choice"]:
                raise _invalid("choice", "one string or more", self.choice)
        for name in ("regex", "grammar", "prediction"):
            if not isinstance(getattr(self, name), str | None):
                raise _invalid(name, "a string", getattr(self, name))
        for name, value in values.items():  # plain types, and copies that the caller cannot change
            object.__setattr__(self, name, value)
        if self.max_tokens is not None and (self.min_tokens or 0) > self.max_tokens:
            raise _invalid("min_tokens", f"at most max_tokens ({self.max_tokens})", self.min_tokens)

    @property
    def constrained(self) -> bool:
        """Whether a schema, regex, choice or grammar holds the answer."""
        return any(getattr(self, name) is not None for name in CONSTRAINTS)


def with_defaults(params: SamplingParams, defaults: SamplingParams) -> SamplingParams:
    """Fills in the limits, filters, penalties, seed and stop strings that `params` leaves unset."""
    values = {name: getattr(defaults, name) for name in _WITH_DEFAULTS if getattr(params, name) is None}
    limit, least = values.get("max_tokens", params.max_tokens), values.get("min_tokens", params.min_tokens)
    if limit is not None and (least or 0) > limit:  # a default yields to what the request itself says
        values["max_tokens"] = values["min_tokens"] = least if params.max_tokens is None else limit
    return replace(params, **values) if any(value is not None for value in values.values()) else params


def _invalid(name: str, expected: str, value: object) -> FieldError:
    return FieldError("", name, f" must be {expected}, not {reprlib.repr(value)}.")


def _integer(name: str, value: object, low: int, high: int) -> int:
    if isinstance(value, Integral) and not isinstance(value, bool) and low <= int(value) <= high:
        return int(value)
    raise _invalid(name, f"an integer from {low} to {high}", value)


def _number(name: str, value: Any, low: float, high: float) -> float:
    if isinstance(value, Real) and not isinstance(value, bool) and value <= high and not value < low:
        return float(value)
    raise _invalid(name, f"a number from {low} to {high}", value)


def _token_id(name: str, value: object) -> int:
    if isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 0:
        return int(value)
    raise FieldError("", name, f" holds {reprlib.repr(value)}, which is not a token id.")


def _items(name: str, values: object) -> list[object]:
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise _invalid(name, "a list", values)
    return list(values)


def _strings(name: str, values: object) -> tuple[object, ...]:
    strings = _items(name, values)
    if not all(isinstance(string, str) and string for string in strings):
        raise _invalid(name, "a list of strings, none of them empty", values)
    return tuple(strings)


def _schema(given: Any) -> dict[str, Any]:
    source = given.model_json_schema() if hasattr(given, "model_json_schema") else given
    try:
        text = source if isinstance(source, str) else json.dumps(source, allow_nan=False, default=dict)
        schema = json.loads(text)
    except (TypeError, ValueError, RecursionError) as error:
        raise FieldError("", "json_schema", f" is not JSON or a pydantic class: {error}.") from error
    if not isinstance(schema, dict):
        raise _invalid("json_schema", "a JSON object or a pydantic class", given)
    return schema


def _bias(bias: object) -> dict[int, float]:
    if not isinstance(bias, Mapping):
        raise _invalid("logit_bias", "a mapping from token ids to numbers", bias)
    return {_token_id("logit_bias", token): _number("logit_bias", n, -100, 100) for token, n in bias.items()}
