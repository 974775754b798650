"""A JSON list of calls after one marker, as in Granite 3 and Phi-4-mini.

<|tool_call|>[{"name": "weather", "arguments": {"city": "Oslo"}}]
"""

from collections.abc import Sequence
from typing import ClassVar

from longstride.text.tools.format import Encode
from longstride.text.tools.history import Message
from longstride.text.tools.inline import Inline, dump
from longstride.text.tools.tool import Tool


class Granite3(Inline):
    signs: ClassVar[tuple[str, ...]] = ("<|start_of_role|>", "<|tool_call|>", "tools")
    markers: tuple[str, ...] = ("<|tool_call|>",)
    opener = "<|tool_call|>"
    lead = "["
    tail = "}"
    separator = ", "
    end = "]"


class Phi4(Granite3):
    """Its list has a closing marker too. Its template takes the tools as a field of the system message."""

    signs = ("<|tool|>", "<|/tool|>")
    markers = ("<|tool_call|>", "<|/tool_call|>")
    end = "]<|/tool_call|>"

    def _encode(self, encode: Encode, messages: list[Message], tools: Sequence[Tool]) -> list[int]:
        if not tools:
            return encode(messages)
        if messages[0]["role"] != "system":
            messages = [
                {"role": "system", "content": "You are a helpful assistant with some tools."},
                *messages,
            ]
        declared = dump([tool.declaration()["function"] for tool in tools])
        return encode([messages[0] | {"tools": declared}, *messages[1:]])
