"""What a job answers, and how it keeps the engine fed."""

import json

import pytest

from longstride import LLM, OptionError, RequestError, SamplingParams
from longstride.engine.step import Engine
from tests.batch.jobs import Silent, read, run_job, settled, text_of, write
from tests.server.harness import CHAT, COMPLETIONS, RESPONSES, Server, user
from tests.support.models import chain, random_model, scripted_model

TOOL = {"type": "function", "function": {"name": "f", "parameters": {"const": {}}}}
BAD_FORMAT = {"type": "json_schema", "json_schema": {"schema": {"type": "array", "uniqueItems": True}}}
BODIES = [
    (CHAT, {"messages": user("é"), "max_tokens": 5, "n": 2, "logprobs": True, "top_logprobs": 2}),
    (CHAT, {"messages": user("hi"), "max_tokens": 80, "tools": [TOOL], "tool_choice": "none"}),
    (COMPLETIONS, {"prompt": ["one", [1, 2]], "echo": True, "logprobs": 1}),
    (RESPONSES, {"input": "hi", "max_output_tokens": 5, "metadata": {"a": "b"}, "store": False}),
    (CHAT, {"messages": user("a" * 600)}),
    (CHAT, {"messages": user("hi"), "response_format": BAD_FORMAT}),
    (CHAT, {"messages": user("hi"), "stop": "\ud800"}),
    (COMPLETIONS, {"prompt": "hi", "temperature": "hot"}),
    (RESPONSES, {"input": "hi", "previous_response_id": "x"}),
]


def test_an_openai_line_gets_the_servers_own_reply(tiny_folder, tmp_path):
    lines = [
        {"custom_id": f"c{n}", "method": "POST", "url": url, "body": body | {"seed": n, "model": "any"}}
        for n, (url, body) in enumerate(BODIES)
    ]
    records = run_job(tiny_folder, write(tmp_path / "in", lines), tmp_path / "out")
    assert [record["response"]["status_code"] for record in records] == [200] * 4 + [400] * 5
    with Server(tiny_folder) as server:
        for number, (line, record) in enumerate(zip(lines, records, strict=True), 1):
            reply = server.send(line["url"], line["body"])
            assert (record["custom_id"], record["line"]) == (line["custom_id"], number)
            assert settled(record["response"]) == {"status_code": reply.status, "body": settled(reply.json)}
            if error := reply.json.get("error"):
                assert (record["error"]["line"], record["error"]["message"]) == (number, error["message"])
            else:
                assert record["error"] is None


def test_flags_fill_in_what_a_line_leaves_out(tiny_folder, tmp_path):
    flags = {"max_tokens": 20, "temperature": 0.7, "seed": 3, "regex": "[a-f]{30}"}
    lines = [
        {"prompt": "hi", "stream": True},
        {"messages": user("hi"), "max_completion_tokens": 4, "temperature": 0},
        {"prompt": "hi", "seed": 4, "response_format": {"type": "text"}},
        {"url": COMPLETIONS, "body": {"prompt": "hi"}},
    ]
    changes = [{}, {"max_tokens": 4, "temperature": 0}, {"seed": 4, "regex": None}]
    records = run_job(tiny_folder, write(tmp_path / "in", lines), tmp_path / "out", **flags)
    with LLM(tiny_folder, drafters="none") as llm:
        results = llm.chat([user("hi")] * 3, [SamplingParams(**flags | change) for change in changes])
        results += llm.complete("hi", SamplingParams(**flags))
    assert list(map(text_of, records)) == [result.text for result in results]


def test_an_everyday_word_is_a_setting_only_in_a_settings_shape(tiny_folder, tmp_path):
    data = {
        "format": "essay",
        "output_format": "table",
        "options": ["a"],
        "think": "So.",
        "instructions": "Go.",
    }
    lines = [
        {},
        data,
        {"options": {"A": "Yes"}},
        {"format": {"type": "null"}},
        {"options": {"num_predict": 0}},
    ]
    lines = [line | {"prompt": "hi", "seed": 1} for line in lines]
    records = run_job(tiny_folder, write(tmp_path / "in", lines), tmp_path / "out", max_tokens=6)
    plain, *others = map(text_of, records)
    assert others == [plain, plain, "null", ""] and plain


def test_a_responses_line_that_asks_for_plain_text_takes_no_constraint(tiny_folder, tmp_path):
    bodies = [{"input": "hi"}, {"input": "hi", "text": {"format": {"type": "text"}}}]
    source = write(tmp_path / "in", [{"url": RESPONSES, "body": body} for body in bodies])
    held = run_job(tiny_folder, source, tmp_path / "held", max_tokens=9, choice=["yes"])
    free = run_job(tiny_folder, source, tmp_path / "free", max_tokens=9)
    texts = [record["response"]["body"]["output"][0]["content"][0]["text"] for record in (*held, *free)]
    assert texts[:2] == ["yes", texts[3]]


def test_unseeded_lines_differ_and_each_replays_from_its_seed(tiny_folder, tmp_path):
    source = write(tmp_path / "in", [{"prompt": "hi"}] * 5)
    records = run_job(tiny_folder, source, tmp_path / "out", raw=True, engine={"context": 40})
    seeds = [SamplingParams(seed=record["response"]["body"]["seed"]) for record in records]
    with LLM(tiny_folder, context=40, drafters="none") as llm:
        texts = [result.text for result in llm.complete(["hi"] * 5, seeds)]
    assert list(map(text_of, records)) == texts
    assert len(set(texts)) == 5


