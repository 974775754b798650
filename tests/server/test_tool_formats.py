"""The XML, Llama 3 and Mistral formats over HTTP, from scripted models with the real templates."""

import json
from dataclasses import dataclass, replace

import pytest

from tests.server.calls import CALLED, CHAT_ROUTES, CUT, ENDED, Answer, ask, choosing, formatted, tool
from tests.server.harness import CHAT, Server, body_for, user
from tests.support.grammars import record
from tests.support.models import chain, flag_special, scripted_model
from tests.support.shared import shared_file

ODD = "    007 R\u00f6me\n"  # a parser must not trim it
ESCAPED = ODD.replace("\n", "\\n")
OSLO, ROME = (["weather", json.dumps({"city": city}, ensure_ascii=False)] for city in ("Oslo", ODD))
CLOSE, TAG, CALLS, CALL_ID = "\n</parameter>", "<|python_tag|>", "[TOOL_CALLS]", "a1B2c3D4e"


@dataclass(frozen=True)
class Family:
    """The grammar supplies what `script` lacks. A frequency penalty makes a second call differ, and last."""

    template: str
    script: dict
    special: tuple[str, ...]
    answer: Answer
    in_history: str  # how the template shows the first call


FAMILIES = {
    "xml": Family(
        "Qwen3.5-4B",
        chain("<think>", "\n", "Hmm.", "</think>")
        | {"</think>": {"Checking.": 0.9, "<tool_call>": 0.07, "{": 0.03}, "Checking.": "<tool_call>"}
        | {"y": ">\n", ">\n": {"Oslo": 0.6, ODD: 0.4}, "Oslo": CLOSE, ODD: CLOSE}
        | {"</tool_call>": {"\n": 0.99, "<|im_end|>": 0.01}},
        (),
        Answer("Hmm.", "Checking.", [OSLO, ROME]),
        "<function=weather>\n<parameter=city>\nOslo\n</parameter>",
    ),
    "llama": Family(
        "meta-llama-Llama-3.2-3B-Instruct",
        {"\n": {"{": 0.5, TAG: 0.3, "Sunny.": 0.2}} | chain('"', "Oslo", '"'),
        (TAG,),
        Answer("", "", [OSLO]),
        '{"name": "weather", "parameters": {"city": "Oslo"}}',
    ),
    "mistral": Family(  # its first call has an id, and its second has none
        "mistralai-Mistral-Nemo-Instruct-2407",
        {"[/INST]": {"Checking.": 0.9, CALLS: 0.07, "{": 0.03}, "Checking.": CALLS}
        | {'"': {"Oslo": 0.5, ESCAPED: 0.3, CALL_ID: 0.2}, "Oslo": '"', ESCAPED: '"'}
        | {"}": {",": 0.7, "}": 0.299, "]": 0.001}},
        ("[/INST]", CALLS),
        Answer("", "Checking.", [OSLO, ROME]),
        '[TOOL_CALLS][{"name": "weather", "arguments": {"city": "Oslo"}, "id": "',
    ),
}


@pytest.fixture(scope="module", params=FAMILIES)
def family(request):
    return FAMILIES[request.param]


@pytest.fixture(scope="module")
def served(family, tmp_path_factory):
    folder = scripted_model(
        tmp_path_factory.mktemp("family"),
        family.script,
        template=shared_file(f"templates/{family.template}.jinja").read_text(),
        generation={"do_sample": False},
        max_position_embeddings=4096,
    )
    flag_special(folder, lambda text: text in family.special)
    with Server(folder, "--threads", "1", "--weights", "bf16") as running:
        yield running


def request(route, max_tokens=300, **fields):
    return body_for(route, "hi", max_tokens, **{"tools": [tool(route)], "frequency_penalty": 2} | fields)


def favouring(server, text, bias):
    [token] = server.post("/tokenize", {"prompt": text})["tokens"]
    return {"logit_bias": {token: bias}}


def generated(server, body):
    [choice] = server.post(CHAT, body | {"logprobs": True})["choices"]
    return [token["token"] for token in choice["logprobs"]["content"]]


@pytest.mark.parametrize("route", CHAT_ROUTES)
def test_each_tool_choice(family, served, route):
    def answer(*choice, **fields):
        return ask(served, route, request(route, **choosing(route, *choice), **fields))

    whole = replace(family.answer, end=CALLED[route])
    assert answer("auto") == whole
    assert answer("auto", False) == replace(whole, calls=[OSLO])
    assert answer("required") == replace(whole, text="")
    two = [tool(route, "alpha"), tool(route)]
    assert answer("weather", tools=two) == replace(whole, text="", calls=[OSLO])
    none = answer("none")
    assert (none.calls, none.end) == ([], ENDED[route])


@pytest.mark.parametrize("route", CHAT_ROUTES)
def test_a_call_that_is_cut_off_loses_nothing(family, served, route):
    in_value = request(route, generated(served, request(CHAT)).index("Oslo") + 1)
    cut = replace(family.answer, calls=[["weather", '{"city": "Oslo']], end=CUT[route])
    assert ask(served, route, in_value) == cut


@pytest.mark.parametrize("route", CHAT_ROUTES)
def test_a_format_goes_with_tools(family, served, route):
    body = request(route, **formatted(route, record(a={"const": 7})), **choosing(route, "auto", False))
    start = "a" if family is FAMILIES["llama"] else "{"  # where the answer and a call part ways
    answered = Answer(family.answer.reasoning, '{"a": 7}', [], ENDED[route])
    assert ask(served, route, body | favouring(served, start, 2)) == answered
    called = replace(answered, text="", calls=[OSLO], end=CALLED[route])
    assert ask(served, route, body | favouring(served, start, -2)) == called


def test_calls_and_results_go_back_in_the_history(family, served):
    options = {"model": "any", "tools": [tool(CHAT)], "frequency_penalty": 2}
    message = served.openai.chat.completions.create(messages=user("hi"), **options).choices[0].message
    results = [{"role": "tool", "tool_call_id": call.id, "content": "rainy"} for call in message.tool_calls]
    history = {"messages": [*user("hi"), message.to_dict(), *results], "tools": [tool(CHAT)]}
    tokens = served.post("/tokenize", history)["tokens"]
    prompt = served.post("/detokenize", {"tokens": tokens})["prompt"]
    assert (prompt.count(family.in_history), prompt.count("rainy")) == (1, len(family.answer.calls))
    assert served.post(CHAT, history | {"max_tokens": 1})["usage"]["prompt_tokens"] == len(tokens)


@pytest.mark.parametrize("family", ["llama"], indirect=True)
def test_llama_may_tag_its_call_or_answer_in_text(served):
    tagged = request(CHAT, **favouring(served, TAG, 2))
    assert generated(served, tagged)[0] == TAG
    assert ask(served, CHAT, tagged) == Answer("", "", [OSLO], CALLED[CHAT])
    talkative = request(CHAT, **favouring(served, "Sunny.", 2))
    assert ask(served, CHAT, talkative) == Answer("", "Sunny.", [], ENDED[CHAT])
    assert ask(served, CHAT, talkative | choosing(CHAT, "required")).calls == [OSLO]


@pytest.mark.parametrize("family", ["mistral"], indirect=True)
def test_the_id_that_mistral_makes_up_is_dropped(served):
    assert generated(served, request(CHAT)).count(CALL_ID) == 1
    assert CALL_ID not in json.dumps(served.post(CHAT, request(CHAT)))
