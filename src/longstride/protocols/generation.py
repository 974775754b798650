"""The fields that every generating route takes, under our names for them."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from longstride.errors import RequestError
from longstride.protocols import limits
from longstride.protocols.content import Content
from longstride.protocols.fields import Body, Fields, Items, string_as
from longstride.protocols.formats import ANY_OBJECT, ResponseFormat, Schema
from longstride.protocols.reply import Reply
from longstride.protocols.spellings import NO_LIMIT
from longstride.sampling import SamplingParams
from longstride.session.events import Started
from longstride.session.prompt import BAN
from longstride.session.query import Prompt, Query

_UNLIMITED = 2**31 - 1
_PASSED_ON = (
    "temperature", "top_p", "top_k", "min_p", "repetition_penalty", "frequency_penalty", "presence_penalty",
    "seed", "max_tokens", "min_tokens", "stop", "stop_token_ids", "ignore_eos", "reasoning_budget",
    "speculate",
)  # fmt: skip


def _as_count(value: object) -> object:
    return _UNLIMITED if type(value) is int and value in NO_LIMIT else value


def _as_biases(value: object) -> object:
    """llama.cpp takes pairs too, and false for a ban."""
    if isinstance(value, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in value):
        value = {str(token): bias for token, bias in value}
    return (
        {k: BAN if bias is False else bias for k, bias in value.items()} if isinstance(value, dict) else value
    )


def _as_prediction(value: object) -> object:
    return {"content": value} if isinstance(value, str) else value


TokenCount = Annotated[int, Field(ge=0, le=_UNLIMITED), BeforeValidator(_as_count)]
TopLogprobs = Annotated[int, Field(ge=0, le=limits.TOP_LOGPROBS)]
StopStrings = Annotated[
    Items[Annotated[str, Field(min_length=1, max_length=limits.STOP_CHARACTERS)]],
    Field(max_length=limits.STOP_STRINGS),
    string_as(str),
]


class Prediction(Fields):
    content: Content


class GenerationBody(Body):
    stream: bool = False
    cache_salt: Annotated[str, Field(min_length=1, max_length=limits.SALT_CHARACTERS)] | None = None
    logit_bias: Annotated[dict[str, float], Field(fail_fast=True), BeforeValidator(_as_biases)] | None = None
    prediction: Annotated[Prediction, BeforeValidator(_as_prediction)] | None = None
    structured_outputs: Fields | None = None  # its fields have been lifted out
    response_format: ResponseFormat | None = None
    json_schema: Schema = None
    json_object: bool = False
    regex: str | None = None
    guided_choice: Items[str] | None = None
    grammar: str | None = None
    # SamplingParams takes these as they are, and checks their ranges.
    max_tokens: TokenCount | None = None
    min_tokens: int | None = None
    reasoning_budget: TokenCount | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    seed: int | None = None
    stop: StopStrings | None = None
    stop_token_ids: Annotated[Items[int], Field(max_length=limits.STOP_TOKENS)] | None = None
    ignore_eos: bool = False
    speculate: bool = True

    @abstractmethod
    def query(self) -> Query: ...

    @abstractmethod
    def reply(self, model: str, started: Started) -> Reply: ...

    def field_names(self) -> Mapping[str, str]:
        return {**super().field_names(), **{param: field for field, param, _ in self._constraints()}}

    def make_query(self, prompts: list[Prompt], *, echo: bool = False, **params: Any) -> Query:
        """`params` are the SamplingParams that only some protocols have."""
        if (choices := len(prompts) * params.get("n", 1)) > limits.CHOICES:
            raise RequestError(
                f"n times the number of prompts is {choices}, but the limit is {limits.CHOICES}.", "n"
            )
        constraints = self._constraints()
        if any(other[1:] != constraints[0][1:] for other in constraints):
            fields = [field for field, *_ in constraints]
            raise RequestError(f"Give one constraint, not {' and '.join(fields)}.", fields[0])
        params |= {name: getattr(self, name) for name in _PASSED_ON}
        params |= {param: value for _, param, value in constraints}
        if self.logit_bias:
            params["logit_bias"] = {_token_id(key): bias for key, bias in self.logit_bias.items()}
        if self.prediction:
            params["prediction"] = "".join(block.text or "" for block in self.prediction.content)
        return Query(prompts, [SamplingParams(**params)] * len(prompts), self.cache_salt, self.stream, echo)

    def _constraints(self) -> list[tuple[str, str, object]]:
        """Each constraint given: the field as the client named it, its name in SamplingParams, its value."""
        given = (
            ("response_format", "json_schema", self.response_format and self.response_format.constraint()),
            ("json_schema", "json_schema", self.json_schema),
            ("json_object", "json_schema", ANY_OBJECT if self.json_object else None),
            ("regex", "regex", self.regex),
            ("guided_choice", "choice", self.guided_choice),
            ("grammar", "grammar", self.grammar),
        )
        return [(self.given_name(field), param, value) for field, param, value in given if value is not None]


def _token_id(key: str) -> int | str:
    """A key that is no token id is left for SamplingParams to refuse."""
    return int(key) if key.isdecimal() and len(key) < 20 else key
