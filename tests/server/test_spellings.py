"""A field that another server would act on is honoured on every route, or refused by its own name."""

import json

import pytest

from tests.server.harness import (
    CHAT,
    COMPLETIONS,
    MESSAGES,
    RESPONSES,
    ROUTES,
    Server,
    body_for,
    text_of,
    user,
)
from tests.server.test_errors import refusal
from tests.support.models import chain, scripted_model

SCHEMA = {
    "type": "object",
    "properties": {"n": {"const": 7}},
    "required": ["n"],
    "additionalProperties": False,
}
SAME = [
    (
        {"repetition_penalty": 0.2},
        [{"repeat_penalty": 0.2}, {"options": {"repeat_penalty": 0.2, "repeat_last_n": -1}}],
    ),
    (
        {"seed": 2},
        [{"seed": None, "sampling_seed": 2}, {"seed": None, "sampling_params": {"sampling_seed": 2}}],
    ),
    ({"logit_bias": {"65": 100}}, [{"logit_bias": [[65, 100], [66, False]]}]),
    (
        {"structured_outputs": {"regex": "ab"}},
        [{"regex": "ab"}, {"guided_regex": "ab"}, {"guided_choice": ["ab"]}],
    ),
    ({"format": "json"}, [{"json_schema": {"name": "n"}}, {"guided_json": {"description": "Any."}}]),
    ({"regex": "ab"}, [{name: 'root ::= "ab"'} for name in ("grammar", "guided_grammar", "ebnf")]),
    (
        {"regex": r'\{"n": 7\}'},
        [
            *({name: SCHEMA} for name in ("json_schema", "guided_json", "format")),
            {"json_schema": json.dumps(SCHEMA)},
            {"response_format": {"type": "json_object", "schema": SCHEMA}},
            {"response_format": {"type": "json_schema", "json_schema": SCHEMA}},
            {"response_format": {"type": "json_schema", "schema": SCHEMA}},
            {"text": {"format": {"type": "json_schema", "name": "n", "schema": SCHEMA}}},
            {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}},
        ],
    ),
]
# What llama.cpp's page, Ollama's clients and vLLM's send when nobody has changed a setting.
NEUTRAL = {
    **{
        "typical_p": 1.0,
        "mirostat": 0,
        "mirostat_tau": 5,
        "dry_multiplier": 0,
        "dry_base": 1.75,
        "top_n_sigma": -1,
    },
    **{
        "repeat_last_n": 64,
        "repeat_penalty": 1.0,
        "n_predict": -1,
        "n_probs": 0,
        "grammar": "",
        "logit_bias": [],
    },
    **{"samplers": ["penalties", "dry", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"], "n": 1},
    **{
        "cache_prompt": True,
        "options": {"num_ctx": 4096},
        "best_of": 1,
        "raw": False,
        "context": {"page": "home"},
        "skip_special_tokens": True,
        "stop": [],
    },
}
REFUSED = [
    {"typical_p": 0.9},
    {"mirostat": 2},
    {"dry_multiplier": 0.8},
    {"repeat_last_n": 64, "repeat_penalty": 1.1},
    {"samplers": ["top_k"]},
    {"stop_regex": "a+"},
    {"lora_path": "adapter"},
    {"length_penalty": 2},
    {"return_logprob": True},
    {"input_ids": [1, 2]},
    {"context": [1, 2]},
    {"sampling_params": [{"max_new_tokens": 2}]},
    {"parse_tool_calls": False},
    {"preserved_tokens": ["<|im_start|>"]},
]


def answer(server, route, **fields):
    return text_of(route, server.post(route, body_for(route, "hi", 16, **{"seed": 1} | fields)))


@pytest.mark.parametrize("route", ROUTES)
def test_every_spelling_gives_the_same_answer(server, route):
    plain = answer(server, route)
    assert answer(server, route, **NEUTRAL) == plain
    for ours, others in SAME:
        expected = answer(server, route, **ours)
        assert expected != plain
        assert [other for other in others if answer(server, route, **other) != expected] == []


@pytest.mark.parametrize("route", ROUTES)
def test_limits_and_stops_under_any_name(scripted, route):
    def text(**fields):
        body = {k: v for k, v in body_for(route, "\n").items() if not k.startswith("max")}
        return text_of(route, scripted.post(route, body | fields))

    for name in ("max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict", "max_new_tokens"):
        assert (text(**{name: 1}), text(**{name: -1})) == ("Hello", "Hello there")
    assert text(options={"num_predict": 1}) == text(max_tokens=9, n_predict=1) == "Hello"
    for stops in ({"stop": "th"}, {"stop_sequences": ["th"]}, {"stop": "zz", "options": {"stop": ["th"]}}):
        assert text(max_tokens=9, **stops) == "Hello "


@pytest.mark.parametrize("route", ROUTES)
def test_a_whole_number_may_be_written_with_a_point(server, route):
    whole = {"seed": 5, "top_k": 40, "n": 1, "n_predict": 3, "reasoning_budget": -1}
    assert answer(server, route, **{k: float(v) for k, v in whole.items()}) == answer(server, route, **whole)
    for fields in ({"top_k": 1.5}, {"seed": 2.0**60}):
        assert "valid integer" in refusal(route, server.send(route, body_for(route, "hi", **fields)))


def test_only_the_route_without_a_template_takes_raw(server):
    assert answer(server, COMPLETIONS, raw=True) == answer(server, COMPLETIONS)
    assert refusal(CHAT, server.send(CHAT, body_for(CHAT, "hi", raw=True))) == "raw is not supported."


def test_no_limit_overrides_the_routes_default(scripted):
    usage = scripted.post(COMPLETIONS, {"prompt": "red ", "max_tokens": -1})["usage"]
    assert usage["total_tokens"] == 128


@pytest.mark.parametrize("route", ROUTES)
def test_what_we_lack_is_refused_by_name(server, route):
    elsewhere = {
        RESPONSES: {"n": 2},
        MESSAGES: {"logprobs": True},
        CHAT: {"echo": True},
        COMPLETIONS: {"system": "a"},
    }
    for fields in [*REFUSED, elsewhere[route]]:
        name = next(iter(fields))
        assert (
            refusal(route, server.send(route, body_for(route, "hi", **fields))) == f"{name} is not supported."
        )
    for fields, cause in [
        ({"options": {"mirostat": 1}}, "options.mirostat is not"),
        ({"repeat_penalty": 0}, "repeat_penalty must be"),
        ({"options": {"top_k": "a"}}, "options.top_k should be"),
        ({"json_schema": {"name": "n", "parameters": SCHEMA}}, "json_schema should have its schema under"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"name": "n", "json_schema": SCHEMA}}},
            "response_format should have its schema under",
        ),
        ({"guided_regex": "("}, "Cannot enforce guided_regex"),
        ({"repeat_penalty": 2, "repetition_penalty": 3}, "they differ"),
    ]:
        assert cause in refusal(route, server.send(route, body_for(route, "hi", **fields)))


