"""Anthropic's Messages API: its replies."""

import json
from contextlib import suppress

from pydantic_core import from_json

from longstride.protocols.blocks import BlocksReply
from longstride.protocols.errors import anthropic_error
from longstride.protocols.fields import Json
from longstride.protocols.reply import Part
from longstride.server.backend import Started
from longstride.server.errors import ApiError

_SIGNATURE = "unsigned"  # nothing checks it, but some clients drop thinking that has none
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesReply(BlocksReply):
    call_prefix = "toolu_"
    id_prefix = "msg_"

    def __init__(self, model: str, started: Started, max_tokens: int) -> None:
        super().__init__(model, started)
        self._max_tokens = max_tokens

    def opening(self) -> list[Json]:
        # The cached share is not known until the prompt is admitted; message_delta corrects this.
        usage = {"input_tokens": self.started.prompt_tokens[0], "output_tokens": 0}
        message = self._message([]) | {"stop_reason": None, "stop_sequence": None, "usage": usage}
        return [{"type": "message_start", "message": message}]

    def opened(self, place: int, part: Part) -> list[Json]:
        return [{"type": "content_block_start", "index": place, "content_block": _empty_block(part)}]

    def added(self, place: int, part: Part, text: str) -> list[Json]:
        kind, field = _DELTAS[part.kind]
        return [{"type": "content_block_delta", "index": place, "delta": {"type": kind, field: text}}]

    def closed(self, place: int, part: Part) -> list[Json]:
        stop = {"type": "content_block_stop", "index": place}
        if part.kind != "reasoning":
            return [stop]
        delta = {"type": "signature_delta", "signature": _SIGNATURE}
        return [{"type": "content_block_delta", "index": place, "delta": delta}, stop]

    def closing(self) -> list[Json]:
        return [
            {"type": "message_delta", "delta": self._stop(), "usage": self._usage(), **self.extensions()},
            {"type": "message_stop", **self.extensions()},
        ]

    def failure(self, error: ApiError) -> list[Json]:
        return [anthropic_error(error)]

    def whole(self) -> Json:
        message = self._message([_block(part) for part in self.choices[0].parts])
        return {**message, **self._stop(), "usage": self._usage(), **self.extensions()}

    def _message(self, content: list[Json]) -> Json:
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": content,
        }

    def _stop(self) -> Json:
        end = self.choices[0].end
        if isinstance(end.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": end.stop_reason}
        if end.reason == "stop":
            reason = "tool_use" if self.choices[0].calls else "end_turn"
        elif end.tokens == self._max_tokens or end.stop_reason is not None:
            reason = "max_tokens"
        else:
            reason = "model_context_window_exceeded"
        return {"stop_reason": reason, "stop_sequence": None}

    def _usage(self) -> Json:
        """Here, input tokens do not include the cached ones."""
        usage = self.usage()
        return {
            "input_tokens": usage.prompt - usage.cached,
            "cache_read_input_tokens": usage.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.generated,
            "output_tokens_details": {"thinking_tokens": usage.reasoning},
        }


def _empty_block(part: Part) -> Json:
    if part.kind == "call":
        return {"type": "tool_use", "id": part.id, "name": part.name, "input": {}}
    if part.kind == "reasoning":
        return {"type": "thinking", "thinking": "", "signature": ""}
    return {"type": "text", "text": ""}


def _block(part: Part) -> Json:
    if part.kind == "call":
        return _empty_block(part) | _input(part)
    if part.kind == "reasoning":
        return {"type": "thinking", "thinking": part.text, "signature": _SIGNATURE}
    return {"type": "text", "text": part.text}


def _input(call: Part) -> Json:
    """The protocol wants an object. Where that cannot hold all that was written, the text goes beside it."""
    with suppress(ValueError):
        value = from_json(call.text, allow_partial="trailing-strings")
        json.dumps(value, allow_nan=False)  # 1e999 is JSON, but what it is read as is not
        return {"input": value} if call.is_whole else {"input": value, "partial_json": call.text}
    return {"input": {}, "partial_json": call.text}
