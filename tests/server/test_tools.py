"""Reasoning and calls in every protocol, from scripted models with the real templates."""

import json

import pytest

from tests.server.calls import (
    CALLED,
    CHAT_ROUTES,
    CITY,
    CUT,
    ENDED,
    Answer,
    ask,
    choosing,
    formatted,
    thinking,
    tool,
    whole_answer,
)
from tests.server.harness import CHAT, MESSAGES, RESPONSES, Server, body_for, user
from tests.server.test_errors import paths, replaced
from tests.support.models import chain, scripted_model
from tests.support.shared import shared_file

END, QUOTE = "<|im_end|>", '<|"|>'
ODD = "    007 R\u00f6me\n"  # a parser must not trim it
OSLO, ROME = (["weather", json.dumps({"city": city}, ensure_ascii=False)] for city in ("Oslo", ODD))
THOUGHT = "Hmm, two cities."
SEVEN = {
    "type": "object",
    "properties": {"n": {"const": 7}},
    "required": ["n"],
    "additionalProperties": False,
}


def script(opener, closer, call, quote, second):
    """The grammar supplies the rest. A frequency penalty of 2 makes the second call differ, and the last."""
    return (
        {
            "\n": {opener: 0.9, "Checking.": 0.1},
            quote: {"Oslo": 0.6, second: 0.4},
            "Oslo": quote,
            second: quote,
        }
        | {closer: {"Checking.": 0.9, call: 0.07, "{": 0.03}, "Checking.": call}
        | chain("Hmm, ", "two cities.", closer)
    )


FAMILIES = {
    "Qwen-Qwen3-0.6B": script("<think>", "</think>", "<tool_call>", '"', ODD.replace("\n", "\\n"))
    | {"<think>": "Hmm, ", "</tool_call>": {"\n": 0.99, END: 0.01}},
    "google-gemma-4-31B-it": script("<|channel>", "<channel|>", "<|tool_call>", QUOTE, ODD)
    | chain("<|channel>", "thought\n", "Hmm, ")
    | {"<tool_call|>": {"<|tool_call>": 0.95, END: 0.05}},
}


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    folder = scripted_model(
        tmp_path_factory.mktemp("family"),
        FAMILIES[request.param],
        template=shared_file(f"templates/{request.param}.jinja").read_text(),
        generation={"do_sample": False},
        max_position_embeddings=4096,
    )
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    for token in tokenizer["added_tokens"]:  # Gemma's markers are special tokens, and Qwen's are not
        token["special"] |= "|" in token["content"]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    with Server(folder, "--threads", "1", "--weights", "bf16") as running:
        yield running


def test_ollamas_client_gets_thinking_and_whole_calls(family):
    def weather(city: str, days: int | None = None):
        """Gets the weather in a city."""

    request = {"model": "any", "messages": user("Oslo and Rome?"), "think": True}
    request |= {"tools": [tool(CHAT)], "options": {"frequency_penalty": 2}}
    whole, parts = family.ollama.chat(**request), list(family.ollama.chat(**request, stream=True))
    for replies in ([whole], parts):
        messages = [reply.message for reply in replies]
        assert "".join(message.thinking or "" for message in messages) == THOUGHT
        assert "".join(message.content for message in messages) == "Checking."
        calls = [call.function for message in messages for call in message.tool_calls or ()]
        assert [(call.name, call.arguments) for call in calls] == [
            ("weather", {"city": c}) for c in ("Oslo", ODD)
        ]
        assert replies[-1].done_reason == "stop"
    assert not any(part.message.thinking and part.message.content for part in parts)

    assert not family.ollama.chat(**request | {"think": False, "tools": [weather]}).message.thinking
    options = request["options"] | {"num_predict": whole.eval_count - 6}
    cut = family.ollama.chat(**request | {"options": options})
    assert (cut.done_reason, cut.message.tool_calls) == ("length", whole.message.tool_calls[:1])
    assert family.ollama.show("any").capabilities == ["completion", "tools", "thinking"]


def test_ollamas_results_find_their_calls_by_name(family):
    calls = [{"function": {"name": name, "arguments": {}}} for name in ("weather", "time")]
    history = [*user("Hi"), {"role": "assistant", "tool_calls": calls}]
    results = [{"role": "tool", "tool_name": name, "content": name * 2} for name in ("weather", "time")]
    fields = {"stream": False, "options": {"num_predict": 1}, "cache_salt": "by name"}
    for order in (results, results[::-1]):
        length = family.post("/api/chat", {"messages": history + order, **fields})["prompt_eval_count"]
    family.wait_for(f"prompt_tokens={length} cached_tokens={length - 1} ")  # so the prompts were the same


