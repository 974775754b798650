"""Hermes JSON, as in Qwen2.5 and Qwen3.

<tool_call>
{"name": "weather", "arguments": {"city": "Oslo"}}
</tool_call>
"""

from typing import ClassVar

from longstride.text.tools.format import ToolFormat


class Hermes(ToolFormat):
    signs: ClassVar[tuple[str, ...]] = ('<tool_call>\n{"name": ', '"arguments": ', "</tool_call>")
    markers = ("<tool_call>", "</tool_call>")
    opener = "<tool_call>"
    lead = "\n"
    tail = "}\n</tool_call>"
    separator = "\n<tool_call>\n"
