"""Bad input gets its protocol's error, naming the cause, and never a 500."""

import copy
import json

import anthropic
import openai
import pytest

from longstride.protocols import limits
from tests.server.harness import CHAT, COMPLETIONS, MESSAGES, RESPONSES, ROUTES, Server, body_for, user
from tests.support.models import random_model

COUNT = "/v1/messages/count_tokens"
POSTS = (*ROUTES, COUNT, "/tokenize", "/detokenize")
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
REGEX = {"structured_outputs": {"regex": "a"}}
TOOLS = [{"type": "function", "name": "f", "function": {"name": "f"}}]


def refusal(route, reply, status=400):
    """The error's message, once its status and shape are checked."""
    assert reply.status == status, reply.text
    assert reply.headers["content-type"] == "application/json"
    if route.startswith(MESSAGES):
        assert (reply.json["type"], reply.json["error"].keys()) == ("error", {"type", "message"})
    else:
        assert reply.json["error"].keys() == {"message", "type", "param", "code"}
    return reply.json["error"]["message"]


@pytest.mark.parametrize("route", POSTS)
def test_broken_bodies(server, route):
    nested = "[" * limits.NESTING + "]" * limits.NESTING
    for raw, cause in [
        (b"", "not valid JSON"),
        (b'{"messages": [', "not valid JSON"),
        (b'{"a": "\xff"}', "not valid JSON"),
        (b'{"temperature": NaN}', "NaN"),
        (b'{"seed": ' + b"9" * 5000 + b"}", "not valid JSON"),
        (b'{"tools": [{"default": -1e999}]}', "number in tools is too large"),
        (b"[]", "must be a JSON object"),
        (b'{"stop": ["\\ud800"]}', "lone surrogate (U+D800) in stop"),
        (b'{"\\udc00": 1}', "lone surrogate"),
        (f'{{"a": {nested}}}'.encode(), "nested more than 64"),
        (b"[" * 100_000, "nested more than 64"),
    ]:
        assert cause in refusal(route, server.send(route, raw))


def test_nesting_at_the_limit_is_accepted(server):
    nested = json.loads("[" * (limits.NESTING - 2) + "]" * (limits.NESTING - 2))
    assert server.send(CHAT, body_for(CHAT, "hi", chat_template_kwargs={"a": nested})).status == 200


@pytest.mark.parametrize("route", [CHAT, MESSAGES])
def test_a_body_over_the_limit(server, route):
    declared = server.send(route, b"", headers={"Content-Length": str(limits.BODY_BYTES_WITH_PICTURES + 1)})
    chunked = server.send(route, iter([b" " * limits.BODY_BYTES, b"{}"]))
    for reply in (declared, chunked):
        assert str(limits.BODY_BYTES) in refusal(route, reply, 413)