def request(route, max_tokens=300, **fields):
    shared = {"tools": [tool(route)], "frequency_penalty": 2, **thinking(route)}
    return body_for(route, "hi", max_tokens, **shared | fields)


@pytest.mark.parametrize("route", CHAT_ROUTES)
def test_reasoning_text_and_two_calls(family, route):
    first, second = (ask(family, route, request(route)) for _ in range(2))
    assert first == Answer(THOUGHT, "Checking.", [OSLO, ROME], CALLED[route])
    assert len({*first.ids, *second.ids}) == 4


@pytest.mark.parametrize("route", CHAT_ROUTES)
def test_each_tool_choice(family, route):
    def answer(*choice, **fields):
        return ask(family, route, request(route, **choosing(route, *choice), **fields))

    assert answer("auto", False) == Answer(THOUGHT, "Checking.", [OSLO], CALLED[route])
    assert answer("required") == Answer(THOUGHT, "", [OSLO, ROME], CALLED[route])
    two = [tool(route, "alpha"), tool(route)]
    assert answer("weather", tools=two) == Answer(THOUGHT, "", [OSLO], CALLED[route])
    assert (answer("none").calls, answer("none").end) == ([], ENDED[route])


def test_allowed_tools(family):
    for route in (CHAT, RESPONSES):
        allowed = {"mode": "required", "tools": [choosing(route, "weather")["tool_choice"]]}
        choice = {"type": "allowed_tools", **({"allowed_tools": allowed} if route == CHAT else allowed)}
        body = request(route, tools=[tool(route, "alpha"), tool(route)], tool_choice=choice)
        assert ask(family, route, body).calls == [OSLO, ROME]


@pytest.mark.parametrize("route", CHAT_ROUTES)
def test_thinking_off_and_on_a_budget(family, route):
    assert ask(family, route, request(route, **thinking(route, on=False))).reasoning == ""
    spellings = [{"reasoning_budget": 0}, {"thinking_token_budget": 0}]
    spellings += [{"thinking": {"type": "enabled", "budget_tokens": 0}}] * (route == MESSAGES)
    for fields in spellings:
        assert ask(family, route, request(route, **fields)) == Answer(
            "", "Checking.", [OSLO, ROME], CALLED[route]
        )


def test_reasoning_tokens_are_counted(family):
    counts = {
        family.post(CHAT, request(CHAT))["usage"]["completion_tokens_details"]["reasoning_tokens"],
        family.post(RESPONSES, request(RESPONSES))["usage"]["output_tokens_details"]["reasoning_tokens"],
        family.post(MESSAGES, request(MESSAGES))["usage"]["output_tokens_details"]["thinking_tokens"],
    }
    [choice] = family.post(CHAT, request(CHAT, logprobs=True))["choices"]
    assert counts == {[token["token"] for token in choice["logprobs"]["content"]].index("Checking.")}


@pytest.mark.parametrize("route", CHAT_ROUTES)
def test_a_call_that_is_cut_off_loses_nothing(family, route):
    [choice] = family.post(CHAT, request(CHAT, logprobs=True))["choices"]
    tokens = [token["token"] for token in choice["logprobs"]["content"]]
    in_value = request(route, tokens.index("Oslo") + 1)
    assert ask(family, route, in_value) == Answer(
        THOUGHT, "Checking.", [["weather", '{"city": "Oslo']], CUT[route]
    )
    if route == MESSAGES:
        assert family.post(route, in_value)["content"][-1]["input"] == {"city": "Oslo"}
    if route == RESPONSES:
        statuses = [item["status"] for item in family.post(route, in_value)["output"]]
        assert statuses == ["completed", "completed", "incomplete"]

    start, stop = tokens.index("Checking."), tokens.index("Checking.") + 5
    in_name = Answer(THOUGHT, "".join(tokens[start:stop]), [], CUT[route])
    assert ask(family, route, request(route, stop)) == in_name
    assert ask(family, route, request(route, start - 2)) == Answer("Hmm, ", "", [], CUT[route])


