"""One server with three models and room for two: names, what it reports, and a soak."""

import random
import re
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import psutil
import pytest
from typer.testing import CliRunner

from longstride import LLM, OptionError, SamplingParams
from longstride.cli.app import app
from longstride.cli.dashboard.source import Source
from tests.cli.test_top import until, watch
from tests.server.harness import (
    CHAT,
    COMPLETIONS,
    ROUTES,
    Server,
    body_for,
    eventually,
    streamed_text,
    text_of,
    user,
)
from tests.support.models import random_model

# About 8 MB each when packed, so that one that was never freed would show.
WIDE = {"hidden_size": 512, "intermediate_size": 2560}
REQUESTS, ROUNDS, CLIENTS = 96, 4, 4


@pytest.fixture(scope="module")
def names(tmp_path_factory):
    return [str(random_model(tmp_path_factory.mktemp("model"), seed=seed, **WIDE)) for seed in range(3)]


@pytest.fixture(scope="module")
def several(names):
    with Server(*names, "--alias", f"fast={names[1]}", "--memory", "600MB", "--threads", "1") as running:
        yield running


def statuses(server):
    return [card.status for card in server.openai.models.list()]


def test_each_name_has_a_card_and_an_alias_shares_its_model(several, names):
    cards = list(several.openai.models.list())
    assert [(card.id, card.root) for card in cards] == [*zip(names, names, strict=True), ("fast", names[1])]
    assert (cards[0].capabilities, cards[0].max_model_len) == (["chat", "completion"], 512)
    replies = [several.post(CHAT, body_for(CHAT, "hi", model=name, seed=1)) for name in ("fast", names[1])]
    assert [reply["model"] for reply in replies] == ["fast", names[1]]
    assert replies[0]["choices"] == replies[1]["choices"]
    assert several.openai.models.retrieve("fast").status == "loaded"


def test_an_unknown_name_is_a_404_that_lists_the_models(several, names, model_folder):
    listing = re.escape(", ".join([*names, "fast"]))
    with pytest.raises(anthropic.NotFoundError, match=listing):
        several.anthropic.messages.create(model="claude", messages=user("hi"), max_tokens=1)
    # A real model's path, another spelling of a served one's, and an id that the Hub has.
    for name in (str(model_folder), names[0] + "/.", "HuggingFaceTB/SmolLM2-135M-Instruct", ["fast"]):
        with pytest.raises(openai.NotFoundError, match=listing) as refusal:
            several.openai.chat.completions.create(model=name, messages=user("hi"))
        assert (refusal.value.code, refusal.value.param) == ("model_not_found", "model")
    reply = several.send("/tokenize", {"prompt": "hi"})
    assert (reply.status, bool(re.search(listing, reply.text))) == (400, True)
    reply = several.send("/infill", {"input_prefix": "a", "input_suffix": "b"})  # editors name no model
    assert (reply.status, reply.json["error"]["code"]) == (400, "model_not_supported")


def test_a_stored_response_goes_on_with_another_model(several, names):
    create = several.openai.responses.create
    first = create(model=names[0], input="hi", max_output_tokens=4)
    second = create(model=names[2], input="more", previous_response_id=first.id, max_output_tokens=4)
    assert second.usage.input_tokens > first.usage.input_tokens + len("more")
    assert several.openai.responses.retrieve(first.id).model == names[0]


def test_metrics_and_top_show_each_model(several, names):
    before = several.metrics()
    for name, count in zip(names, (3, 5, 7), strict=True):
        several.post(COMPLETIONS, body_for(COMPLETIONS, "hi", count, model=name, ignore_eos=True))
    after = several.metrics()
    assert statuses(several)[:3] == ["unloaded", "loaded", "loaded"]
    for metric, expected in (("generated_tokens_total", [3, 5, 7]), ("prompt_tokens_total", [2, 2, 2])):
        assert [after[f"{metric}:{name}"] - before[f"{metric}:{name}"] for name in names] == expected
    assert [after[f"model_memory_bytes:{name}"] > 0 for name in names] == [False, True, True]
    rows = "".join(rf".*{names[at][-6:]} +{status} " for at, status in ((1, "loaded"), (0, "unloaded")))
    screen = rf"(?s)3 models.*2 of 3 loaded, in [\d.]+ MB of 600 MB{rows}.*q quits"
    watch(Source(several.url), lambda app, _: until(app, screen))


def test_soak(several, names):
    rng = random.Random(0)
    cases = [(rng.choice(names), rng.choice(ROUTES), f"abc {rng.randrange(8)}") for _ in range(REQUESTS)]
    params, wanted = {"seed": 5, "max_tokens": 12}, {}
    for name in names:
        with LLM(name, threads=1, drafters="none") as llm:
            for _, route, text in {case for case in cases if case[0] == name}:
                call, prompt = (llm.complete, text) if route == COMPLETIONS else (llm.chat, user(text))
                wanted[name, route, text] = call(prompt, SamplingParams(**params))[0].text

    def ask(index):
        name, route, text = cases[index]
        body = body_for(route, text, model=name, **params)
        if index % 5 == 0:
            several.open(route, body).close()
        if index % 2:
            return streamed_text(route, several.stream(route, body))
        return text_of(route, several.post(route, body))

    memory, size, process = [], REQUESTS // ROUNDS, psutil.Process(several.process.pid)
    with ThreadPoolExecutor(CLIENTS) as pool:
        for start in range(0, REQUESTS, size):
            assert list(pool.map(ask, range(start, start + size))) == [
                wanted[c] for c in cases[start:][:size]
            ]
            for name in names:  # the same two are then freshly loaded
                several.post("/tokenize", {"model": name, "prompt": ""})
            several.wait_until(queue_length=0)
            memory.append((process.memory_info().rss, process.num_fds()))

    metrics = several.metrics()
    assert sum(metrics[f"model_loads_total:{name}"] for name in names) > 4 * ROUNDS
    assert statuses(several)[:3].count("loaded") == 2
    assert memory[-1][0] - memory[0][0] < 24 << 20, memory  # a leak of each model would be ten times that
    assert memory[-1][1] - memory[0][1] <= CLIENTS


def test_one_model_with_a_keep_alive_answers_to_any_name_and_leaves(names):
    with Server(names[0], "--threads", "1", "--keep-alive", "0.05s") as server:
        for _ in range(2):
            server.post(COMPLETIONS, body_for(COMPLETIONS, "hi", 4, model="any", ignore_eos=True))
            eventually(lambda: statuses(server) == ["unloaded"])
        metrics = server.wait_idle()
        assert (metrics["generated_tokens_total"], metrics[f"model_loads_total:{names[0]}"]) == (8, 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("a b --replicas 2", "--replicas serves one model"),
        ("--all --revision v1", "--revision is for one model"),
        ("a --alias b", "NAME=MODEL"),
        ("--alias n=a --alias n=b", "both a and b"),
        ("a b --alias a=b", "already the name of a model"),
        ("a --keep-alive soon", "such as 90s"),
        ("a --memory 9999TB", "more than this machine's"),
    ],
)
def test_bad_options_are_refused_before_the_port_is_bound(arguments, message):
    with pytest.raises(OptionError, match=message):
        CliRunner().invoke(app, ["serve", *arguments.split()], catch_exceptions=False)