def test_a_seed_of_minus_one_is_a_new_one_which_the_reply_gives(server):
    replies = [server.post(CHAT, body_for(CHAT, "hi", seed=-1)) for _ in range(2)]
    assert replies[0]["seed"] != replies[1]["seed"]
    assert text_of(CHAT, server.post(CHAT, body_for(CHAT, "hi", seed=replies[0]["seed"]))) == text_of(
        CHAT, replies[0]
    )


@pytest.mark.parametrize("route", [CHAT, RESPONSES, MESSAGES])
def test_the_prompts_switches_under_any_name(server, route):
    off = answer(server, route, chat_template_kwargs={"enable_thinking": False})
    assert off != answer(server, route)
    for fields in ({"think": False}, {"thinking": {"type": "disabled"}}, {"reasoning": {"effort": "none"}}):
        assert answer(server, route, **fields) == off
    assert (
        answer(server, route, system="Be brief.")
        == answer(server, route, instructions="Be brief.")
        != answer(server, route)
    )


def test_routes_answer_without_v1(server):
    for route in ROUTES:
        body = body_for(route, "hi", seed=1)
        assert text_of(route, server.post(route[3:], body)) == text_of(route, server.post(route, body))
    assert server.send("/models").json == server.send("/v1/models").json
    assert refusal(MESSAGES, server.send("/messages", {"messages": user("hi")})) == "max_tokens is required."


def test_the_templates_end_of_turn_and_stops_that_spell_special_tokens(tmp_path):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|endoftext|>\n{% endfor %}assistant:\n"
    table = chain(":", "Fine.", "<|endoftext|>", "More.") | chain("go", "A.", "<|im_start|>", "user", " B.")
    folder = scripted_model(tmp_path, table, template=template, generation={"do_sample": False})
    with Server(folder, "--threads", "1") as server:
        for fields in ({}, {"stop": "<|endoftext|>"}, {"regex": "Fine.(More.)?"}):
            [choice] = server.post(CHAT, body_for(CHAT, "hi", **fields))["choices"]
            assert (choice["message"]["content"], choice["finish_reason"]) == ("Fine.", "stop")
        for stop, text in [
            ("<|im_start|>", "A."),
            (".<|im_start|>user", "A"),
            ("<|im_start|>x", "A.user B."),
        ]:
            assert (
                text_of(COMPLETIONS, server.post(COMPLETIONS, body_for(COMPLETIONS, "go", stop=stop))) == text
            )


@pytest.mark.parametrize("route", ROUTES)
def test_an_empty_value_asks_for_nothing(server, route):
    empty = {
        "stop": "",
        "stop_sequences": [""],
        "chat_template": "",
        "lora_path": "",
        "allowed_token_ids": [],
    }
    empty |= {"logprobs": False, "reasoning_effort": "", "stop_regex": ""}
    assert answer(server, route, **empty) == answer(server, route)


def test_logprobs_are_given_beside_another_servers_default(server):
    [chat] = server.post(CHAT, body_for(CHAT, "hi", 1, top_logprobs=2, n_probs=0))["choices"]
    [text] = server.post(COMPLETIONS, body_for(COMPLETIONS, "hi", 1, logprobs=True))["choices"]
    assert (len(chat["logprobs"]["content"][0]["top_logprobs"]), len(text["logprobs"]["tokens"])) == (2, 1)
