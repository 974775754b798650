"""`suffix` through OpenAI's client, /infill as llama.vim calls it, and lookup from both sides of the gap."""

import warnings

import ollama
import pytest

from longstride import LLM, RequestError, SamplingParams
from longstride.loading.budget import Room
from longstride.loading.options import EngineOptions
from longstride.session.plan import plan_model
from tests.server.harness import Server
from tests.support.engine import CheckEverything
from tests.support.models import chain, scripted_model

MIDDLE = "return total\n    pass\nprint"
AS_LLAMA_VIM = {
    "input_prefix": "def f():\n",
    "prompt": "    ",
    "input_suffix": "\n",
    "input_extra": [{"filename": "a.py", "text": "A\n", "time": [1, 2]}],
    "n_predict": 128,
    "stop": [],
    "n_indent": 4,
    "top_k": 40,
    "top_p": 0.9,
    "samplers": ["top_k", "top_p", "infill"],
    "cache_prompt": True,
    "id_slot": 0,
    "t_max_prompt_ms": 500,
    "t_max_predict_ms": 1000,
    "response_fields": ["content", "timings/predicted_n", "truncated", "tokens_cached", "no/such"],
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its markers are added tokens that are not flagged special, as Qwen's are."""
    words = ("return", " total", "\n    ", "pass", "\nprint")
    table = chain("<|fim_middle|>", *words, "<|file_sep|>", "<|fim_prefix|>", "<|fim_suffix|>")
    return scripted_model(tmp_path_factory.mktemp("coder"), table)


@pytest.fixture(scope="module")
def server(folder):
    with Server(folder, "--threads", "1") as running:
        yield running


def test_a_suffix_fills_the_middle_for_openais_client(server):
    warnings.filterwarnings("ignore", "deprecated$", DeprecationWarning)
    fields = {"model": "any", "prompt": "ab", "suffix": "cde"}
    reply = server.openai.completions.create(**fields)
    assert (reply.choices[0].text, reply.choices[0].finish_reason, reply.usage.prompt_tokens) == (
        MIDDLE,
        "stop",
        8,
    )
    assert (
        "".join(c.choices[0].text for c in server.openai.completions.create(**fields, stream=True)) == MIDDLE
    )
    assert server.send("/v1/completions", fields | {"echo": True}).json["error"]["param"] == "echo"
    assert server.send("/v1/models").json["data"][0]["capabilities"] == ["chat", "completion", "infill"]


def test_a_suffix_fills_the_middle_for_ollamas_client(server):
    reply = server.ollama.generate("any", "ab", "cde", system="It has no place in such a prompt.")
    assert (reply.response, reply.done_reason, reply.prompt_eval_count) == (MIDDLE, "stop", 8)
    at_the_top = server.ollama.generate("any", "", "cde", stream=True)  # with no suffix, this would only load
    assert "".join(line.response for line in at_the_top) == MIDDLE
    assert "insert" in server.ollama.show("any").capabilities
    for other in ({"raw": True}, {"context": [1]}):
        with pytest.raises(ollama.ResponseError, match="cannot be used with"):
            server.ollama.generate("any", "ab", "cde", **other)


def test_infill_answers_llama_vim(server):
    warming = AS_LLAMA_VIM | {
        "input_prefix": "",
        "prompt": "",
        "input_suffix": "",
        "n_predict": 0,
        "samplers": [],
    }
    assert server.post("/infill", warming)["content"] == ""
    server.wait_for(r"route=/infill status=200 model=\S+ prompt_tokens=\d+ cached_tokens=\d+ tokens=")
    assert server.post("/infill", AS_LLAMA_VIM) == {
        "content": MIDDLE.removesuffix("print"),
        "timings/predicted_n": 5,
        "truncated": False,
        "tokens_cached": 3 + len("a.py\nA\nuntitled\n"),  # the other files, which the first request read
    }


@pytest.mark.parametrize(
    ("fields", "content", "stop_type"),
    [({}, MIDDLE, "eos"), ({"n_predict": 1}, "return", "limit"), ({"stop": ["al\n"]}, "return tot", "word")],
)
def test_infill_says_why_it_stopped_whether_streamed_or_not(server, fields, content, stop_type):
    body = {"input_prefix": "a", "input_suffix": "", **fields}
    reply, chunks = server.post("/infill", body), server.stream("/infill", body)
    assert reply["content"] == "".join(chunk["content"] for chunk in chunks) == content
    assert [chunk["stop"] for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
    assert reply["stop_type"] == chunks[-1]["stop_type"] == stop_type
    assert reply["tokens_predicted"] == sum(len(chunk["tokens"]) for chunk in chunks)


@pytest.mark.parametrize(
    ("route", "body", "param"),
    [
        ("/infill", {"input_prefix": "a"}, "input_suffix"),
        ("/infill", {"input_prefix": "a", "input_suffix": "", "input_extra": [{}]}, "input_extra[0].text"),
        ("/infill", {"input_prefix": "a" * 600, "input_suffix": ""}, "input_prefix"),
        ("/v1/completions", {"prompt": "a", "input_suffix": "b"}, "input_suffix"),
    ],
)
def test_a_bad_request_names_its_field(server, route, body, param):
    reply = server.send(route, body)
    assert (reply.status, reply.json["error"]["param"]) == (400, param)


def test_another_model_says_that_it_cannot(tiny_folder):
    plan = plan_model(str(tiny_folder), EngineOptions(), Room(1 << 32), progress=False)
    assert "infill" not in plan.card.capabilities
    with LLM(tiny_folder, threads=1) as llm, pytest.raises(RequestError, match="can fill in the middle"):
        llm.complete("a", suffix="b")


@pytest.mark.parametrize("side", ["prefix", "suffix"])
def test_lookup_goes_on_from_the_prefixs_end_with_text_from_either_side(folder, monkeypatch, side):
    """Only the prefix's last words tell which of several earlier lines is being written again."""
    monkeypatch.setattr("longstride.loading.load.Planner", CheckEverything)
    earlier = f"if done: {MIDDLE}" + "".join(f"{digit}return 0" for digit in "123")
    prefix, suffix = (f"{earlier};if done: ", "!") if side == "prefix" else (";if done: ", earlier)
    with LLM(folder, threads=1, drafters="lookup", max_draft=1) as llm:
        pieces = list(llm.stream(prefix, SamplingParams(temperature=0), suffix=suffix))
    assert "".join(piece.text for piece in pieces) == MIDDLE
    assert [source.drafter for piece in pieces for source in piece.sources][:2] == [None, "lookup"]
