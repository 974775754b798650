"""Structured output and tool loops through the official packages, against SmolLM2."""

import json
from typing import Literal

import pydantic
import pytest

from tests.server.calls import choosing, formatted, tool
from tests.server.harness import CHAT, FIXED_COSTS, MESSAGES, RESPONSES, Server, body_for, patched, user

QUESTION, RESULT = "What is the weather in Oslo?", "17 degrees, sunny"
GREEDY = {"model": "any", "extra_body": {"temperature": 0}}


class Person(pydantic.BaseModel):
    name: str
    age: int
    pet: Literal["cat", "dog"] | None


@pytest.fixture(scope="module")
def smol(smol_model):
    with Server(smol_model, command=patched(FIXED_COSTS)) as running:
        yield running


def must_call(route):
    """Left to choose, a model this small makes the weather up."""
    return choosing(route, "required", parallel=False)


def test_parse_with_a_pydantic_class(smol):
    messages = user("Ada is 36 and has a cat. Describe her in JSON.")
    people = [
        smol.openai.chat.completions.parse(messages=messages, response_format=Person, **GREEDY)
        .choices[0]
        .message.parsed,
        smol.openai.responses.parse(input=messages, text_format=Person, **GREEDY).output_parsed,
        smol.anthropic.messages.parse(
            messages=messages, output_format=Person, max_tokens=99, **GREEDY
        ).parsed_output,
    ]
    assert [(person.name, person.age) for person in people] == [("Ada", 36)] * 3


def test_a_tool_loop_in_chat(smol):
    def create(messages, **choice):
        options = {"tools": [tool(CHAT)], "max_tokens": 60, **choice, **GREEDY}
        return smol.openai.chat.completions.create(messages=messages, **options).choices[0]

    first = create(user(QUESTION), **must_call(CHAT))
    [call] = first.message.tool_calls
    assert (first.finish_reason, json.loads(call.function.arguments)) == ("tool_calls", {"city": "Oslo"})
    second = create(
        [*user(QUESTION), first.message, {"role": "tool", "tool_call_id": call.id, "content": RESULT}]
    )
    assert (second.finish_reason, "17" in second.message.content) == ("stop", True)


def test_a_tool_loop_in_responses(smol):
    options = {"tools": [tool(RESPONSES)], "max_output_tokens": 60, **GREEDY}
    [call] = smol.openai.responses.create(input=QUESTION, **must_call(RESPONSES), **options).output
    assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Oslo"})
    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    assert "17" in smol.openai.responses.create(input=[*user(QUESTION), call, result], **options).output_text


def test_a_tool_loop_in_messages(smol):
    options = {"tools": [tool(MESSAGES)], "max_tokens": 60, **GREEDY}
    first = smol.anthropic.messages.create(messages=user(QUESTION), **must_call(MESSAGES), **options)
    [call] = first.content
    assert (first.stop_reason, call.name, call.input) == ("tool_use", "weather", {"city": "Oslo"})
    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
    history = [*user(QUESTION), {"role": "assistant", "content": first.content}, *user([result])]
    second = smol.anthropic.messages.create(messages=history, **options)
    assert (second.stop_reason, "17" in second.content[0].text) == ("end_turn", True)


@pytest.mark.parametrize(
    "fields",
    [formatted(CHAT, Person.model_json_schema()), {"tools": [tool(CHAT)], **choosing(CHAT, "weather")}],
)
def test_forced_tokens_have_the_logprobs_of_plain_decoding(smol, fields):
    body = body_for(CHAT, QUESTION, 40, seed=3, logprobs=True, top_logprobs=3, **fields)
    before = smol.metrics().get("accepted_tokens_total:grammar", 0)
    fast, plain = (smol.post(CHAT, body | {"speculate": on})["choices"][0] for on in (True, False))
    assert smol.metrics()["accepted_tokens_total:grammar"] > before
    assert fast["logprobs"] == plain["logprobs"]
    scored = [chunk["choices"][0]["logprobs"] for chunk in smol.stream(CHAT, body)]
    assert [token for each in scored if each for token in each["content"]] == plain["logprobs"]["content"]