@pytest.mark.parametrize(
    ("route", "fields", "param", "cause"),
    [
        (CHAT, {"messages": []}, "messages", "is empty"),
        (CHAT, {"messages": None}, "messages", "is required"),
        (CHAT, {"messages": ["hi"]}, "messages[0]", "should be an object"),
        (CHAT, {"messages": user(5)}, "messages[0].content", "a string or a list"),
        (CHAT, {"messages": user(None)}, "messages[0].content", "is required"),
        (CHAT, {"messages": [{"role": "user\nhi", "content": ""}]}, "messages[0].role", "supports only"),
        (CHAT, {"messages": user([IMAGE])}, "messages[0].content[0].type", "'image_url'"),
        (CHAT, {"messages": user([{"type": "input_audio"}])}, "messages[0].content[0].type", "'input_audio'"),
        (CHAT, {"modalities": ["text", "audio"]}, "modalities", "not supported"),
        (CHAT, {"functions": TOOLS}, "functions", "not supported"),
        (
            CHAT,
            {"tools": [*TOOLS, {"function": {"name": "f", "description": "Another."}}]},
            "tools",
            "Two tools are named 'f'",
        ),
        (CHAT, {"tools": TOOLS * 257}, "tools", "limit is 256"),
        (CHAT, {"tools": [{"function": {"name": "a>b"}}]}, "tools[0].function.name", "not 'a>b'"),
        (CHAT, {"tools": [{"type": "custom"}]}, "tools[0].custom", "is required"),
        (CHAT, {"tools": TOOLS, "tool_choice": {"function": {"name": "g"}}}, "tool_choice", "'g'"),
        (CHAT, {"tool_choice": "required"}, "tool_choice", "no tools"),
        (CHAT, {"tool_choice": "any"}, "tool_choice", "not 'any'"),
        (CHAT, {"tools": TOOLS, **REGEX}, "structured_outputs.regex", "with tools"),
        (CHAT, {"response_format": {"type": "json_object"}, **REGEX}, "response_format", "one constraint"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "response_format", "have a json_schema"),
        (CHAT, {"structured_outputs": {"json": "{"}}, "structured_outputs.json", "outputs.json is not JSON"),
        (CHAT, {"structured_outputs": {"choice": []}}, "structured_outputs.choice", "one string or more"),
        (CHAT, {"prediction": {"type": "content", "content": "a" * 513}}, "prediction", "513 tokens"),
        (CHAT, {"thinking_token_budget": -3}, "thinking_token_budget", "greater than or equal to 0"),
        (COMPLETIONS, {"structured_outputs": {"regex": "("}}, "structured_outputs.regex", "outputs.regex"),
        (CHAT, {"temperature": "hot"}, "temperature", "valid number"),
        (CHAT, {"temperature": -1}, "temperature", "from 0 to 100"),
        (CHAT, {"max_tokens": True}, "max_tokens", "valid integer"),
        (CHAT, {"max_completion_tokens": -3}, "max_completion_tokens", "greater than or equal to 0"),
        (CHAT, {"min_tokens": 9}, "min_tokens", "at most max_tokens"),
        (CHAT, {"n": 129}, "n", "128"),
        (CHAT, {"stop": ["a"] * 33}, "stop", "limit is 32"),
        (CHAT, {"stop": "a" * 257}, "stop[0]", "limit is 256"),
        (CHAT, {"stop_token_ids": list(range(65))}, "stop_token_ids", "limit is 64"),
        (CHAT, {"cache_salt": "a" * 257}, "cache_salt", "limit is 256"),
        (CHAT, {"top_logprobs": 2, "logprobs": False}, "top_logprobs", "needs logprobs"),
        (CHAT, {"logprobs": True, "top_logprobs": 21}, "top_logprobs", "20"),
        (CHAT, {"logit_bias": {"a": 1}}, "logit_bias", "not a token id"),
        (CHAT, {"logit_bias": {"300": 1}}, "logit_bias", "outside the vocabulary"),
        (CHAT, {"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs", "reserved"),
        (CHAT, {"continue_final_message": True}, "messages", "must be an assistant's"),
        (COMPLETIONS, {"prompt": []}, "prompt", "is empty"),
        (COMPLETIONS, {"prompt": [1, "a"]}, "prompt", "list of token ids"),
        (COMPLETIONS, {"prompt": [[1], [-1]]}, "prompt", "Prompt 1: Token id -1"),
        (COMPLETIONS, {"prompt": ["a"] * 65, "n": 2}, "n", "is 130, but the limit is 128"),
        (COMPLETIONS, {"suffix": "a"}, "suffix", "fill in the middle"),
        (COMPLETIONS, {"best_of": 2}, "best_of", "not supported"),
        (RESPONSES, {"input": []}, "input", "is empty"),
        (RESPONSES, {"tool_choice": {"type": "file_search"}}, "tool_choice.type", "'file_search'"),
        (RESPONSES, {"text": {"format": {"type": "json_schema"}}}, "text.format", "or a schema"),
        (RESPONSES, {"input": [{"type": "item_reference"}]}, "input[0].id", "is required"),
        (RESPONSES, {"input": user([{"type": "input_image"}])}, "input[0].content[0].type", "'input_image'"),
        (MESSAGES, {"max_tokens": None}, None, "max_tokens is required"),
        (MESSAGES, {"messages": user([{"type": "image"}])}, None, "messages[0].content[0].type is 'image'"),
        (MESSAGES, {"tool_choice": {"type": "tool"}}, None, "tool_choice.name is required"),
        (MESSAGES, {"thinking": {"type": "hard"}}, None, "thinking.type is 'hard'"),
        (MESSAGES, {"output_config": {"format": {}}}, None, "output_config.format.type is required"),
        (
            COUNT,
            {"tools": [{"name": "f"}, {"name": "f", "description": "Another."}]},
            None,
            "Two tools are named 'f'",
        ),
        ("/tokenize", {"prompt": "a"}, "prompt", "either prompt or messages"),
        ("/detokenize", {"tokens": [300]}, "tokens", "outside the vocabulary"),
    ],
)
def test_a_bad_field_is_named(server, route, fields, param, cause):
    reply = server.send(route, body_for(route, "hi", stream=True) | fields)
    assert cause in refusal(route, reply)
    assert reply.json["error"].get("param") == param


def test_no_value_in_any_field_gives_a_500(server):
    values = [None, True, -1, 10**400, 0.5, "", "é", [], [None], [[]], [{}], {}, {"type": []}]
    shared = {"stream": False, "seed": 1, "top_k": 1, "top_p": 1, "min_tokens": 0, "cache_salt": "a"}
    shared |= {"logit_bias": {"1": 1}, "stop_token_ids": [1], "chat_template_kwargs": {"enable_thinking": 1}}
    messages = [{"role": "user", "name": "a", "content": [{"type": "text", "text": "a"}]}]
    bodies = {
        CHAT: shared
        | {"messages": messages, "n": 1, "stop": ["a"], "stream_options": {"include_usage": True}},
        COMPLETIONS: {"prompt": [[1]], "echo": True, "logprobs": 1, "suffix": ""},
        RESPONSES: {"input": user("a"), "instructions": "a", "include": ["a"], "text": {}, "metadata": {}},
        MESSAGES: {"messages": messages, "system": "a", "stop_sequences": ["a"], "thinking": None},
        "/tokenize": {"messages": user("a"), "prompt": None},
        "/detokenize": {"tokens": [1]},
    }
    for route, fields in bodies.items():
        body = body_for(route, "a", 1) | fields
        assert server.send(route, body).status == 200
        for path in paths(body):
            for value in values:
                reply = server.send(route, replaced(body, path, value))
                assert reply.status in (200, 400), (route, path, value, reply.text)


def paths(data):
    for key in data if isinstance(data, dict) else range(len(data)) if isinstance(data, list) else ():
        yield (key,)
        yield from ((key, *rest) for rest in paths(data[key]))


def replaced(data, path, value):
    changed = copy.copy(data)
    changed[path[0]] = replaced(data[path[0]], path[1:], value) if path[1:] else value
    return changed


@pytest.mark.parametrize("route", ROUTES)
def test_a_prompt_over_the_context_is_refused_before_the_stream(scripted, route):
    template_tokens = 0 if route == COMPLETIONS else 19
    reply = scripted.send(route, body_for(route, "x" * (129 - template_tokens), stream=True))
    # Clients look for their vendor's words, to know that they should shorten the conversation.
    assert refusal(route, reply) == (
        "prompt is too long: 129 tokens > 128 maximum"
        if route == MESSAGES
        else "This model's maximum context length is 128 tokens. "
        "The prompt has 129 tokens, but the context holds 128. (context_length_exceeded)"
    )
    assert route == MESSAGES or reply.json["error"]["code"] == "context_length_exceeded"


@pytest.mark.parametrize("route", ROUTES)
def test_settings_that_rule_out_every_token_are_the_clients_fault(server, route):
    body = body_for(route, "hi", min_tokens=5, stop_token_ids=[ord("a")], **REGEX)
    assert "rule out every token" in refusal(route, server.send(route, body))
    last = server.stream(route, body)[-1]
    if route == RESPONSES:
        assert last["response"]["error"]["code"] == "invalid_prompt"
    else:
        assert last["error"]["type"] == "invalid_request_error"


def test_unknown_routes_and_methods(server):
    for path in ("/docs", "/openapi.json", "/v1/responses/resp_1", "/v1/messages/batches"):
        assert path in refusal(path, server.send(path), 404)
    reply = server.send(MESSAGES)
    assert "GET" in refusal(MESSAGES, reply, 405)
    assert reply.headers["allow"] == "POST"


def test_a_model_that_fails_is_an_error_in_each_client(scripted):
    messages = [*user("hi"), {"role": "assistant", "content": "bad:"}]
    with pytest.raises(openai.InternalServerError, match="NaN"):
        scripted.openai.completions.create(model="any", prompt=["red ", "bad:"])
    with pytest.raises(openai.APIError, match="NaN"):
        list(scripted.openai.completions.create(model="any", prompt="bad:", stream=True))
    with pytest.raises(anthropic.APIError, match="NaN"):
        list(scripted.anthropic.messages.create(model="any", messages=messages, max_tokens=9, stream=True))
    scripted.wait_idle()


def test_a_model_without_a_template(tmp_path):
    with Server(random_model(tmp_path, template=None)) as server:
        assert "/v1/completions" in refusal(CHAT, server.send(CHAT, body_for(CHAT, "hi")))
        assert "/v1/completions" in server.remarks
