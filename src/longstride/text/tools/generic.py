"""For a template that knows no tools: Hermes JSON, taught by a system prompt and example turns."""

from collections.abc import Sequence
from typing import Any

from longstride.errors import RequestError
from longstride.text.grammars.lark import Spell
from longstride.text.tools.format import Encode
from longstride.text.tools.hermes import Hermes
from longstride.text.tools.history import Message, Turn
from longstride.text.tools.inline import dump
from longstride.text.tools.tool import Tool

_PROMPT = """You can call these tools:
{tools}

To call a tool, reply in this form:
<tool_call>
{{"name": "the tool's name", "arguments": {{"an argument's name": "its value"}}}}
</tool_call>
Its result comes back in <tool_response> tags. If you need no tool, answer in plain text."""

# Told only the form, a small model invents a result instead of calling. Shown a call alone, it calls for
# everything, so one example needs no tool.
_EXAMPLES = (
    ("user", "Who painted the Mona Lisa?"),
    ("assistant", "Leonardo da Vinci painted it."),
    ("user", "What time is it in Lima?"),
    ("assistant", '<tool_call>\n{"name": "get_time", "arguments": {"city": "Lima"}}\n</tool_call>'),
    ("user", "<tool_response>\n09:30\n</tool_response>"),
    ("assistant", "It is 09:30 in Lima."),
    ("user", "Add milk to my list."),
    ("assistant", '<tool_call>\n{"name": "add_item", "arguments": {"item": "milk"}}\n</tool_call>'),
    ("user", "<tool_response>\ndone\n</tool_response>"),
    ("assistant", "I have added milk to your list."),
)


class Generic(Hermes):
    def _encode(self, encode: Encode, messages: list[Message], tools: Sequence[Tool]) -> list[int]:
        if not tools:
            return encode(messages)
        prompt = _PROMPT.format(tools="\n".join(dump(tool.declaration()["function"]) for tool in tools))
        if messages[0]["role"] == "system":
            prompt, messages = f"{messages[0]['content']}\n\n{prompt}", messages[1:]
        first, *rest = [{"role": role, "content": content} for role, content in _EXAMPLES] + messages
        try:
            return encode([{"role": "system", "content": prompt}, first, *rest])
        except RequestError:  # some templates refuse the system role
            return encode([first | {"content": f"{prompt}\n\n{first['content']}"}, *rest])

    def grammar(self, tools: Sequence[Tool], *, spell: Spell, **options: Any) -> str:
        def as_in_prompt(marker: str) -> int | None:
            """The markers reach the prompt inside messages, where special tokens are spelled out."""
            token = spell(marker)
            return None if token is None or self._tokenizer.is_special(token) else token

        return super().grammar(tools, spell=as_in_prompt, **options)

    def _messages(self, turns: list[Turn]) -> list[Message]:
        messages: list[Message] = []
        after_results = False
        for turn in turns:
            message = turn.without_calls
            calls = [f"<tool_call>\n{dump(call['function'])}\n</tool_call>" for call in turn.calls]
            message["content"] = "\n".join(filter(None, [message["content"], *calls]))
            if after_results and message["role"] == "user":  # many templates insist that roles alternate
                messages[-1]["content"] += f"\n\n{message['content']}"
            else:
                messages.append(message)
            if after_results := bool(turn.results):
                results = (f"<tool_response>\n{r['content']}\n</tool_response>" for r in turn.results)
                messages.append({"role": "user", "content": "\n".join(results)})
        return messages
