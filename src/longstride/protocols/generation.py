"""The fields that all four protocols share: sampling, vLLM's extensions and our own."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from pydantic import Field

from longstride.errors import RequestError
from longstride.protocols import limits
from longstride.protocols.fields import Body, Items, Unsupported, string_as
from longstride.protocols.formats import Format, StructuredOutputs
from longstride.protocols.reply import Reply
from longstride.sampling import SamplingParams
from longstride.session.events import Started
from longstride.session.query import Prompt, Query

TokenCount = Annotated[int, Field(ge=0, lt=2**31)]
TopLogprobs = Annotated[int, Field(ge=0, le=limits.TOP_LOGPROBS)]
StopStrings = Annotated[
    Items[Annotated[str, Field(min_length=1, max_length=limits.STOP_CHARACTERS)]],
    Field(max_length=limits.STOP_STRINGS),
    string_as(str),
]
_PASSED_ON = (
    "temperature", "top_p", "top_k", "min_p", "repetition_penalty", "frequency_penalty", "presence_penalty",
    "seed", "min_tokens", "stop_token_ids", "ignore_eos", "speculate",
)  # fmt: skip


class GenerationBody(Body):
    # Other servers' extensions, which their users expect to take effect.
    unsupported: ClassVar[Unsupported] = {
        "guided_json": (),
        "guided_regex": (),
        "guided_choice": (),
        "guided_grammar": (),
        "grammar": ("",),
        "json_schema": (),
        "allowed_token_ids": (),
        "bad_words": ([],),
        "use_beam_search": (False,),
        "best_of": (1,),
        "truncate_prompt_tokens": (),
        "include_stop_str_in_output": (False,),
        "skip_special_tokens": (True,),
        "chat_template": (),
        "prompt_embeds": (),
        "prompt_logprobs": (),
    }

    stream: bool = False
    cache_salt: Annotated[str, Field(min_length=1, max_length=limits.SALT_CHARACTERS)] | None = None
    logit_bias: Annotated[dict[str, float], Field(fail_fast=True)] | None = None
    structured_outputs: StructuredOutputs | None = None
    reasoning_budget: TokenCount | None = None
    thinking_token_budget: TokenCount | None = None  # vLLM's name for it
    # SamplingParams takes these as they are, and checks their ranges.
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    seed: int | None = None
    min_tokens: int | None = None
    stop_token_ids: Annotated[Items[int], Field(max_length=limits.STOP_TOKENS)] | None = None
    ignore_eos: bool = False
    speculate: bool = True

    @abstractmethod
    def query(self) -> Query: ...

    @abstractmethod
    def reply(self, model: str, started: Started) -> Reply: ...

    def formats(self) -> list[Format]:
        """Every constraint given. A protocol adds those of its own fields."""
        return self.structured_outputs.formats() if self.structured_outputs else []

    def field_names(self) -> Mapping[str, str]:
        return {**self.spelling, **{given.param: given.field for given in self.formats()}}

    def make_query(self, prompts: list[Prompt], *, echo: bool = False, **params: Any) -> Query:
        """`params` are the SamplingParams that each protocol spells in its own way."""
        if (choices := len(prompts) * params.get("n", 1)) > limits.CHOICES:
            raise RequestError(
                f"n times the number of prompts is {choices}, but the limit is {limits.CHOICES}.", "n"
            )
        params |= {name: getattr(self, name) for name in _PASSED_ON}
        params |= self._constraint()
        budgets = (self.reasoning_budget, self.thinking_token_budget, params.get("reasoning_budget"))
        params["reasoning_budget"] = min((budget for budget in budgets if budget is not None), default=None)
        if self.logit_bias:
            params["logit_bias"] = {_token_id(key): bias for key, bias in self.logit_bias.items()}
        return Query(prompts, [SamplingParams(**params)] * len(prompts), self.cache_salt, self.stream, echo)

    def _constraint(self) -> dict[str, object]:
        formats = self.formats()
        if len(formats) > 1:
            fields = [given.field for given in formats]
            raise RequestError(f"Give one constraint, not {' and '.join(fields)}.", fields[-1])
        return {param: value for _, param, value in formats}


def _token_id(key: str) -> int | str:
    """A key that is no token id is left for SamplingParams to refuse."""
    return int(key) if key.isdecimal() and len(key) < 20 else key
