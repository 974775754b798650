"""Tools in each protocol's spelling, and what an answer says whichever way it came."""

import json
from dataclasses import dataclass, field

from tests.server.harness import CHAT, MESSAGES, RESPONSES

CHAT_ROUTES = (CHAT, RESPONSES, MESSAGES)
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
CALLED = {CHAT: "tool_calls", RESPONSES: "completed", MESSAGES: "tool_use"}
CUT = {CHAT: "length", RESPONSES: "incomplete", MESSAGES: "max_tokens"}
ENDED = {CHAT: "stop", RESPONSES: "completed", MESSAGES: "end_turn"}


def tool(route, name="weather", schema=CITY, description="Gets the weather in a city."):
    named = {"name": name, "description": description}
    if route == MESSAGES:
        return named | {"input_schema": schema}
    function = named | {"parameters": schema}
    return {"type": "function", **({"function": function} if route == CHAT else function)}


def choosing(route, choice="auto", parallel=True):
    """`choice` is auto, none, required or a tool's name."""
    if route == MESSAGES:
        kind = {"auto": "auto", "none": "none", "required": "any"}.get(choice, "tool")
        return {"tool_choice": {"type": kind, "name": choice, "disable_parallel_tool_use": not parallel}}
    if choice not in ("auto", "none", "required"):
        choice = {
            "type": "function",
            **({"function": {"name": choice}} if route == CHAT else {"name": choice}),
        }
    return {"tool_choice": choice, "parallel_tool_calls": parallel}


def formatted(route, schema):
    given = {"type": "json_schema", "name": "answer", "schema": schema}
    if route in (RESPONSES, MESSAGES):
        return {"text" if route == RESPONSES else "output_config": {"format": given}}
    return {"response_format": {"type": "json_schema", "json_schema": given}}


def thinking(route, on=True):
    if route == MESSAGES:
        return {"thinking": {"type": "adaptive" if on else "disabled"}}
    effort = "high" if on else "none"
    return {"reasoning_effort": effort} if route == CHAT else {"reasoning": {"effort": effort}}


@dataclass
class Answer:
    reasoning: str = ""
    text: str = ""
    calls: list = field(default_factory=list)  # [name, the arguments' text]
    end: str = ""
    ids: list = field(default_factory=list, compare=False)

    def call(self, call_id, name, arguments=""):
        self.ids.append(call_id)
        self.calls.append([name, arguments])


def whole_answer(route, reply):
    if route == CHAT:
        [choice] = reply["choices"]
        message = choice["message"]
        answer = Answer(
            message.get("reasoning_content", ""), message["content"] or "", [], choice["finish_reason"]
        )
        for call in message.get("tool_calls", ()):
            answer.call(call["id"], **call["function"])
        return answer
    answer = Answer(end=reply["status" if route == RESPONSES else "stop_reason"])
    for part in reply["output" if route == RESPONSES else "content"]:
        match part:
            case {"type": "reasoning", "content": [{"text": text}]} | {"thinking": text}:
                answer.reasoning += text
            case {"content": [{"text": text}]} | {"text": text}:
                answer.text += text
            case {"type": "function_call"}:
                answer.call(part["call_id"], part["name"], part["arguments"])
            case _:
                answer.call(
                    part["id"],
                    part["name"],
                    part.get("partial_json", json.dumps(part["input"], ensure_ascii=False)),
                )
    return answer


def streamed_answer(chunks):
    answer = Answer()
    for chunk in chunks:
        match chunk:
            case {"choices": [{"delta": delta, "finish_reason": end}]}:
                answer.reasoning += delta.get("reasoning_content", "")
                answer.text += delta.get("content", "")
                answer.end = end
                for call in delta.get("tool_calls", ()):
                    if "id" in call:
                        answer.call(call["id"], call["function"]["name"])
                    answer.calls[call["index"]][1] += call["function"]["arguments"]
            case {"type": "response.reasoning_text.delta", "delta": text} | {"delta": {"thinking": text}}:
                answer.reasoning += text
            case {"type": "response.output_text.delta", "delta": text} | {"delta": {"text": text}}:
                answer.text += text
            case {"type": "response.output_item.added", "item": {"call_id": call_id, "name": name}}:
                answer.call(call_id, name)
            case {"content_block": {"id": call_id, "name": name}}:
                answer.call(call_id, name)
            case {"delta": {"partial_json": text}} | {"delta": str(text)}:
                answer.calls[-1][1] += text
            case {"response": {"status": end}} | {"delta": {"stop_reason": end}}:
                answer.end = end
    return answer


def ask(server, route, body):
    """The answer, which must be the same streamed and without speculation."""
    answer = whole_answer(route, server.post(route, body))
    assert streamed_answer(server.stream(route, body)) == answer
    assert whole_answer(route, server.post(route, body | {"speculate": False})) == answer
    return answer
