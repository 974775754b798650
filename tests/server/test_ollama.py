"""Ollama's API, through its official client. test_tools.py has its calls and its thinking."""

import json
import math
from datetime import UTC, datetime

import ollama
import pytest

from longstride.durations import parse_duration
from tests.checkpoints.gguf_files import random_gguf
from tests.server.harness import CHAT, COMPLETIONS, Server, eventually, text_of, user
from tests.support.ollama_store import add_model

SEEDED = {"seed": 3, "temperature": 0.9, "num_predict": 24}
SAME = {"seed": 3, "temperature": 0.9, "max_tokens": 24}
SCHEMA = {
    "type": "object",
    "properties": {"n": {"enum": [7, 8]}},
    "required": ["n"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def several(tmp_path_factory):
    """Serves all of a store: a chat model with a Modelfile, a base model, and one with a template in Go."""
    folder = tmp_path_factory.mktemp("several")
    store, bare = folder / "store", random_gguf(folder / "bare", metadata={"tokenizer.chat_template": None})
    chat = random_gguf(folder / "chat", metadata={"general.file_type": 0})
    add_model(
        store, "library/pirate/latest", chat, system="Arr.", params={"stop": ["a", "b"], "num_predict": 5}
    )
    add_model(store, "me/base/1b", bare, template="{{ .Prompt }}")
    add_model(store, "library/go/latest", bare, template="{{ range .Messages }}{{ .Content }}{{ end }}")
    env = {"OLLAMA_MODELS": str(store), "HF_HUB_CACHE": str(folder / "hub"), "LONGSTRIDE_ALL": "1"}
    with Server("ollama:pirate", "--threads", "1", "--drafters", "none", env=env) as running:
        yield running


def refusal(call, *arguments, **fields):
    with pytest.raises(ollama.ResponseError) as caught:
        call(*arguments, **fields)
    return caught.value.status_code, caught.value.error


def test_chat_and_generate_give_the_text_of_the_other_protocols(server):
    messages = [{"role": "system", "content": "Be brief."}, *user("Tides?")]
    reply = server.post(CHAT, {"messages": messages, "logprobs": True, "top_logprobs": 2, **SAME})
    expected, usage = reply["choices"][0], reply["usage"]
    logprobs = [(token["token"], token["logprob"], 2) for token in expected["logprobs"]["content"]]
    for call, fields, text in (
        (server.ollama.chat, {"messages": messages}, lambda part: part.message.content),
        (server.ollama.generate, {"system": "Be brief.", "prompt": "Tides?"}, lambda part: part.response),
    ):
        fields |= {"model": "any", "options": SEEDED, "logprobs": True, "top_logprobs": 2}
        for parts in ([call(**fields)], list(call(**fields, stream=True))):
            *_, last = parts
            assert "".join(map(text, parts)) == expected["message"]["content"]
            tokens = [token for part in parts for token in part.logprobs or ()]
            assert [(token.token, token.logprob, len(token.top_logprobs)) for token in tokens] == logprobs
            assert [part.done for part in parts] == [False] * (len(parts) - 1) + [True]
            assert (last.done_reason, last.model) == (expected["finish_reason"], reply["model"])
            assert (last.prompt_eval_count, last.eval_count) == (
                usage["prompt_tokens"],
                usage["completion_tokens"],
            )
            assert (
                0
                < last.load_duration + last.prompt_eval_duration + last.eval_duration
                <= last.total_duration + 3
            )

    raw = server.ollama.generate("any", "Tides", raw=True, options=SEEDED)
    assert raw.response == text_of(COMPLETIONS, server.post(COMPLETIONS, {"prompt": "Tides", **SAME}))
    assert raw.context is None


def test_it_streams_lines_unless_told_not_to_and_fails_in_one(scripted):
    reply = scripted.send("/api/chat", {"model": "any", "messages": user("Hi")})
    assert reply.headers["content-type"] == "application/x-ndjson"
    assert (
        "".join(json.loads(line)["message"]["content"] for line in reply.text.splitlines()) == "Hello there"
    )
    with pytest.raises(ollama.ResponseError, match="NaN or infinite"):
        list(scripted.ollama.generate("any", "bad:", raw=True, stream=True))
    scripted.wait_for("ERROR method=POST route=/api/generate status=500 ")


def test_a_last_message_of_the_assistants_is_continued(scripted):
    start = {"role": "Assistant", "content": "Hello"}
    assert scripted.ollama.chat("any", [*user(""), start]).message.content == " there"


def test_context_carries_an_exchange_into_the_next(server):
    first = server.ollama.generate("any", "One", options=SEEDED)
    assert len(first.context) == first.prompt_eval_count + first.eval_count
    second = server.ollama.generate("any", "Two", context=first.context, options=SEEDED)
    turn = server.post("/tokenize", {"messages": user("Two")})["tokens"][1:]  # less its BOS
    assert second.context[: second.prompt_eval_count] == first.context + turn


def test_format_holds_the_answer(server):
    options = {"seed": 1, "num_predict": 200}
    assert (
        json.loads(server.ollama.chat("any", user("Hi"), format=SCHEMA, options=options).message.content)["n"]
        > 6
    )
    assert (
        server.ollama.generate("any", "Hi", format="json", options=options).response.lstrip().startswith("{")
    )


def test_options_that_do_not_apply_change_nothing(server):
    def answer(**options):
        return server.ollama.chat(
            "any", user("Hi"), options=SEEDED | options, format="", keep_alive=-1
        ).message

    placing = {"num_ctx": 8, "num_gpu": 99, "num_thread": 8, "num_keep": 4, "use_mmap": False, "numa": True}
    idle = {"mirostat": 2, "mirostat_tau": 5.0, "tfs_z": 0.9, "typical_p": 1.0, "stop": [], "top_k": None}
    assert answer(**placing, **idle, penalize_newline=True, repeat_last_n=64) == answer()
    assert answer(repeat_penalty=9, repeat_last_n=0) == answer() != answer(repeat_penalty=9, repeat_last_n=64)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"options": {"temperature": -1}}, "options.temperature must be a number"),
        ({"options": {"num_predict": "many"}}, "options.num_predict should be"),
        ({"options": {"typical_p": 0.5}}, "options.typical_p is not supported"),
        ({"keep_alive": "soon"}, "keep_alive should be a time"),
        ({"template": "{{ .Prompt }}"}, "template is not supported"),
        ({"format": {"type": "thing"}}, "Cannot enforce format"),
        ({"images": [b"picture"]}, "images[0] is 'image', but this model reads only text"),
        ({"context": [10**6]}, "in context is outside the vocabulary"),
        ({"raw": True, "system": "Be brief."}, "system cannot be used with raw"),
        ({"prompt": "x" * 600}, "but the context holds 512"),
    ],
)
def test_a_refusal_names_its_cause_as_the_client_wrote_it(server, fields, message):
    status, error = refusal(server.ollama.generate, **{"model": "any", "prompt": "Hi"} | fields)
    assert status == 400
    assert message in error


