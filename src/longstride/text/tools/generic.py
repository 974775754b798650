"""For a template that knows no tools: Hermes JSON, taught by a system prompt and shown in plain turns."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from longstride.errors import RequestError
from longstride.text.tools.hermes import Hermes
from longstride.text.tools.history import Message, Turn, read_turns
from longstride.text.tools.lark import Spell
from longstride.text.tools.tool import Tool, check_names

_PROMPT = """You can call these tools:
{tools}

To call a tool, reply in this form:
<tool_call>
{{"name": "the tool's name", "arguments": {{"an argument's name": "its value"}}}}
</tool_call>
Its result comes back in <tool_response> tags. If you need no tool, answer in plain text."""


class Generic(Hermes):
    def encode_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Tool],
        *,
        template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[int]:
        check_names(tools)
        plain = self._messages(read_turns(messages))
        if not tools:
            return self._tokenizer.encode_chat(plain, template_kwargs=template_kwargs)
        prompt = _PROMPT.format(tools="\n".join(_dump(tool.declaration()["function"]) for tool in tools))
        if plain[0]["role"] == "system":
            prompt = f"{plain.pop(0)['content']}\n\n{prompt}"
        try:
            system = {"role": "system", "content": prompt}
            return self._tokenizer.encode_chat([system, *plain], template_kwargs=template_kwargs)
        except RequestError:  # some templates refuse the system role
            if not plain or plain[0]["role"] != "user":
                raise
        plain[0]["content"] = f"{prompt}\n\n{plain[0]['content']}"
        return self._tokenizer.encode_chat(plain, template_kwargs=template_kwargs)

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
            message = {key: value for key, value in turn.message.items() if key != "tool_calls"}
            calls = [f"<tool_call>\n{_dump(call['function'])}\n</tool_call>" for call in turn.calls]
            message["content"] = "\n".join(filter(None, [message["content"], *calls]))
            if after_results and message["role"] == "user":  # many templates insist that roles alternate
                messages[-1]["content"] += f"\n\n{message['content']}"
            else:
                messages.append(message)
            if after_results := bool(turn.results):
                results = (f"<tool_response>\n{r['content']}\n</tool_response>" for r in turn.results)
                messages.append({"role": "user", "content": "\n".join(results)})
        return messages


def _dump(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
