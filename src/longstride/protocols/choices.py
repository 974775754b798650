"""What OpenAI's chat and text completions share: a list of choices, usage, and the stream around them."""

from abc import abstractmethod
from typing import Annotated, ClassVar

from pydantic import Field

from longstride.protocols.errors import openai_error
from longstride.protocols.fields import Fields, Json
from longstride.protocols.formats import Format, ResponseFormat
from longstride.protocols.generation import GenerationBody, StopStrings
from longstride.protocols.reply import Choice, Reply
from longstride.server import limits
from longstride.server.backend import Event, Finished, Started
from longstride.server.errors import ApiError


class StreamOptions(Fields):
    include_usage: bool = False


class ChoicesBody(GenerationBody):
    n: Annotated[int, Field(ge=1, le=limits.CHOICES)] = 1
    stop: StopStrings | None = None
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat | None = None

    def formats(self) -> list[Format]:
        return super().formats() + (self.response_format.formats() if self.response_format else [])


class ChoicesReply(Reply):
    names_events = False
    terminator = "data: [DONE]\n\n"
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, model: str, started: Started, options: StreamOptions) -> None:
        super().__init__(model, started)
        self.has_logprobs = started.params.logprobs is not None
        self._include_usage = options.include_usage
        self._unfinished = len(self.choices)
        self._head = {"id": self.id, "object": self.chunk_object, "created": self.created, "model": model}

    @abstractmethod
    def delta(self, event: Event) -> Json:
        """A streamed choice's own fields, or {} if the event has nothing to show. Its end must show."""

    @abstractmethod
    def content(self, choice: Choice) -> Json:
        """An unstreamed choice's own fields."""

    def chunk(self, index: int, fields: Json, finish_reason: str | None = None) -> Json:
        return {**self._head, "choices": [{"index": index, **fields, "finish_reason": finish_reason}]}

    def chunks(self, event: Event) -> list[Json]:
        assert not isinstance(event, Started)
        if not isinstance(event, Finished):
            return [self.chunk(event.index, fields)] if (fields := self.delta(event)) else []
        self._unfinished -= 1
        is_last = not (self._unfinished or self._include_usage)
        last = self.chunk(event.index, self.delta(event), _finish_reason(self.choices[event.index]))
        return [last | self.extensions() if is_last else last]

    def closing(self) -> list[Json]:
        return [{**self._head, "choices": [], **self._totals()}] if self._include_usage else []

    def failure(self, error: ApiError) -> list[Json]:
        return [openai_error(error)]

    def whole(self) -> Json:
        choices = [
            {"index": index, **self.content(choice), "finish_reason": _finish_reason(choice)}
            for index, choice in enumerate(self.choices)
        ]
        return {**self._head, "object": self.whole_object, "choices": choices, **self._totals()}

    def _totals(self) -> Json:
        usage = self.usage()
        counts = {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.generated,
            "total_tokens": usage.prompt + usage.generated,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
            "completion_tokens_details": {
                "reasoning_tokens": usage.reasoning,
                "accepted_prediction_tokens": sum(c.end.accepted_prediction_tokens for c in self.choices),
                "rejected_prediction_tokens": sum(c.end.rejected_prediction_tokens for c in self.choices),
            },
        }
        return {"usage": counts, **self.extensions()}


def _finish_reason(choice: Choice) -> str:
    return "tool_calls" if choice.calls and choice.end.reason == "stop" else choice.end.reason
