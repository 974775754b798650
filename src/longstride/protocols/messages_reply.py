"""Anthropic's Messages API: its replies."""

import json
from contextlib import suppress

from longstride.protocols.blocks import BlocksReply
from longstride.protocols.errors import ApiError, anthropic_error
from longstride.protocols.fields import Json
from longstride.text.parts import Part, Reasoning, Text, ToolCall

_SIGNATURE = "unsigned"  # nothing checks it, but some clients drop thinking that has none
_STOP_REASONS = {"stop": "end_turn", "tool_calls": "tool_use", "length": "max_tokens"}
_DELTAS = {
    Text: ("text_delta", "text"),
    Reasoning: ("thinking_delta", "thinking"),
    ToolCall: ("input_json_delta", "partial_json"),
}


class MessagesReply(BlocksReply):
    id_prefix = "msg_"

    def opening(self) -> list[Json]:
        # The cached share is not known until the prompt is admitted; message_delta corrects this.
        usage = {"input_tokens": len(self.started.prompts[0]), "output_tokens": 0}
        message = self._message([]) | {"stop_reason": None, "stop_sequence": None, "usage": usage}
        return [{"type": "message_start", "message": message}]

    def opened(self, place: int, part: Part) -> list[Json]:
        return [{"type": "content_block_start", "index": place, "content_block": _block(part)}]

    def added(self, place: int, part: Part) -> list[Json]:
        kind, field = _DELTAS[type(part)]
        return [{"type": "content_block_delta", "index": place, "delta": {"type": kind, field: part.text}}]

    def closed(self, place: int, part: Part) -> list[Json]:
        stop = {"type": "content_block_stop", "index": place}
        if not isinstance(part, Reasoning):
            return [stop]
        delta = {"type": "signature_delta", "signature": _SIGNATURE}
        return [{"type": "content_block_delta", "index": place, "delta": delta}, stop]

    def keep_alive(self) -> list[Json]:
        return [{"type": "ping"}]

    def closing(self) -> list[Json]:
        return [
            {"type": "message_delta", "delta": self._stop(), "usage": self._usage(), **self.extensions()},
            {"type": "message_stop", **self.extensions()},
        ]

    def failure(self, error: ApiError) -> list[Json]:
        return [anthropic_error(error)]

    def whole(self) -> Json:
        message = self._message(
            [_block(p) | (_input(p) if isinstance(p, ToolCall) else {}) for p in self.parts]
        )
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
        result = self.results[0]
        if isinstance(result.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": result.stop_reason}
        reason = _STOP_REASONS[result.finish_reason]
        if (
            reason == "max_tokens"
            and result.stop_reason is None
            and len(result.token_ids) != self.params.max_tokens
        ):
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


def _block(part: Part) -> Json:
    if isinstance(part, ToolCall):
        return {
            "type": "tool_use",
            "id": "toolu_" + part.id.removeprefix("call_"),
            "name": part.name,
            "input": {},
        }
    if isinstance(part, Reasoning):
        return {"type": "thinking", "thinking": part.text, "signature": part.text and _SIGNATURE}
    return {"type": "text", "text": part.text}


def _input(call: ToolCall) -> Json:
    """The protocol wants an object. Where that cannot hold all that was written, the text goes beside it."""
    with suppress(ValueError):
        json.dumps(value := call.arguments, allow_nan=False)  # 1e999 is JSON, but what it is read as is not
        return {"input": value} if call.complete else {"input": value, "partial_json": call.text}
    return {"partial_json": call.text}
