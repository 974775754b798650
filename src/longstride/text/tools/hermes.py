"""Hermes JSON, as in Qwen2.5, Qwen3, Granite 4, Hermes 3 and SmolLM3.

<tool_call>
{"name": "weather", "arguments": {"city": "Oslo"}}
</tool_call>
"""

from collections.abc import Sequence
from typing import Any, ClassVar

from longstride.text.messages import Markup
from longstride.text.tools.declarations import for_signature
from longstride.text.tools.format import Encode, ToolFormat
from longstride.text.tools.history import Message
from longstride.text.tools.inline import Inline, dump, with_instructions
from longstride.text.tools.tool import Tool


class Hermes(ToolFormat):
    signs: ClassVar[tuple[str, ...]] = ('<tool_call>\n{"name": ', '"arguments": ', "</tool_call>")
    markers = ("<tool_call>", "</tool_call>")
    opener = "<tool_call>"
    lead = "\n"
    tail = "}\n</tool_call>"
    separator = "\n<tool_call>\n"


class Hermes3(Inline, Hermes):
    """Its `tool_use` template drops the text beside a call, and its default one drops the call."""

    signs = ("json_to_python_type", "<tool_call>")
    gap = "\n"

    def _encode(self, encode: Encode, messages: list[Message], tools: Sequence[Tool]) -> list[int]:
        template = self._tokenizer.template
        if not tools and template and template.source == template.tool_source:
            return encode(messages, tools=[])  # `tool_use` is the only template, and it needs a list
        return super()._encode(encode, messages, tools)

    def _declaration(self, tool: Tool) -> dict[str, Any]:
        declaration = tool.declaration()
        return declaration | {"function": for_signature(declaration["function"])}


class SmolLm3(Inline, Hermes):
    """Its template takes tools as `xml_tools`. Some GGUF files have a cut-down one that takes none."""

    signs = ("Reasoning Mode: ", "/no_think")
    gap = "\n"
    around_reasoning = ("<think>\n", "\n</think>\n")

    def _encode(self, encode: Encode, messages: list[Message], tools: Sequence[Tool]) -> list[int]:
        declared = [tool.declaration()["function"] for tool in tools]
        if not tools:
            return encode(messages)
        if "xml_tools" in self._tokenizer.tool_template_source:
            return encode(messages, xml_tools=declared)
        # The template takes these words in a system prompt for switches, and removes them.
        listed = (
            "\n".join(map(dump, declared)).replace("/think", "\\/think").replace("/no_think", "\\/no_think")
        )
        instructions = Markup(
            f"### Tools\n\nYou may call these functions:\n\n<tools>\n{listed}\n</tools>\n\n",
            "Write each call in this form:\n",
            self._marked(
                '<tool_call>\n{"name": <function-name>, "arguments": <args-json-object>}\n</tool_call>'
            ),
        )
        return encode(with_instructions(messages, instructions))