@pytest.mark.parametrize("route", [CHAT, RESPONSES])
def test_a_call_that_was_cut_off_can_be_sent_back(family, route):
    def send(arguments):
        function = {"name": "weather", "arguments": arguments}
        if route == CHAT:
            call = {"role": "assistant", "tool_calls": [{"id": "a", "function": function}]}
            result = {"role": "tool", "tool_call_id": "a", "content": "Bad JSON."}
        else:
            call = {"type": "function_call", "call_id": "a", **function}
            result = {"type": "function_call_output", "call_id": "a", "output": "Bad JSON."}
        history = {"messages" if route == CHAT else "input": [*user("hi"), call, result]}
        return family.send(route, request(route, 1, **history))

    whole = json.dumps({"city": "R\u00f6me", "days": [-1.5e-9, True, None, {}]})
    assert [whole[:end] for end in range(len(whole)) if send(whole[:end]).status != 200] == []
    sizes = {send(text).json["usage"]["total_tokens"] for text in ('{"city": "Os', '{"city": "Os"}')}
    assert len(sizes) == 1
    for broken in ("{oops", "{} {}", '{"a": 1, oops'):
        assert send(broken).status == 200


def test_a_stop_string_in_a_call_is_no_normal_finish(family):
    assert ask(family, CHAT, request(CHAT, stop="sl")).end == "length"


@pytest.mark.parametrize("route", CHAT_ROUTES)
def test_a_format_starts_after_reasoning_and_goes_with_tools(family, route):
    def answer(marker, bias, **fields):
        [token] = family.post("/tokenize", {"prompt": marker})["tokens"]
        return ask(
            family, route, request(route, logit_bias={token: bias}, **formatted(route, SEVEN) | fields)
        )

    assert answer("{", 1, tools=[]) == answer("{", 1) == Answer(THOUGHT, '{"n": 7}', [], ENDED[route])
    called = answer("{", -5, parallel_tool_calls=False)
    assert (called.text, called.calls[0], called.end) == ("", OSLO, CALLED[route])


def test_each_sample_has_its_own_calls(family):
    choices = family.post(CHAT, request(CHAT, n=3))["choices"]
    answers = [whole_answer(CHAT, {"choices": [choice]}) for choice in choices]
    assert [answer.calls for answer in answers] == [[OSLO, ROME]] * 3
    assert len({call_id for answer in answers for call_id in answer.ids}) == 6


@pytest.mark.parametrize("max_tokens", [2, 33, 300])
def test_replies_and_chunks_validate(family, validate, max_tokens):
    body = request(CHAT, max_tokens, logprobs=True, stream_options={"include_usage": True})
    validate(family.post(CHAT, body), "CreateChatCompletionResponse")
    for chunk in family.stream(CHAT, body):
        validate(chunk, "CreateChatCompletionStreamResponse")
    extra = formatted(RESPONSES, SEVEN) | choosing(RESPONSES, "weather") if max_tokens == 33 else {}
    body = request(RESPONSES, max_tokens, top_logprobs=1, **extra)
    validate(family.post(RESPONSES, body), "Response")
    for event in family.stream(RESPONSES, body):
        validate(event, "ResponseStreamEvent")


