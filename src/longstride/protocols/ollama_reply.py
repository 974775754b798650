"""Ollama's /api/chat and /api/generate: their replies. A stream is one JSON object on each line."""

import json
import time
from abc import abstractmethod
from collections.abc import AsyncIterator
from datetime import UTC, datetime

from longstride.errors import GenerationError
from longstride.protocols.errors import ApiError, ollama_error
from longstride.protocols.fields import Json
from longstride.protocols.reply import Reply, token_logprobs
from longstride.session.events import Completion, Piece, Started
from longstride.text.parts import ToolCall


def heading(model: str) -> Json:
    return {"model": model, "created_at": timestamp(time.time())}


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="microseconds").replace("+00:00", "Z")


def nanoseconds(seconds: float) -> int:
    """It is never 0, since apps divide by it."""
    return max(1, round(seconds * 1e9))


class OllamaReply(Reply):
    id_prefix = ""
    content_type = "application/x-ndjson"

    def __init__(self, model: str, started: Started, received: float) -> None:
        """`received` is when the request came, by `time.perf_counter`."""
        super().__init__(model, started)
        self._received, self._accepted = received, time.perf_counter()
        self._decode_seconds = 0.0

    @abstractmethod
    def content(self, text: str, reasoning: str, calls: list[ToolCall]) -> Json:
        """The route's own fields for an answer, or for a stretch of one."""

    def frame(self, chunk: Json) -> tuple[str, str]:
        return "", "\n"

    async def collect(self, batches: AsyncIterator[list[Piece]]) -> None:
        async for pieces in batches:
            for piece in pieces:
                if piece.completion:
                    self.results[0], self._decode_seconds = piece.completion, piece.decode_seconds

    def opening(self) -> list[Json]:
        return []

    def chunks(self, piece: Piece) -> list[Json]:
        """Calls are sent whole, once the answer has ended."""
        self._decode_seconds = piece.decode_seconds
        text, reasoning = piece.text, piece.reasoning
        calls = _finished_calls(piece.completion) if piece.completion else []
        # Apps take a line to be either thinking or answer, and one step may hold the end of the first.
        lines = [self._line("", reasoning, [])] if reasoning else []
        if text or calls or (piece.logprobs and not lines):
            lines.append(self._line(text, "", calls))
        if piece.logprobs:
            lines[-1]["logprobs"] = token_logprobs(piece.logprobs)
        return lines

    def keep_alive(self) -> list[Json]:
        return [] if self.results else [self._line("", "", [])]

    def closing(self) -> list[Json]:
        return [self._line("", "", []) | self.totals(self.results[0])]

    def failure(self, error: ApiError) -> list[Json]:
        return [ollama_error(error)]

    def whole(self) -> Json:
        result = self.results[0]
        line = self._line(result.text, result.reasoning or "", _finished_calls(result)) | self.totals(result)
        return line | {"logprobs": token_logprobs(result.logprobs)} if result.logprobs else line

    def totals(self, result: Completion) -> Json:
        now = time.perf_counter()
        return {
            "done": True,
            "done_reason": "length" if result.finish_reason == "length" else "stop",
            "total_duration": nanoseconds(now - self._received),
            "load_duration": nanoseconds(self._accepted - self._received),
            "prompt_eval_count": len(result.prompt_token_ids),
            "prompt_eval_duration": nanoseconds(now - self._accepted - self._decode_seconds),
            "eval_count": len(result.token_ids),
            "eval_duration": nanoseconds(self._decode_seconds),
            **self.extensions(),
        }

    def _line(self, text: str, reasoning: str, calls: list[ToolCall]) -> Json:
        return {**heading(self.model), **self.content(text, reasoning, calls), "done": False}


class ChatReply(OllamaReply):
    def content(self, text: str, reasoning: str, calls: list[ToolCall]) -> Json:
        extras = {"thinking": reasoning, "tool_calls": [_call(*each) for each in enumerate(calls)]}
        return {"message": {"role": "assistant", "content": text, **{k: v for k, v in extras.items() if v}}}


class GenerateReply(OllamaReply):
    def __init__(self, model: str, started: Started, received: float, *, gives_context: bool) -> None:
        super().__init__(model, started, received)
        self._gives_context = gives_context

    def content(self, text: str, reasoning: str, calls: list[ToolCall]) -> Json:
        return {"response": text, "thinking": reasoning} if reasoning else {"response": text}

    def totals(self, result: Completion) -> Json:
        context = {"context": result.prompt_token_ids + result.token_ids} if self._gives_context else {}
        return super().totals(result) | context


def _finished_calls(result: Completion) -> list[ToolCall]:
    """The protocol cannot mark a call that the token limit cut off, and an app would run it."""
    return [call for call in result.tool_calls if call.complete]


def _call(index: int, call: ToolCall) -> Json:
    try:
        json.dumps(arguments := call.arguments, allow_nan=False)  # 1e999 is JSON, but is read as infinity
    except ValueError:
        raise GenerationError("The model's tool call holds a number that is too large.") from None
    return {"id": call.id, "function": {"index": index, "name": call.name, "arguments": arguments}}
