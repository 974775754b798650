"""What OpenAI's chat and text completions share: a list of choices, usage, and the stream around them."""

from abc import abstractmethod
from typing import Annotated, ClassVar

from pydantic import Field

from longstride.protocols import limits
from longstride.protocols.errors import ApiError, openai_error
from longstride.protocols.fields import Fields, Json
from longstride.protocols.generation import GenerationBody
from longstride.protocols.reply import Reply
from longstride.session.events import Completion, Piece, Started


class StreamOptions(Fields):
    include_usage: bool = False


class ChoicesBody(GenerationBody):
    n: Annotated[int, Field(ge=1, le=limits.CHOICES)] = 1
    stream_options: StreamOptions = StreamOptions()


class ChoicesReply(Reply):
    names_events = False
    terminator = "data: [DONE]\n\n"
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    empty_delta: ClassVar[Json]  # for a chunk with no news but its finish reason, if even that

    def __init__(self, model: str, started: Started, options: StreamOptions) -> None:
        super().__init__(model, started)
        self._include_usage = options.include_usage
        self._head = {"id": self.id, "object": self.chunk_object, "created": self.created, "model": model}

    @abstractmethod
    def deltas(self, piece: Piece) -> list[Json]:
        """A streamed choice's own fields, for each chunk that the piece makes."""

    @abstractmethod
    def content(self, result: Completion) -> Json:
        """An unstreamed choice's own fields."""

    def chunk(self, index: int, fields: Json, finish_reason: str | None = None) -> Json:
        return {**self._head, "choices": [{"index": index, **fields, "finish_reason": finish_reason}]}

    def chunks(self, piece: Piece) -> list[Json]:
        chunks = [self.chunk(piece.index, fields) for fields in self.deltas(piece)]
        if piece.completion:
            last = self.chunk(piece.index, self.empty_delta, piece.finish_reason)
            is_last = len(self.results) == self.choices and not self._include_usage
            chunks.append(last | self.extensions() if is_last else last)
        return chunks

    def keep_alive(self) -> list[Json]:
        unfinished = next((index for index in range(self.choices) if index not in self.results), None)
        return [] if unfinished is None else [self.chunk(unfinished, self.empty_delta)]

    def closing(self) -> list[Json]:
        return [{**self._head, "choices": [], **self._totals()}] if self._include_usage else []

    def failure(self, error: ApiError) -> list[Json]:
        return [openai_error(error)]

    def whole(self) -> Json:
        choices = [
            {"index": index, **self.content(result), "finish_reason": result.finish_reason}
            for index, result in sorted(self.results.items())
        ]
        return {**self._head, "object": self.whole_object, "choices": choices, **self._totals()}

    def _totals(self) -> Json:
        usage, results = self.usage(), self.results.values()
        counts = {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.generated,
            "total_tokens": usage.prompt + usage.generated,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
            "completion_tokens_details": {
                "reasoning_tokens": usage.reasoning,
                "accepted_prediction_tokens": sum(result.accepted_prediction_tokens for result in results),
                "rejected_prediction_tokens": sum(result.rejected_prediction_tokens for result in results),
            },
        }
        return {"usage": counts, **self.extensions()}
