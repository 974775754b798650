"""Tool calls as text: how each model family is told of tools, held to them, and read back."""

from longstride.text.grammars.cases import InputFormat
from longstride.text.tokenizer import Tokenizer
from longstride.text.tools.deepseek import DeepSeek
from longstride.text.tools.format import ToolFormat
from longstride.text.tools.gemma import Gemma
from longstride.text.tools.generic import Generic
from longstride.text.tools.harmony import Harmony
from longstride.text.tools.hermes import Hermes, Hermes3, SmolLm3
from longstride.text.tools.json_list import Granite3, Phi4
from longstride.text.tools.llama import Llama
from longstride.text.tools.mistral import Mistral, MistralArgs
from longstride.text.tools.pythonic import Pythonic
from longstride.text.tools.qwen_xml import QwenXml
from longstride.text.tools.tool import Tool

__all__ = [
    "Generic",
    "InputFormat",
    "Tool",
    "ToolFormat",
    "find_tool_format",
]

# The first that fits is taken. Templates of the first two have the signs of plain Hermes too.
_FORMATS: tuple[type[ToolFormat], ...] = (
    Hermes3,
    SmolLm3,
    QwenXml,
    Hermes,
    Llama,
    Mistral,
    MistralArgs,
    Gemma,
    Harmony,
    Pythonic,
    Phi4,
    Granite3,
    DeepSeek,
)


def find_tool_format(tokenizer: Tokenizer) -> ToolFormat:
    """The format that the chat template is written for, or else the generic one."""
    return next((known for known in _FORMATS if known.fits(tokenizer)), Generic)(tokenizer)
