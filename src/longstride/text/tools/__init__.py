"""Tool calls as text: how each model family is told of tools, held to them, and read back."""

from longstride.text.grammars.cases import InputFormat
from longstride.text.tokenizer import Tokenizer
from longstride.text.tools.format import ToolFormat
from longstride.text.tools.gemma import Gemma
from longstride.text.tools.generic import Generic
from longstride.text.tools.hermes import Hermes
from longstride.text.tools.llama import Llama
from longstride.text.tools.mistral import Mistral
from longstride.text.tools.qwen_xml import QwenXml
from longstride.text.tools.tool import Tool

__all__ = [
    "InputFormat",
    "Tool",
    "ToolFormat",
    "find_tool_format",
]


def find_tool_format(tokenizer: Tokenizer) -> ToolFormat:
    """The format that the chat template writes calls in, or else the generic one."""
    # Templates write the same text with and without Jinja's escapes.
    source = tokenizer.tool_template_source.replace("\\n", "\n").replace('\\"', '"')
    if "tools" in source and "tool_calls" in source:
        for known in (QwenXml, Hermes, Llama, Mistral, Gemma):
            if all(sign in source for sign in known.signs):
                return known(tokenizer)
    return Generic(tokenizer)