def test_a_picture_in_a_chat_is_refused(server):
    messages = [{"role": "user", "content": "What is it?", "images": [b"picture"]}]
    assert "messages[0].images[0] is 'image'" in refusal(server.ollama.chat, "any", messages)[1]


def test_apps_find_the_server(server):
    assert server.send("/", method="HEAD").status == server.send("/api/tags", method="HEAD").status == 200
    assert server.send("/", headers={"Accept": "application/json"}).text == "Ollama is running"
    assert "Ollama is running" in server.send("/").text
    assert tuple(map(int, server.send("/api/version").json["version"].split("."))) >= (0, 24)
    assert server.send("/api/nothing").json == {"error": "There is no route GET /api/nothing."}


def test_the_stores_models_are_listed_and_shown_under_ollamas_names(several):
    listed = several.ollama.list().models
    assert [model.model for model in listed] == ["pirate:latest", "go:latest", "me/base:1b"]
    details = listed[0].details
    assert (details.family, details.format, details.quantization_level) == ("llama", "gguf", "F32")
    assert len({model.digest for model in listed}) == 3
    shown = several.ollama.show("pirate")
    assert (shown.capabilities, shown.modelinfo["llama.context_length"]) == (["completion", "tools"], 512)
    settings = [line.split() for line in shown.parameters.splitlines()]
    assert all(setting in settings for setting in (["stop", '"a"'], ["stop", '"b"'], ["num_predict", "5"]))
    assert (
        several.post("/api/show", {"name": "pirate:latest", "model": "", "template": ""})["system"] == "Arr."
    )
    assert several.ollama.show("me/base:1b").capabilities == ["completion"]


