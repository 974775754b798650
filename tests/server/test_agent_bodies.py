"""What coding agents send: their tool round trips, their kinds of tool, and items that we do not know."""

import json

import pytest

from tests.server import agent_bodies
from tests.server.agent_bodies import (
    CALLS,
    PLACE,
    ROUTES,
    RULES,
    SCRIPT,
    SCRIPT_GRAMMAR,
    TASK,
    function,
    texts,
)
from tests.server.calls import CHAT_ROUTES, tool
from tests.server.harness import CHAT, MESSAGES, RESPONSES, body_for, user
from tests.server.prompts import PromptServer
from tests.server.reader import TEMPLATES, THOUGHT, WORD, reader_model

SCHEMAS = {
    CHAT: ("CreateChatCompletionResponse", "CreateChatCompletionStreamResponse"),
    RESPONSES: ("Response", "ResponseStreamEvent"),
}
READ = function("read_note", agent_bodies.parameters("path", path={"type": "string"}), type="function")
GRAMMAR = {"syntax": "lark", "definition": SCRIPT_GRAMMAR}
SHORT = {"model": "any", "extra_body": {"max_tokens": 40}}


@pytest.fixture(scope="module", params=TEMPLATES)
def reader(request, tmp_path_factory):
    folder = reader_model(tmp_path_factory.mktemp("reader"), request.param, CALLS)
    with PromptServer(folder, "--weights", "bf16") as running:
        yield running


def streamed(server, route, body):
    """The reply that the official client puts together from a stream."""
    if route == CHAT:
        stream = server.openai.chat.completions.stream(model="any", messages=[], extra_body=body)
        with stream as events:
            return events.get_final_completion().to_dict()
    if route == RESPONSES:
        with server.openai.responses.stream(model="any", input=[], extra_body=body) as events:
            return events.get_final_response().to_dict()
    with server.anthropic.messages.stream(model="any", messages=[], max_tokens=1, extra_body=body) as events:
        return events.get_final_message().to_dict()


def said(reply):
    """A reply's reasoning, and its text or else its one call's name and arguments."""
    match reply:
        case {"choices": [{"message": {"reasoning_content": thought, "tool_calls": [{"function": call}]}}]}:
            return thought, call["name"], json.loads(call["arguments"])
        case {"output": [{"content": [{"text": thought}]}, {"name": name, "arguments": arguments}]}:
            return thought, name, json.loads(arguments)
        case {"output": [{"content": [{"text": thought}]}, {"name": name, "input": text}]}:
            return thought, name, {"input": text}
        case {"content": [{"thinking": thought}, {"name": name, "input": arguments}]}:
            return thought, name, arguments
        case (
            {"choices": [{"message": {"reasoning_content": thought, "content": text}}]}
            | {"output": [{"content": [{"text": thought}]}, {"content": [{"text": text}]}]}
            | {"content": [{"thinking": thought}, {"text": text}]}
        ):
            return thought, text
    return reply


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("agent", ROUTES, ids=lambda agent: agent.__name__)
def test_a_round_trip(reader, agent, stream):
    def send(body):
        body |= {"cache_salt": f"{agent.__name__} {stream}"}
        return streamed(reader, ROUTES[agent], body) if stream else reader.post(ROUTES[agent], body)

    name = "run_script" if agent is agent_bodies.codex_with_its_own_model else "read_note"
    called = send(agent())
    assert said(called) == (THOUGHT, name, CALLS[name])
    assert said(send(agent(called))) == (THOUGHT, WORD)
    first, second = reader.prompts(2)
    assert first.text.index(RULES) < first.text.index(PLACE) < first.text.index(f"{TASK}<|im_end|>")
    assert THOUGHT in second.text
    assert (first.cached, second.cached >= first.length) == (0, True)


@pytest.mark.parametrize("reader", ["json"], indirect=True)
@pytest.mark.parametrize("agent", [a for a in ROUTES if ROUTES[a] in SCHEMAS], ids=lambda a: a.__name__)
def test_replies_follow_openais_schemas(reader, validate, agent):
    route = ROUTES[agent]
    whole, chunk = SCHEMAS[route]
    for body in (agent(), agent(reader.post(route, agent()))):
        validate(reader.post(route, body), whole)
        for each in reader.stream(route, body):
            validate(each, chunk)


def create_response(server, stream, **fields):
    if not stream:
        return server.openai.responses.create(**fields, **SHORT)
    with server.openai.responses.stream(**fields, **SHORT) as events:
        return events.get_final_response()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("namespace", [None, "files"])
@pytest.mark.parametrize("kind", ["function", "custom"])
def test_a_response_names_the_kind_and_namespace_of_a_call(reader, kind, namespace, stream):
    custom = function("run_script", type="custom", format={"type": "grammar", **GRAMMAR})
    given = READ if kind == "function" else custom
    tools = [
        {"type": "namespace", "name": namespace, "description": "", "tools": [given]} if namespace else given
    ]
    first = create_response(reader, stream, input=TASK, tools=tools)
    call = first.output[-1]
    assert (call.name, call.namespace) == (given["name"], namespace)
    if kind == "function":
        assert (call.type, json.loads(call.arguments)) == ("function_call", CALLS["read_note"])
    else:
        assert (call.type, call.input) == ("custom_tool_call", SCRIPT)

    result = {"type": f"{call.type}_output", "call_id": call.call_id, "output": WORD}
    resent = create_response(reader, stream, input=[*user(TASK), *first.output, result], tools=tools)
    named = create_response(reader, stream, input=[result], previous_response_id=first.id, tools=tools)
    assert resent.output_text == named.output_text == WORD
    assert len({prompt.text for prompt in reader.prompts(2)}) == 1