def test_a_line_that_fails_midway_gets_a_record_and_the_rest_go_on(tmp_path):
    folder = scripted_model(tmp_path / "model", chain(*"xy!") | chain(*"123"), poison=["!"])
    source = write(tmp_path / "in.jsonl", ["oops", {"prompt": "x"}, "", {"prompt": "1", "id": 7}])
    unread, failed, answered = run_job(folder, source, tmp_path / "out", raw=True)
    assert (unread["response"], unread["error"]["code"], unread["error"]["line"]) == (None, "invalid_line", 1)
    assert (failed["response"]["status_code"], failed["error"]["code"]) == (500, "server_error")
    assert (answered["line"], answered["index"], answered["custom_id"], text_of(answered)) == (4, 2, 7, "23")


@pytest.mark.parametrize(
    ("lines", "settings", "cause"),
    [
        ([""], {}, "holds no requests"),
        ([{"text": "a"}], {"template": "{txet}"}, "Line 1: There is no field 'txet'"),
        ([{"prompt": "a"}], {}, "Add --raw"),
        ([{"prompt": "a"}], {"raw": True, "regex": "("}, "Cannot enforce regex"),
    ],
)
def test_what_would_fail_every_line_is_one_error_and_no_output(tmp_path, lines, settings, cause):
    folder = random_model(tmp_path / "model", template=None)
    with pytest.raises((RequestError, OptionError), match=cause):
        run_job(folder, write(tmp_path / "in", lines), tmp_path / "out", **settings)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "model"]


def test_a_slow_line_holds_up_no_other_and_the_engine_has_a_full_but_bounded_queue(tmp_path, monkeypatch):
    table = chain(*"aba") | chain(*"0123456789")
    folder = scripted_model(tmp_path / "model", table, max_position_embeddings=1 << 15)
    source = write(tmp_path / "in", [{"prompt": "a"}, *[{"prompt": "0"}] * 400])
    held, step = [], Engine.step
    seen = Silent()
    seen.surveyed = lambda survey, tally: setattr(seen, "tally", tally)

    def step_once_fed(engine):
        """Stands for a real model, whose steps are slow beside the reading of lines."""
        held.append(len(engine.scheduler.running) + len(engine.scheduler.waiting))
        if held[-1] >= min(65, 401 - seen.tally.done):
            step(engine)

    def stop_when_only_the_slow_line_is_left(_):
        if seen.tally.done == 400:
            raise KeyboardInterrupt

    monkeypatch.setattr(Engine, "step", step_once_fed)
    seen.advanced = stop_when_only_the_slow_line_is_left
    with pytest.raises(KeyboardInterrupt):
        run_job(folder, source, tmp_path / "out", raw=True, observer=seen)
    assert sorted(record["line"] for record in read(tmp_path / "out")) == list(range(2, 402))
    assert 64 < max(held) <= 128


def test_an_edit_to_the_input_does_not_reach_a_running_job(tiny_folder, tmp_path):
    source, editor = write(tmp_path / "in", [{"prompt": "a", "id": n} for n in range(3)]), Silent()
    editor.started = lambda: source.write_text(json.dumps({"prompt": "b"}))
    records = run_job(tiny_folder, source, tmp_path / "out", observer=editor, max_tokens=1)
    assert [record["custom_id"] for record in records] == [0, 1, 2]


def test_a_rows_own_system_message_comes_before_the_flag(tiny_folder, tmp_path):
    def answers(name, lines, **settings):
        source = write(tmp_path / name, lines)
        records = run_job(tiny_folder, source, tmp_path / f"{name}.out", max_tokens=8, seed=1, **settings)
        return [(text_of(record), record["response"]["body"]["usage"]["prompt_tokens"]) for record in records]

    chats = [[{"role": "system", "content": text}, *user("hi")] for text in ("Own.", "The flag's.")]
    own, flag, none = answers("expected", [{"messages": chat} for chat in (*chats, user("hi"))])
    lines = [{"prompt": "hi", "System": "Own."}, {"messages": chats[0]}, {"prompt": "hi", "system": None}]
    lines.append({"url": CHAT, "body": {"messages": user("hi")}})
    assert answers("lines", lines, system="The flag's.") == [own, own, flag, flag]
    table = ["text,System", "hi,Own.", "hi,"]
    assert answers("table", table, template="{text}", system="The flag's.") == [own, flag]
    assert answers("no flag", table, template="{text}") == [own, none]
    assert answers("ignored", table, template="{text}", system="") == [none, none]
    assert answers("as data", ["system", "hi"], template="{system}") == [none]


def test_numbers_as_pandas_writes_them(tiny_folder, tmp_path):
    line = {"id": 2.0, "prompt": "hi", "max_tokens": 4.0, "seed": float("nan"), "ignore_eos": True}
    [record] = run_job(tiny_folder, write(tmp_path / "in", [line]), tmp_path / "out")
    assert (repr(record["custom_id"]), record["response"]["body"]["usage"]["completion_tokens"]) == ("2", 4)
