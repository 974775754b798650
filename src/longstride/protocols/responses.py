"""OpenAI's Responses API: its requests."""

import pickle
from collections.abc import Callable
from functools import cached_property, partial
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from longstride.errors import FieldError, RequestError
from longstride.protocols.conversation import ConversationBody
from longstride.protocols.fields import Fields, Items, Json, by_type, string_as
from longstride.protocols.generation import GenerationBody, TopLogprobs
from longstride.protocols.responses_items import (
    AnyTool,
    FunctionTool,
    ItemList,
    SettingsItem,
    Toolbox,
    ToolsItem,
    as_messages,
)
from longstride.protocols.responses_reply import ResponsesReply
from longstride.protocols.responses_store import ResponseStore
from longstride.protocols.tools import HostedTool, Mode, Tools, without_hosted
from longstride.session.events import Started
from longstride.session.query import Chat, Query, ToolChoice


class NamedTool(Fields):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


class AllowedTools(Fields):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Tools[Annotated[NamedTool | HostedTool, by_type(NamedTool, other=HostedTool)]]


Choice = Annotated[
    Mode | NamedTool | AllowedTools, by_type(NamedTool, AllowedTools, words=("auto", "none", "required"))
]


class ResponsesBody(ConversationBody, GenerationBody):
    spelling: ClassVar = ConversationBody.spelling | {"prompt": "input", "messages": "input"}

    input: Annotated[ItemList, string_as(lambda text: {"role": "user", "content": text})] = Field(
        default_factory=list
    )
    prompt: object = None
    previous_response_id: str | None = None
    store: bool = True
    include: Items[str] = Field(default_factory=list)
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    metadata: Annotated[dict[str, str], Field(fail_fast=True)] = Field(default_factory=dict)
    tools: Tools[AnyTool] = Field(default_factory=list)
    tool_choice: Choice = "auto"

    _has_history: bool = False
    _keep: Callable[[Json], None] | None = None

    def use_store(self, store: ResponseStore) -> int:
        """Brings in the stored items that it names, and has its response stored if it asks for that.

        Returns the bytes of its input with those items.
        """
        self.input = store.expand(self.cache_salt, self.previous_response_id, self.input)
        self._has_history = True
        pickled = pickle.dumps(self.input)
        if self.store:
            self._keep = partial(store.keep, self.cache_salt, pickled)
        return len(pickled)

    def chat(self) -> Chat:
        if not self._has_history:  # as in a batch job: whatever it names is then not found
            ResponseStore().expand(None, self.previous_response_id, self.input)
        if self.prompt is not None:
            raise RequestError("prompt, a stored template, is not supported.", code="unsupported_parameter")
        if not self.input:
            raise FieldError(
                "", "input", " is empty." if "input" in self.model_fields_set else " is required."
            )
        if self.input[-1].type == "compaction_trigger":  # it asks for a summary, and not for an answer
            raise FieldError(
                "", "input", " asks for compaction, which is not supported.", "unsupported_parameter"
            )
        for item in self.input:
            if isinstance(item, SettingsItem):
                self.reasoning_effort = item.reasoning.effort or self.reasoning_effort
        return self.make_chat(
            as_messages(self.input, self._toolbox), self._toolbox.tools, self._tool_choice()
        )

    def query(self) -> Query:
        has_logprobs = self.logprobs or self.top_logprobs or "message.output_text.logprobs" in self.include
        return self.make_query([self.chat()], logprobs=self.top_logprobs if has_logprobs else None)

    def reply(self, model: str, started: Started) -> ResponsesReply:
        form = self.response_format
        schema = (
            {"name": "response", "schema": form.constraint()} if form and form.type == "json_schema" else {}
        )
        echoed = {
            "instructions": "".join(block.text or "" for block in self.instructions) or None,
            "max_output_tokens": self.max_tokens,
            "metadata": self.metadata,
            "text": {"format": {"type": form.type if form else "text", **schema}},
            "tools": [
                tool.model_dump() if isinstance(tool, FunctionTool) else given
                for tool, given in zip(self.tools, self.as_given.get("tools") or (), strict=False)
            ],
            "tool_choice": self.as_given.get("tool_choice") or "auto",
            "parallel_tool_calls": self.parallel_tool_calls,
            "previous_response_id": self.previous_response_id,
            "store": self._keep is not None,
        }
        return ResponsesReply(model, started, echoed, self._toolbox.origins, self._keep)

    @cached_property
    def _toolbox(self) -> Toolbox:
        later = [tool for item in self.input if isinstance(item, ToolsItem) for tool in item.tools]
        return Toolbox(self.tools, later)

    def _tool_choice(self) -> ToolChoice:
        choice = self.tool_choice
        if isinstance(choice, str):
            return ToolChoice(choice)
        named: list[NamedTool] = [choice] if isinstance(choice, NamedTool) else without_hosted(choice.tools)
        names = [self._toolbox.shown_name(tool.namespace, tool.name) for tool in named]
        return (
            ToolChoice("required", False, names)
            if isinstance(choice, NamedTool)
            else ToolChoice(choice.mode, True, names)
        )
