"""What sloppy clients put in a history or a list of tools is read alike on each route, and kept."""

import json

import pytest

from longstride import RequestError
from longstride.protocols.chat import ChatBody
from longstride.protocols.messages import CountTokensBody
from longstride.protocols.responses import ResponsesBody
from longstride.session.history import template_messages


def shown(body, **fields):
    return [message["content"] for message in template_messages(body.read(fields).chat().messages)]


@pytest.mark.parametrize(
    "value",
    [
        {"temperature": 3, "type": "rain"},
        [{"id": 1}, {"id": 2}],
        [1, "a"],
        0,
        False,
        [{"type": "text", "text": 7}],
    ],
)
def test_a_result_that_is_any_value_is_shown_as_json(value):
    texts = [
        shown(ChatBody, messages=[{"role": "tool", "content": value}]),
        shown(ResponsesBody, input=[{"type": "function_call_output", "output": value}]),
        shown(
            CountTokensBody,
            messages=[{"role": "user", "content": [{"type": "tool_result", "content": value}]}],
        ),
    ]
    assert texts == [[f"A tool's result:\n{json.dumps(value)}"]] * 3


@pytest.mark.parametrize(
    ("block", "text"),
    [
        ("Bare.", "Bare."),
        ({"type": "text", "text": None}, ""),
        ({"type": "note", "text": {"value": "Inner."}}, None),
        ({"type": "row", "text": "Inner.", "score": 77}, None),
        ({"type": "note", "text": "Alone.", "cache_control": {}}, "Alone."),
        ({"type": "json", "data": {"id": 7, "status": "late"}}, None),
        ({"type": "document", "source": {"type": "content", "content": "Inner."}}, None),
        ({"type": "blob", "data": "A" * 2000, "signature": "s"}, '{"type": "blob", "data": "..."}\n'),
    ],
)
def test_an_odd_block_is_shown(block, text):
    messages = [{"role": "user", "content": [block]}]
    texts = [
        shown(body, messages=messages, input=messages) for body in (ChatBody, ResponsesBody, CountTokensBody)
    ]
    assert texts == [[json.dumps(block) + "\n" if text is None else text]] * 3


HI = [{"role": "user", "content": "Hi."}]


def chat(body, **fields):
    return body.read({"messages": HI, "input": HI, **fields}).chat()


def histories(*, said, call_id, name):
    """A turn with one call and its result, as each route would have it."""
    turn = {"role": "assistant", "content": said}
    return {
        ChatBody: [
            turn | {"tool_calls": [{"id": call_id, "function": {"name": name, "arguments": "{}"}}]},
            {"role": "tool", "tool_call_id": call_id, "content": "Done."},
        ],
        ResponsesBody: [
            turn,
            {"type": "function_call", "call_id": call_id, "name": name, "arguments": "{}"},
            {"type": "function_call_output", "call_id": call_id, "output": "Done."},
        ],
        CountTokensBody: [
            turn,
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": call_id, "name": name, "input": {}}],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": call_id, "content": "Done."}],
            },
        ],
    }


@pytest.mark.parametrize("body", [ChatBody, ResponsesBody, CountTokensBody])
def test_an_answer_without_content_and_a_numbered_call_without_a_name(body):
    def read(**fields):
        history = [{"role": "developer", "content": "Be brief."}, *HI, *histories(**fields)[body]]
        return template_messages(chat(body, messages=history, input=history).messages)

    odd = read(said=None, call_id=7, name=None)
    assert odd == read(said="", call_id="7", name="")
    assert [message["role"] for message in odd] == ["system", "user", "assistant", "tool"]
    misspelled = [{"role": "user", "text": "Hi."}]
    with pytest.raises(RequestError, match=r"\[0\]\.content is required"):
        chat(body, messages=misspelled, input=misspelled)