def test_a_name_picks_its_model_on_every_route(several):
    for name in ("pirate", "Pirate:latest", "ollama:pirate"):
        reply = several.ollama.chat(name, user("Hi"), options={"seed": 1, "stop": ["never"]})
        assert (reply.model, reply.eval_count) == (name, 5)
        assert (
            text_of(
                CHAT, several.post(CHAT, {"model": name, "messages": user("Hi"), "seed": 1, "stop": "never"})
            )
            == reply.message.content
        )
    for call in (several.ollama.chat, several.ollama.generate, several.ollama.show):
        status, error = refusal(call, "pirate:7b")
        assert status == 404
        assert "This server has: ollama:pirate" in error
    assert several.openai.models.retrieve("pirate:latest").id == "ollama:pirate"
    assert refusal(several.ollama.embed, "pirate", "Hi")[0] == 400
    several.wait_for("route=/api/embed status=400 model=ollama:pirate .*ollama:pirate .* cannot do embedding")


def test_generate_continues_the_prompt_only_for_a_base_model(several):
    assert several.ollama.generate("me/base:1b", "Hi", options=SEEDED).context[:2] == list(b"Hi")
    assert "--chat-template" in refusal(several.ollama.generate, "go", "Hi")[1]


def test_an_empty_request_loads_or_unloads(several):
    def loaded():
        return {model.model: model for model in several.ollama.ps().models}.get("go:latest")

    assert several.ollama.generate("go", keep_alive=0).done_reason == "unload"
    eventually(lambda: not loaded())
    assert several.ollama.chat("go", keep_alive="1h30m").done_reason == "load"
    assert 5300 < (loaded().expires_at - datetime.now(UTC)).total_seconds() <= 5400
    assert [part.done_reason for part in several.ollama.generate("go", "", stream=True)] == ["load"]
    assert loaded().expires_at.year > 2100
    assert several.ollama.generate("go", "Hi", raw=True, options=SEEDED, keep_alive=0).done
    eventually(lambda: not loaded())


def test_routes_that_change_models_name_the_command(several):
    client = several.ollama
    assert [step.status for step in client.pull("pirate", stream=True)] == ["success"]
    for (status, error), command in (
        (refusal(client.pull, "other"), "longstride pull"),
        (refusal(client.delete, "pirate"), "longstride rm"),
        (refusal(client.copy, "pirate", "other"), "--alias"),
        (refusal(client.create, "other", from_="pirate"), "ollama create"),
        (refusal(client.create_blob, __file__), "ollama create"),
        (refusal(client.push, "pirate"), "ollama push"),
    ):
        assert status == 501
        assert command in error


def test_times_are_read_as_ollama_reads_them():
    times = {90: 90, "90": 90, "1.5h": 5400, "1h30m10s": 5410, "500ms": 0.5, "0s": 0, " 5 M": 300}
    times |= dict.fromkeys((-1, "-1", "-1m", 10**400, "2562047h47m16.854775807s"), math.inf)
    assert {given: parse_duration(given) for given in times} == times
    for bad in ("", "soon", "5d", "1h-5m", "nan", True, [5]):
        with pytest.raises(ValueError, match="such as 90s"):
            parse_duration(bad)
