"""OpenAI's chat completions: its replies."""

import time
from collections.abc import Container
from typing import ClassVar

from longstride.protocols.choices import ChoicesReply, StreamOptions
from longstride.protocols.fields import Json
from longstride.protocols.reply import token_logprobs
from longstride.sampling import TokenLogprob
from longstride.session.events import Completion, Piece, Started
from longstride.text.parts import Text, ToolCall


class ChatReply(ChoicesReply):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    empty_delta: ClassVar[Json] = {"delta": {}, "logprobs": None}

    def __init__(
        self,
        model: str,
        started: Started,
        options: StreamOptions,
        custom: Container[str],
        shows_speculation: bool,
    ) -> None:
        """`custom` names the tools whose input is raw text. Their calls are sent whole, at the end."""
        super().__init__(model, started, options)
        self._custom, self._shows_speculation = custom, shows_speculation
        self._accepted_at = time.perf_counter()
        self._calls: list[dict[str, int]] = [{} for _ in range(self.choices)]  # each call's place, by its id

    def opening(self) -> list[Json]:
        fields = {"delta": {"role": "assistant", "content": ""}, "logprobs": None}
        return [self.chunk(index, fields) for index in range(self.choices)]

    def chunks(self, piece: Piece) -> list[Json]:
        if piece.prompt_read is None:
            return super().chunks(piece)
        progress = {
            "total": len(self.started.prompts[0]),
            "cache": piece.cached_tokens,
            "processed": piece.prompt_read,
            "time_ms": round(1000 * (time.perf_counter() - self._accepted_at)),
        }
        return [self.chunk(piece.index, self.empty_delta) | {"prompt_progress": progress}]

    def deltas(self, piece: Piece) -> list[Json]:
        deltas: list[Json] = []
        places = self._calls[piece.index]
        for part in piece.parts:
            if not isinstance(part, ToolCall):
                deltas.append({"content" if isinstance(part, Text) else "reasoning_content": part.text})
            elif part.name in self._custom:
                places.setdefault(part.id, len(places))
            else:
                deltas += [{"tool_calls": [call]} for call in _call_deltas(places, part)]
        for call in piece.completion.tool_calls if piece.completion else ():
            if call.name in self._custom:
                deltas.append({"tool_calls": [{"index": places[call.id], **_custom_call(call)}]})
        if not deltas and (piece.logprobs or self._shows_speculation):  # its tokens have released no text
            deltas = [{"content": ""}]
        fields: list[Json] = [{"delta": delta, "logprobs": None} for delta in deltas]
        if self._shows_speculation:
            fields[-1]["speculation"] = _speculation(piece)
        if piece.logprobs:
            fields[-1]["logprobs"] = _logprobs(piece.logprobs)
        return fields

    def content(self, result: Completion) -> Json:
        message: Json = result.message | {"refusal": None}
        for place, call in enumerate(result.tool_calls):
            message["content"] = result.text or None
            if call.name in self._custom:
                message["tool_calls"][place] = _custom_call(call)
        return {"message": message, "logprobs": _logprobs(result.logprobs)}


def _speculation(piece: Piece) -> Json:
    """The piece's tokens with their drafters, and the answer's steps and decoding time so far."""
    tokens = [source._asdict() for source in piece.sources]
    return {"tokens": tokens, "steps": piece.speculation.steps, "decode_seconds": piece.decode_seconds}


def _call_deltas(places: dict[str, int], call: ToolCall) -> list[Json]:
    deltas = []
    if call.id not in places:
        places[call.id] = len(places)
        function = {"name": call.name, "arguments": ""}
        deltas.append({"index": places[call.id], "id": call.id, "type": "function", "function": function})
    return (
        [*deltas, {"index": places[call.id], "function": {"arguments": call.text}}] if call.text else deltas
    )


def _custom_call(call: ToolCall) -> Json:
    custom = {"name": call.name, "input": call.arguments.get("input", "")}
    return {"id": call.id, "type": "custom", "custom": custom}


def _logprobs(tokens: list[TokenLogprob] | None) -> Json | None:
    return None if tokens is None else {"content": token_logprobs(tokens), "refusal": None}