def test_two_namespaces_may_share_a_name(reader):
    tools = [{"type": "namespace", "name": name, "description": "", "tools": [READ]} for name in ("a", "b")]
    choice = {"type": "function", "namespace": "b", "name": "read_note"}
    first = create_response(reader, False, input=TASK, tools=tools, tool_choice=choice)
    assert (first.output[-1].namespace, first.output[-1].name) == ("b", "read_note")
    create_response(reader, False, input="Go on.", previous_response_id=first.id, tools=tools)
    assert [reader.prompt.count(f"{name}.read_note") for name in ("a", "b")] == [1, 2]


def test_a_custom_tool_in_chat_completions(reader, validate):
    custom = function("run_script", format={"type": "grammar", "grammar": GRAMMAR})
    options = {"tools": [{"type": "custom", "custom": custom}], **SHORT}
    create = reader.openai.chat.completions.create
    reply = create(messages=user(TASK), **options)
    validate(reply.to_dict(), "CreateChatCompletionResponse")
    [call] = reply.choices[0].message.tool_calls
    assert (call.type, call.custom.name, call.custom.input) == ("custom", "run_script", SCRIPT)

    chunks = create(messages=user(TASK), stream=True, **options)
    [delta] = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    assert (delta.index, delta.type, delta.to_dict()["custom"]) == (0, "custom", call.custom.to_dict())

    history = [
        *user(TASK),
        reply.choices[0].message,
        {"role": "tool", "tool_call_id": call.id, "content": WORD},
    ]
    assert create(messages=history, **options).choices[0].message.content == WORD
    assert SCRIPT in reader.prompt or json.dumps(SCRIPT, ensure_ascii=False) in reader.prompt


@pytest.mark.parametrize("route", CHAT_ROUTES)
def test_a_hosted_tool_is_left_out_with_one_log_line(reader, route):
    hosted = {"type": f"hosted_{CHAT_ROUTES.index(route)}", "name": "elsewhere"}
    for tools in ([tool(route)], [hosted, tool(route)], [tool(route), hosted]):
        reader.post(route, body_for(route, TASK, 1, tools=tools))
    assert len({prompt.text for prompt in reader.prompts(3)}) == 1
    assert reader.log.count(hosted["type"]) == 1


@pytest.mark.parametrize("route", CHAT_ROUTES)
def test_an_unknown_block_is_shown_without_its_encoded_data(reader, route):
    block = {"type": "tide_chart", "port": "Brest", "encrypted_content": "c2VjcmV0"}
    turns = [{"role": role, "content": [block, *texts(role)]} for role in ("user", "assistant", "user")]
    reader.post(route, {"input" if route == RESPONSES else "messages": turns, "max_tokens": 1})
    assert (reader.prompt.count('"port": "Brest"'), "c2VjcmV0" in reader.prompt) == (3, False)


def test_an_unknown_item_is_shown_as_its_speakers(reader):
    search = {"type": "web_search_call", "id": "ws_1", "action": {"query": "tides"}}
    reader.post(RESPONSES, body_for(RESPONSES, [*user(TASK), search, {"type": "memo", "note": "Brest"}], 1))
    *_, answer, question, _ = reader.prompt.split("<|im_start|>")
    assert (answer.split()[0], "tides" in answer) == ("assistant", True)
    assert (question.split()[0], "Brest" in question) == ("user", True)


def test_the_latest_configuration_update_sets_the_effort(reader):
    def prompt(effort, *updates):
        items = [{"type": "configuration_update", "reasoning": {"effort": each}} for each in updates]
        reader.post(RESPONSES, body_for(RESPONSES, [*user(TASK), *items], 1, reasoning={"effort": effort}))
        return reader.prompt

    assert prompt("high", "low", "none", None) == prompt("none") != prompt("high") == prompt("none", "high")


def test_only_a_request_for_compaction_is_refused(reader):
    trigger = {"type": "compaction_trigger"}
    refusal = reader.send(RESPONSES, body_for(RESPONSES, [*user(TASK), trigger], 1))
    assert (refusal.status, refusal.json["error"]["code"]) == (400, "unsupported_parameter")
    assert reader.post(RESPONSES, body_for(RESPONSES, [trigger, *user(TASK)], 1))["output"]


def test_an_offer_of_another_protocol_is_declined_quietly(reader):
    log = reader.remarks
    offer = {"Connection": "Upgrade", "Upgrade": "websocket"}
    assert [reader.send(path, headers=offer).status for path in (RESPONSES, "/responses")] == [426, 426]
    counted = reader.send(
        f"{MESSAGES}/count_tokens", {"messages": user(TASK)}, headers=offer | {"Upgrade": "h2c"}
    )
    assert (counted.status, reader.remarks) == (200, log)
