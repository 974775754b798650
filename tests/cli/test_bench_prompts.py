"""`longstride bench --prompts`: the file as people write it, and the figures for each drafter."""

import codecs
import json

import pytest

from longstride import RequestError
from longstride.benchmark.prompts import built_in_cases
from longstride.cli.files import read_text
from longstride.protocols.cases import read_cases
from tests.support.engine import load
from tests.support.models import chain, random_model, scripted_model

ANSWER = "abcdefghijklmnopqrstuvwxyz"
LINES = [
    json.dumps({"prompt": "é漢\u2028🦊\r\n"}, ensure_ascii=False),
    json.dumps({"messages": [{"role": "user", "content": "hi"}], "max_tokens": 9, "temperature": 0.5}),
]
SPELLINGS = {
    "no last newline": "\n".join(LINES).encode(),
    "BOM": codecs.BOM_UTF8 + "\n".join(LINES).encode(),
    "CRLF": "\r\n".join([*LINES, ""]).encode(),
    "CR": "\r".join(LINES).encode(),
    "blank lines": "\n \t\n\n".join(["", *LINES, ""]).encode(),
    "UTF-16": "\r\n".join(LINES).encode("utf-16"),
}
BAD_LINES = {
    "cut off": b'{"prompt": "hi',
    "two objects": b'{"prompt": "a"}{"prompt": "b"}',
    "not UTF-8": b'{"prompt": "caf\xe9"}',
    "a string": b'"hi"',
    "a list": b'["hi"]',
    "null": b"null",
    "very deep": b"[" * 100_000,
    "no prompt": b'{"text": "hi"}',
    "an empty prompt": b'{"prompt": ""}',
    "a number for a prompt": b'{"prompt": 5}',
    "too long": b'{"prompt": "%s"}' % (b"a" * 600),
    "strings for messages": b'{"messages": ["hi"]}',
    "no role": b'{"messages": [{"content": "hi"}]}',
    "max_tokens": b'{"prompt": "hi", "max_tokens": -3}',
    "temperature": b'{"prompt": "hi", "temperature": NaN}',
    "prediction": b'{"prompt": "hi", "prediction": {"text": "hi"}}',
    "schema": b'{"prompt": "hi", "structured_outputs": {"json": {"type": "word"}}}',
}


@pytest.fixture(scope="module")
def model(tiny_folder):
    return load(tiny_folder)


@pytest.fixture
def read(model, tmp_path):
    def requests(data):
        file = tmp_path / "prompts.jsonl"
        file.write_bytes(data)
        return [case.request(model) for case in read_cases(read_text(file), str(file))]

    return requests


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_way_of_saving_it_gives_the_same_requests(read, spelling):
    first, second = requests = read(SPELLINGS[spelling])
    assert requests == read("".join(line + "\n" for line in LINES).encode())
    assert "é漢\u2028🦊\r\n" in bytes(token for token in first.prompt if token < 256).decode()
    assert (first.max_tokens, first.params.temperature) == (64, 0)
    assert (second.max_tokens, second.params.temperature) == (9, 0.5)


@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
@pytest.mark.parametrize("fault", BAD_LINES)
def test_a_bad_line_is_named(read, fault, newline):
    with pytest.raises(RequestError, match=r"prompts\.jsonl.* line 3\b") as caught:
        read(newline.join([LINES[1].encode(), b"", BAD_LINES[fault], LINES[1].encode()]))
    assert "line 1" not in str(caught.value)


@pytest.mark.parametrize("data", [b"", b"\r\n\n", codecs.BOM_UTF8])
def test_a_file_with_no_prompts_is_refused(read, data):
    with pytest.raises(RequestError, match="holds no prompts"):
        read(data)


@pytest.mark.parametrize(
    "prediction",
    [
        "abc",
        {"type": "content", "content": "abc"},
        {"type": "content", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "bc"}]},
    ],
    ids=["bare", "string", "parts"],
)
def test_a_chat_bodys_fields_are_understood(read, prediction):
    body = {"prediction": prediction, "max_completion_tokens": 5, "response_format": {"type": "json_object"}}
    (request,) = read(json.dumps({"prompt": "hi"} | body).encode())
    assert (request.prediction, request.max_tokens) == (list(b"abc"), 5)
    assert request.params.json_schema == {"type": "object"}


def test_the_built_in_prompts_suit_a_model_with_no_chat_template(tmp_path):
    model = load(random_model(tmp_path, template=None))
    for case in built_in_cases():
        assert bytes(case.request(model).prompt).decode() == case.messages[0]["content"]


def test_each_drafter_that_the_prompts_use_gets_a_figure(longstride, tmp_path):
    folder = scripted_model(tmp_path / "model", chain("\n", *ANSWER))
    bodies = [{"prompt": "go", "prediction": ANSWER}, {"prompt": "one token", "max_tokens": 1}]
    (tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, bodies)))
    code, out, err = longstride(
        "bench", folder, "--draft", folder, "--prompts", "p.jsonl", "--json", "--rounds", 1, "--threads", 1
    )
    report = json.loads(out)
    assert (code, err, report["prompts"]) == (0, "", 2)
    assert [gain["drafter"] for gain in report["drafters"]] == ["lookup", "prediction", "recycle", "model"]
    for gain in report["drafters"]:
        assert gain["same_answers"] and gain["speed_up"] > 0 and gain["tokens_per_step"] >= 1


def test_a_bad_file_is_reported_before_the_model_is_looked_for(longstride, tmp_path):
    (tmp_path / "p.jsonl").write_text('{"prompt": "hi"}\n{oops}\n')
    code, out, err = longstride("bench", "no/such-model", "--prompts", "p.jsonl")
    assert (code, out) == (2, "")
    assert err.startswith("longstride: p.jsonl, line 2 is not valid JSON at column 2")


def test_tools_and_stops_are_read_as_the_server_reads_them(tmp_path):
    model = load(random_model(tmp_path, max_position_embeddings=2048))
    body = {"prompt": "hi", "stop": "!", "tools": [{"type": "function", "function": {"name": "tide"}}]}
    [request] = [case.request(model) for case in read_cases(json.dumps(body), "file")]
    assert (request.params.stop, [tool.name for tool in request.tools]) == (("!",), ["tide"])
    assert '"name": "tide"' in model.tokenizer.decode(request.prompt)


def test_a_lone_surrogate_is_mended_as_the_server_mends_it(read):
    assert read(rb'{"prompt": "a\ud83d"}') == read(rb'{"prompt": "a\ufffd"}')
