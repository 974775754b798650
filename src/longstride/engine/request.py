"""A request that has been checked."""

from collections.abc import Sequence
from dataclasses import dataclass

from longstride.engine.picture_feed import PromptPictures
from longstride.graph import LoadedAdapter
from longstride.sampling import SamplingParams
from longstride.sampling.grammar import ChannelConstraint, Constraint, Grammar
from longstride.text.channels import Channels
from longstride.text.reasoning import Phase, ReasoningStyle
from longstride.text.tools import Tool


@dataclass(frozen=True)
class Request:
    """A prompt, and its parameters with every default filled in."""

    prompt: list[int]
    params: SamplingParams
    seed: int
    max_tokens: int  # cut to the room in the context
    starts_text: bool = False  # the answer opens a text, as in a chat, rather than continuing the prompt
    cache_salt: str | None = None
    grammar: Grammar | None = None
    tools: Sequence[Tool] = ()  # that the answer may call
    echo: str | None = None  # the prompt's text, if the answer is to open with it
    prediction: Sequence[int] = ()
    style: ReasoningStyle | None = None
    phase: Phase = Phase.CONTENT  # where the prompt leaves off
    requires_call: bool = False
    adapter: LoadedAdapter | None = None
    lead_in: Sequence[int] = ()  # the prompt reordered to end in what the answer continues, if it does not
    min_indent: int = 0  # the answer ends where a new line has less
    pictures: PromptPictures | None = None

    def new_constraint(self) -> Constraint | None:
        if self.grammar is None and self.style is None:
            return None
        if isinstance(self.style, Channels):
            headers = self.style.headers(
                reasoning=self.params.reasoning_budget != 0,
                calls=bool(self.tools),
                text=not self.requires_call,
                free=not self.params.constrained,
            )
            min_tokens = self.max_tokens if self.params.ignore_eos else self.params.min_tokens or 0
            return ChannelConstraint(
                self.grammar, self.style, self.phase, self.params.reasoning_budget, headers, min_tokens
            )
        return Constraint(self.grammar, self.style, self.phase, self.params.reasoning_budget)