def test_a_tool_that_the_history_brings_in_again_counts_once():
    def found(*names):
        tools = [{"type": "function", "name": name} for name in names]
        space = {"type": "namespace", "name": "files", "description": "A disk.", "tools": tools}
        return {"type": "tool_search_output", "tools": [space]}

    tools = chat(ResponsesBody, input=[*HI, found("read", "write"), found("write", "move")]).tools
    assert [tool.name for tool in tools] == ["read", "write", "move"]


def test_a_hosted_tool_is_left_out_of_the_allowed_ones_too():
    tools = [{"type": "web_search"}, {"type": "function", "name": "f"}]
    choice = {"type": "allowed_tools", "mode": "auto", "tools": tools}
    assert chat(ResponsesBody, tools=tools, tool_choice=choice).tool_choice.names == ["f"]


def test_a_tool_in_another_routes_shape_is_not_taken_for_a_hosted_one():
    assert chat(CountTokensBody, tools=[{"type": "function", "name": "f", "input_schema": {}}]).tools
    with pytest.raises(RequestError, match=r"tools\[0\].name is required"):
        chat(CountTokensBody, tools=[{"type": "function", "function": {"name": "f"}}])
    with pytest.raises(RequestError, match="that this route has, not 'namespace'"):
        chat(ChatBody, tools=[{"type": "namespace", "name": "files", "tools": []}])


@pytest.mark.parametrize(("given", "taken"), [([], None), (True, {"type": "object"})])
def test_parameters_that_are_no_object_fail_no_request(given, taken):
    tool = {"name": "f", "parameters": given, "input_schema": given}
    for body in ChatBody, ResponsesBody, CountTokensBody:
        assert chat(body, tools=[tool | {"function": tool}]).tools[0].parameters == taken


@pytest.mark.parametrize(
    "after", [[], [{"role": "system", "content": "Be brief."}], [{"role": "assistant", "content": "It is"}]]
)
@pytest.mark.parametrize(
    "picture",
    [
        {"content": [{"type": "image_url", "image_url": {"url": "data:,"}}]},
        {"content": [{"type": "image_url", "text": "", "image_url": {"url": "data:,"}}]},
        {"content": [{"image_url": "data:,"}]},
        {"content": "What is this?", "images": ["aGk="]},
    ],
)
def test_a_picture_in_any_shape_is_refused_when_new_and_noted_later(picture, after):
    messages = [{"role": "user", **picture}, *after]
    with pytest.raises(RequestError, match="this model reads only text"):
        shown(ChatBody, messages=messages)
    assert "left out" in shown(ChatBody, messages=[*messages, *HI])[0]


@pytest.mark.parametrize("content", [None, "", []])
def test_a_refusal_is_kept(content):
    assert shown(ChatBody, messages=[{"role": "assistant", "content": content, "refusal": "No."}]) == ["No."]


@pytest.mark.parametrize("key", ["arguments", "args"])
def test_a_call_without_its_function_object_is_kept(key):
    messages = [{"role": "assistant", "tool_calls": [{"id": "a", "name": "f", key: {"x": 1}}]}]
    [turn] = template_messages(chat(ChatBody, messages=messages).messages)
    assert turn["tool_calls"][0]["function"] == {"name": "f", "arguments": {"x": 1}}


def test_a_search_that_found_no_tools_blocks_nothing():
    assert shown(ResponsesBody, input=[*HI, {"type": "tool_search_output"}]) == ["Hi."]


@pytest.mark.parametrize("spell", [dict, json.dumps])
@pytest.mark.parametrize("key", ["parameters", "input_schema", "inputSchema"])
def test_a_tools_schema_is_found_under_any_name(key, spell):
    schema = {"type": "object", "properties": {"a": {"type": "boolean"}}}
    tool = {"name": "f", key: spell(schema)}
    for body in ChatBody, ResponsesBody, CountTokensBody:
        assert chat(body, tools=[tool | {"function": tool}]).tools[0].parameters == schema
