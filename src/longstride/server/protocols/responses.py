"""OpenAI's Responses API, without its stored state."""

import time
from itertools import count
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from longstride.server.backend import Event, Query, Started, Text
from longstride.server.errors import ApiError
from longstride.server.protocols import conversation
from longstride.server.protocols.fields import Fields, Json, Several, Unsupported, string_as
from longstride.server.protocols.generation import GenerationBody, TokenCount, TopLogprobs
from longstride.server.protocols.reply import Reply, new_id, token_logprobs


class Part(Fields):
    type: Literal["input_text", "output_text"]
    text: str


Content = Annotated[Several[Part], string_as(lambda text: {"type": "input_text", "text": text})]


class Item(Fields):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class TextOptions(Fields):
    unsupported: ClassVar[Unsupported] = {"format": ({"type": "text"},)}


class Reasoning(Fields):
    effort: str | None = None


class ResponsesBody(GenerationBody):
    unsupported: ClassVar[Unsupported] = {
        **GenerationBody.unsupported,
        "previous_response_id": (),
        "conversation": (),
        "prompt": (),
        "store": (False,),
        "background": (False,),
        "moderation": (),
        "tools": ([],),
        "tool_choice": ("none", "auto"),
    }
    spelling: ClassVar = {"prompt": "input", "messages": "input", "template_kwargs": "chat_template_kwargs"}

    input: Annotated[
        Several[Item], Field(min_length=1), string_as(lambda text: {"role": "user", "content": text})
    ]
    instructions: str | None = None
    max_output_tokens: TokenCount | None = None
    include: Several[str] = Field(default_factory=list)
    top_logprobs: TopLogprobs = 0
    text: TextOptions = TextOptions()
    reasoning: Reasoning = Reasoning()
    metadata: Annotated[dict[str, str], Field(fail_fast=True)] = Field(default_factory=dict)
    chat_template_kwargs: Json = Field(default_factory=dict)

    def query(self) -> Query:
        items = (
            [Item.model_validate({"role": "system", "content": self.instructions})]
            if self.instructions
            else []
        )
        chat = conversation.chat(
            (conversation.message(item.role, item.content) for item in items + self.input),
            self.chat_template_kwargs,
            thinking_off=self.reasoning.effort == "none",
        )
        has_logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        return self.make_query(
            [chat], max_tokens=self.max_output_tokens, logprobs=self.top_logprobs if has_logprobs else None
        )

    def reply(self, model: str, started: Started) -> "ResponsesReply":
        return ResponsesReply(model, started, self)


class ResponsesReply(Reply):
    id_prefix = "resp_"

    def __init__(self, model: str, started: Started, body: ResponsesBody) -> None:
        super().__init__(model, started)
        self._body = body
        self._item_id = new_id("msg_")
        self._place = {"item_id": self._item_id, "output_index": 0, "content_index": 0}
        self._numbers = count()

    def opening(self) -> list[Json]:
        response = self._response("in_progress", [])
        return [
            self._event("created", response=response),
            self._event("in_progress", response=response),
            self._event("output_item.added", output_index=0, item=self._item("in_progress", [])),
            self._event("content_part.added", **self._place, part=self._part()),
        ]

    def chunks(self, event: Event) -> list[Json]:
        if not isinstance(event, Text):
            return []
        logprobs = token_logprobs(event.logprobs)
        return [self._event("output_text.delta", **self._place, delta=event.text, logprobs=logprobs)]

    def closing(self) -> list[Json]:
        response = self.whole()
        [item] = response["output"]
        [part] = item["content"]
        return [
            self._event("output_text.done", **self._place, text=part["text"], logprobs=part["logprobs"]),
            self._event("content_part.done", **self._place, part=part),
            self._event("output_item.done", output_index=0, item=item),
            self._event(response["status"], response=response, **self.extensions()),
        ]

    def failure(self, error: ApiError) -> list[Json]:
        response = self._response("failed", [self._item("incomplete", [self._part()])])
        response["error"] = {"code": "server_error", "message": str(error)}
        return [self._event("failed", response=response)]

    def whole(self) -> Json:
        status = "incomplete" if self.choices[0].end.reason == "length" else "completed"
        usage = self.usage()
        return self._response(status, [self._item(status, [self._part()])]) | {
            "completed_at": int(time.time()) if status == "completed" else None,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "usage": {
                "input_tokens": usage.prompt,
                "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
                "output_tokens": usage.generated,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": usage.prompt + usage.generated,
            },
            **self.extensions(),
        }

    def _event(self, name: str, **fields: Any) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}

    def _part(self) -> Json:
        [choice] = self.choices
        logprobs = token_logprobs(choice.logprobs)
        return {"type": "output_text", "text": choice.text, "annotations": [], "logprobs": logprobs}

    def _item(self, status: str, parts: list[Json]) -> Json:
        return {
            "id": self._item_id,
            "type": "message",
            "role": "assistant",
            "status": status,
            "content": parts,
        }

    def _response(self, status: str, output: list[Json]) -> Json:
        body, params = self._body, self.started.params
        return {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "model": self.model,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "output": output,
            "instructions": body.instructions,
            "max_output_tokens": body.max_output_tokens,
            "metadata": body.metadata,
            "temperature": 1.0 if params.temperature is None else params.temperature,
            "top_p": 1.0 if params.top_p is None else params.top_p,
            "text": {"format": {"type": "text"}},
            "tools": [],
            "tool_choice": "auto",
            "parallel_tool_calls": True,
            "store": False,
            "truncation": "disabled",
        }