def test_the_clients_rebuild_streams_and_send_them_back(family):
    """All three histories must give one prompt, which the prefix cache shows token for token."""
    options = {"model": "any", "extra_body": {"frequency_penalty": 2, "cache_salt": "history"}}
    chat = options | thinking(CHAT) | {"tools": [tool(CHAT)]}
    chat["tools"][0]["function"]["strict"] = True
    with family.openai.chat.completions.stream(messages=user("hi"), **chat) as stream:
        message = stream.get_final_completion().choices[0].message
    results = [{"role": "tool", "tool_call_id": call.id, "content": "sunny"} for call in message.tool_calls]
    history = [*user("hi"), message.to_dict(), *results]
    size = family.openai.chat.completions.create(messages=history, max_tokens=1, **chat).usage.prompt_tokens
    tokens = family.post("/tokenize", {"messages": history, "tools": [tool(CHAT)], **thinking(CHAT)})[
        "tokens"
    ]
    prompt = family.post("/detokenize", {"tokens": tokens})["prompt"]
    assert (len(tokens), prompt.count(THOUGHT), prompt.count("Oslo"), prompt.count("sunny")) == (
        size,
        1,
        1,
        2,
    )

    responses = options | thinking(RESPONSES) | {"tools": [tool(RESPONSES)]}
    with family.openai.responses.stream(input="hi", **responses) as stream:
        output = stream.get_final_response().output
    assert [item.type for item in output] == ["reasoning", "message", "function_call", "function_call"]
    results = [{"type": "function_call_output", "call_id": c.call_id, "output": "sunny"} for c in output[2:]]
    history = [*user("hi"), *output, *results]
    usage = family.openai.responses.create(input=history, max_output_tokens=1, **responses).usage
    assert (usage.input_tokens, usage.input_tokens_details.cached_tokens) == (size, size - 1)

    messages = options | thinking(MESSAGES) | {"tools": [tool(MESSAGES)]}
    with family.anthropic.messages.stream(messages=user("hi"), max_tokens=300, **messages) as stream:
        blocks = stream.get_final_message().content
    assert [block.type for block in blocks] == ["thinking", "text", "tool_use", "tool_use"]
    results = [{"type": "tool_result", "tool_use_id": block.id, "content": "sunny"} for block in blocks[2:]]
    history = [*user("hi"), {"role": "assistant", "content": blocks}, *user(results)]
    usage = family.anthropic.messages.create(messages=history, max_tokens=1, **messages).usage
    assert (usage.input_tokens, usage.cache_read_input_tokens) == (1, size - 1)
    assert family.anthropic.messages.count_tokens(messages=history, **messages).input_tokens == size


def text(words):
    return {"type": "text", "text": words, "cache_control": {"type": "ephemeral"}}


AGENT_SCHEMA = CITY | {"$schema": "http://json-schema.org/draft-07/schema#", "additionalProperties": False}
AGENTS = {
    MESSAGES: {
        "system": [text("x-anthropic-billing-header: cch=1;"), text("Rules.")],
        "messages": [
            *user([text("hi")]),
            {
                "role": "assistant",
                "content": [
                    {"type": "redacted_thinking", "data": "x"},
                    {"type": "thinking", "thinking": "So.", "signature": "x"},
                    {
                        "type": "tool_use",
                        "id": "a",
                        "name": "weather",
                        "input": {},
                        "caller": {"type": "direct"},
                    },
                ],
            },
            *user(
                [
                    {"type": "tool_result", "tool_use_id": "a", "is_error": True, "content": [text("No.")]},
                    text("Again."),
                ]
            ),
        ],
        "tools": [tool(MESSAGES, schema=AGENT_SCHEMA) | {"cache_control": {"type": "ephemeral"}}],
        "tool_choice": {"type": "auto"},
        "thinking": {"type": "enabled", "budget_tokens": 31999},
        "output_config": {"effort": "high"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "metadata": {"user_id": "a"},
        "max_tokens": 32000,
    },
    RESPONSES: {
        "instructions": "Rules.",
        "input": [
            {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "More."}]},
            *user("hi"),
            {"type": "reasoning", "summary": [], "content": None, "encrypted_content": None},
            {"type": "function_call", "call_id": "a", "name": "weather", "arguments": "{}"},
            {
                "type": "function_call_output",
                "call_id": "a",
                "output": [{"type": "input_text", "text": "No."}],
            },
            *user("Again."),
        ],
        "tools": [tool(RESPONSES, schema=AGENT_SCHEMA) | {"strict": False}],
        "tool_choice": "auto",
        "reasoning": {"effort": "medium", "summary": "auto"},
        "text": {"verbosity": "low"},
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "a",
        "store": False,
    },
}


@pytest.mark.parametrize("route", AGENTS)
def test_a_coding_agents_request(family, route):
    assert ask(family, route, AGENTS[route] | {"frequency_penalty": 2}).calls == [OSLO, ROME]


def test_no_value_in_any_field_gives_a_500(scripted):
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    history = [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": ""},
    ]
    chat = {"messages": history, "tools": [tool(CHAT)], "prediction": {"type": "content", "content": "a"}}
    for route, body in {CHAT: chat, **AGENTS}.items():
        body = body | choosing(route, "weather") | formatted(route, {})
        # Each new schema costs a process, so what is inside them is left to the grammar's own tests.
        for path in (p for p in paths(body) if {"parameters", "input_schema"}.isdisjoint(p[:-1])):
            for value in (None, -1, "", [], {"type": []}):
                reply = scripted.send(route, replaced(body, path, value))
                assert reply.status in (200, 400), (route, path, value, reply.text)
