"""OpenAI's Responses API: the items of its input, and its tools."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Annotated, Literal, NamedTuple

from pydantic import BeforeValidator, ConfigDict, Field

from longstride.protocols.content import CallId, Content, Result, as_text, check_content, parts_of
from longstride.protocols.fields import Fields, Items, by_type
from longstride.protocols.tools import Custom, Function, HostedTool, ToolName, Tools, without_hosted
from longstride.session.query import Call, Message
from longstride.text.tools import Tool


class FunctionTool(Function):
    type: Literal["function"] = "function"


class CustomTool(Custom):
    type: Literal["custom"]


class Namespace(Fields):
    type: Literal["namespace"]
    name: ToolName
    description: str = ""
    tools: Tools[
        Annotated[FunctionTool | CustomTool | HostedTool, by_type(FunctionTool, CustomTool, other=HostedTool)]
    ]


AnyTool = Annotated[
    FunctionTool | CustomTool | Namespace | HostedTool,
    by_type(FunctionTool, CustomTool, Namespace, other=HostedTool),
]


class Origin(NamedTuple):
    """A tool as the client knows it."""

    namespace: str | None
    name: str
    is_custom: bool


class Toolbox:
    """A request's tools as one flat list. A namespace goes into a name only where two would clash."""

    def __init__(self, given: Iterable[AnyTool], later: Iterable[AnyTool]) -> None:
        """Adds to `given` the `later` tools, from the history. Of one that comes again, the newest counts."""
        found = list(_members(given))
        declared = {(namespace, tool.name) for namespace, tool in found}
        newest = {(namespace, tool.name): (namespace, tool) for namespace, tool in _members(later)}
        found += [entry for key, entry in newest.items() if key not in declared]
        places = Counter(name for _, name in {(namespace, tool.name) for namespace, tool in found})
        self.tools: list[Tool] = []
        self.origins: dict[str, Origin] = {}
        for namespace, tool in found:
            shown = f"{namespace}.{tool.name}" if namespace and places[tool.name] > 1 else tool.name
            self.tools.append(replace(tool, name=shown))
            self.origins[shown] = Origin(namespace, tool.name, tool.input_format is not None)

    def shown_name(self, namespace: str | None, name: str) -> str:
        qualified = f"{namespace}.{name}"
        return qualified if namespace and qualified in self.origins else name


def _members(given: Iterable[AnyTool]) -> Iterator[tuple[str | None, Tool]]:
    """Each tool, with its namespace. The first of a namespace carries that namespace's description."""
    own: list[FunctionTool | CustomTool | Namespace] = without_hosted(given)
    for entry in own:
        if not isinstance(entry, Namespace):
            yield None, entry.tool()
            continue
        members: list[FunctionTool | CustomTool] = without_hosted(entry.tools)
        for index, tool in enumerate(member.tool() for member in members):
            heading = f"{entry.name}: {entry.description}" if entry.description and not index else entry.name
            yield entry.name, replace(tool, description=f"[{heading}] {tool.description or ''}")


class MessageItem(Fields):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content | None = None


class ReasoningItem(Fields):
    type: Literal["reasoning"]
    content: Content = Field(default_factory=list)
    summary: Content = Field(default_factory=list)


class CallItem(Fields):
    type: Literal["function_call", "custom_tool_call"]
    call_id: CallId = ""
    namespace: str | None = None
    name: str = ""
    arguments: object = ""
    input: object = None


class OutputItem(Fields):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: CallId | None = None
    output: Result = Field(default_factory=list)


class ToolsItem(Fields):
    """Tools that join a conversation part of the way through."""

    type: Literal["additional_tools", "tool_search_output"]
    tools: Tools[AnyTool] = Field(default_factory=list)


class Reference(Fields):
    """An item of a stored response."""

    type: Literal["item_reference"]
    id: str


class Effort(Fields):
    effort: str | None = None


class SettingsItem(Fields):
    """Changes the effort of reasoning from here on. It is no part of the conversation."""

    type: Literal["configuration_update"]
    reasoning: Effort = Effort()


class OtherItem(Fields):
    """An item that only the vendor makes, such as a hosted tool's call."""

    model_config = ConfigDict(extra="allow")

    type: str


def _with_type(item: object) -> object:
    """A reference may leave out its type, as a message may."""
    if isinstance(item, dict) and [key for key in item if item[key] is not None] == ["id"]:
        return item | {"type": "item_reference"}
    return item


Item = Annotated[
    MessageItem | ReasoningItem | CallItem | OutputItem | ToolsItem | Reference | SettingsItem | OtherItem,
    by_type(
        MessageItem, ReasoningItem, CallItem, OutputItem, ToolsItem, Reference, SettingsItem, other=OtherItem
    ),
    BeforeValidator(_with_type),
]
ItemList = Items[Item]


def as_messages(items: Iterable[Item], toolbox: Toolbox) -> list[Message]:
    """One answer's reasoning, text and calls are separate items here. The session joins them again."""
    messages = []
    for index, item in enumerate(items):
        match item:
            case MessageItem():
                check_content(item.content, item.role, f"input[{index}]")
                messages.append(Message(item.role, parts_of(item.content or (), f"input[{index}].content")))
            case ReasoningItem():
                text = "".join(block.text or "" for block in item.content or item.summary)
                messages += [Message("assistant", reasoning=text)] if text else []
            case CallItem():
                name = toolbox.shown_name(item.namespace, item.name)
                arguments = item.arguments if item.input is None else {"input": item.input}
                messages.append(Message("assistant", calls=[Call(item.call_id, name, arguments)]))
            case OutputItem():
                parts = parts_of(item.output, f"input[{index}].output")
                messages.append(Message("tool", parts, call_id=item.call_id))
            case OtherItem():
                role: Literal["assistant", "user"] = "assistant" if item.type.endswith("_call") else "user"
                messages.append(Message(role, [as_text(item.model_dump())]))
    return messages
