"""OpenAI's Responses API: its replies."""

import time
from collections.abc import Callable, Mapping
from itertools import count
from typing import Any

from longstride.protocols.blocks import BlocksReply
from longstride.protocols.errors import ApiError
from longstride.protocols.fields import Json
from longstride.protocols.reply import token_logprobs
from longstride.protocols.responses_items import Origin
from longstride.session.events import Started
from longstride.text.parts import Part, Reasoning, Text, ToolCall

_ITEM_PREFIXES = {Text: "msg", Reasoning: "rs", ToolCall: "fc"}


class ResponsesReply(BlocksReply):
    id_prefix = "resp_"

    def __init__(
        self,
        model: str,
        started: Started,
        echoed: Json,
        origins: Mapping[str, Origin],
        keep: Callable[[Json], None] | None,
    ) -> None:
        """`echoed` holds the request's fields that a response repeats. `keep` stores the finished one."""
        super().__init__(model, started)
        self._echoed, self._origins, self._keep = echoed, origins, keep
        self._numbers = count()
        self._sent_logprobs = 0

    def opening(self) -> list[Json]:
        response = self._response("in_progress")
        return [self._event("created", response=response), self._event("in_progress", response=response)]

    def opened(self, place: int, part: Part) -> list[Json]:
        item = self._item(place, part, "in_progress")
        if isinstance(part, ToolCall):
            return [self._event("output_item.added", output_index=place, item=item)]
        return [
            self._event("output_item.added", output_index=place, item=item | {"content": []}),
            self._event("content_part.added", **self._place(place, part), part=item["content"][0]),
        ]

    def added(self, place: int, part: Part) -> list[Json]:
        where = self._place(place, part)
        if isinstance(part, ToolCall):  # a custom tool's input is sent whole, when its call closes
            is_custom = self._origins[part.name].is_custom
            return (
                [] if is_custom else [self._event("function_call_arguments.delta", **where, delta=part.text)]
            )
        if isinstance(part, Reasoning):
            return [self._event("reasoning_text.delta", **where, delta=part.text)]
        scored = self.logprobs
        logprobs, self._sent_logprobs = token_logprobs(scored[self._sent_logprobs :]), len(scored)
        return [self._event("output_text.delta", **where, delta=part.text, logprobs=logprobs)]

    def closed(self, place: int, part: Part) -> list[Json]:
        item, where = (
            self._item(place, part, self._status(place, part, is_closed=True)),
            self._place(place, part),
        )
        if item["type"] == "custom_tool_call":
            chunks = [
                self._event("custom_tool_call_input.delta", **where, delta=item["input"]),
                self._event("custom_tool_call_input.done", **where, input=item["input"]),
            ]
        elif isinstance(part, ToolCall):
            chunks = [
                self._event("function_call_arguments.done", **where, name=item["name"], arguments=part.text)
            ]
        else:
            [content] = item["content"]
            scored = {"logprobs": content["logprobs"]} if isinstance(part, Text) else {}
            chunks = [
                self._event(f"{content['type']}.done", **where, text=content["text"], **scored),
                self._event("content_part.done", **where, part=content),
            ]
        return [*chunks, self._event("output_item.done", output_index=place, item=item)]

    def keep_alive(self) -> list[Json]:
        return [self._event("in_progress", response=self._response("in_progress"))]

    def closing(self) -> list[Json]:
        response = self.whole()
        return [self._event(response["status"], response=response, **self.extensions())]

    def failure(self, error: ApiError) -> list[Json]:
        response = self._response("failed")
        code = "invalid_prompt" if error.status == 400 else "server_error"
        response["error"] = {"code": code, "message": str(error)}
        return [self._event("failed", response=response)]

    def whole(self) -> Json:
        status = "incomplete" if self.results[0].finish_reason == "length" else "completed"
        usage = self.usage()
        response = self._response(status) | {
            "completed_at": int(time.time()) if status == "completed" else None,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "usage": {
                "input_tokens": usage.prompt,
                "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
                "output_tokens": usage.generated,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning},
                "total_tokens": usage.prompt + usage.generated,
            },
            **self.extensions(),
        }
        if self._keep:  # before the client has it, and so can name it
            self._keep(response)
        return response

    def _event(self, name: str, /, **fields: Any) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}

    def _item_id(self, place: int, part: Part) -> str:
        return f"{_ITEM_PREFIXES[type(part)]}_{self.started.id}{place}"

    def _place(self, place: int, part: Part) -> Json:
        where = {"item_id": self._item_id(place, part), "output_index": place}
        return where if isinstance(part, ToolCall) else where | {"content_index": 0}

    def _status(self, place: int, part: Part, *, is_closed: bool) -> str:
        """Only the last part can have been cut short, by the token limit or by a failure."""
        is_cut = self.results and self.results[0].finish_reason == "length" and place == len(self.parts) - 1
        is_whole = part.complete if isinstance(part, ToolCall) else is_closed and not is_cut
        return "completed" if is_whole else "incomplete"

    def _item(self, place: int, part: Part, status: str) -> Json:
        item = {"id": self._item_id(place, part), "status": status}
        if isinstance(part, ToolCall):
            namespace, name, is_custom = self._origins[part.name]
            item |= {"call_id": part.id, "name": name, **({"namespace": namespace} if namespace else {})}
            if is_custom:
                return {"type": "custom_tool_call", **item, "input": part.arguments.get("input", "")}
            return {"type": "function_call", **item, "arguments": part.text}
        if isinstance(part, Reasoning):
            content = [{"type": "reasoning_text", "text": part.text}]
            return {"type": "reasoning", **item, "summary": [], "content": content}
        # Tokens do not divide where items do, so the first message has the logprobs of them all.
        is_first = status != "in_progress" and not any(isinstance(p, Text) for p in self.parts[:place])
        logprobs = token_logprobs(self.logprobs) if is_first else []
        text = {"type": "output_text", "text": part.text, "annotations": [], "logprobs": logprobs}
        return {"type": "message", **item, "role": "assistant", "content": [text]}

    def _response(self, status: str) -> Json:
        params, parts = self.params, self.parts
        closed = len(parts) if self.results else len(parts) - 1
        return {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "model": self.model,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "output": [
                self._item(at, part, self._status(at, part, is_closed=at < closed))
                for at, part in enumerate(parts)
            ],
            **self._echoed,
            "temperature": 1.0 if params.temperature is None else params.temperature,
            "top_p": 1.0 if params.top_p is None else params.top_p,
            "truncation": "disabled",
        }
