"""A server, its replicas, batch jobs and the commands all reach an adapter, and give its one answer."""

from dataclasses import replace

import openai
import pytest

from longstride import LLM, OptionError, SamplingParams
from longstride.cli.options import applying_adapter
from longstride.loading.adapter_bases import share_adapters
from longstride.loading.options import EngineOptions
from longstride.session.models import Models
from longstride.session.query import RawText
from tests.batch import jobs
from tests.cluster.fleets import Fleet, loaded
from tests.server.harness import ROUTES, Server, body_for, text_of, user
from tests.support.adapters import random_adapter
from tests.support.models import random_model
from tests.support.queries import events_of, query, run

GREEDY = SamplingParams(max_tokens=8, temperature=0)


@pytest.fixture(scope="module")
def adapters(tiny_folder, tmp_path_factory):
    return {
        name: random_adapter(tmp_path_factory.mktemp(name), tiny_folder, seed=name)
        for name in ("sql", "poet")
    }


@pytest.fixture(scope="module")
def expected(tiny_folder, adapters):
    """The text for "Hi", by the adapter's name and whether that is a chat."""
    with LLM(tiny_folder, lora=adapters, threads=1, drafters="none") as llm:
        texts = {(name, True): llm.chat(user("Hi"), GREEDY, lora=name)[0].text for name in (None, *adapters)}
        texts |= {(name, False): llm.complete("Hi", GREEDY, lora=name)[0].text for name in (None, *adapters)}
    assert len(set(texts.values())) == 6
    return texts


def test_a_request_picks_an_adapter_as_its_model(tiny_folder, adapters, expected):
    flags = [f"--lora={name}={folder}" for name, folder in adapters.items()]
    with Server(tiny_folder, "--threads", "1", "--alias=gpt-4=sql", *flags) as server:
        cards = server.send("/v1/models").json["data"]
        assert {card["id"]: card["root"] for card in cards} == dict.fromkeys(
            (str(tiny_folder), *adapters, "gpt-4"), str(tiny_folder)
        )
        for route in ROUTES:
            for name in (None, *adapters):
                reply = server.post(route, body_for(route, "Hi", model=name, temperature=0))
                assert text_of(route, reply) == expected[name, route != "/v1/completions"]
                assert reply["model"] == (name or str(tiny_folder))
        with pytest.raises(openai.NotFoundError, match="sql, poet"):
            server.openai.chat.completions.create(model="sqll", messages=user("Hi"))

        options = {"temperature": 0, "num_predict": 8}
        for name, adapter in (
            ("poet:latest", "poet"),
            ("SQL", "sql"),
            ("gpt-4", "sql"),
            (str(tiny_folder), None),
        ):
            reply = server.ollama.chat(name, user("Hi"), options=options)
            assert (reply.model, reply.message.content) == (name, expected[adapter, True])
        assert (
            server.ollama.generate("sql", "Hi", raw=True, options=options).response == expected["sql", False]
        )
        digests = {each.model: each.digest for each in server.ollama.list().models}
        assert digests.pop("gpt-4:latest") == digests["sql:latest"]
        assert len(set(digests.values())) == 3
        parents = [server.ollama.show(name).details.parent_model for name in ("gpt-4", str(tiny_folder))]
        assert parents == [f"{tiny_folder}:latest", ""]


def test_replicas_serve_adapters_and_must_agree_on_their_content(tiny_folder, adapters, expected):
    with loaded(tiny_folder, lora=adapters, drafters="none") as replicas:
        backend = Fleet(replicas).backend()
        assert list(backend.as_models().names) == ["model", "sql", "poet"]
        *_, last = run(events_of(backend.generate(query([RawText("Hi")], GREEDY, lora="poet"))))
        assert last.completion.text == expected["poet", False]
        with loaded(tiny_folder, lora=adapters | {"sql": adapters["poet"]}, drafters="none") as (other,):
            assert replace(other.description, order=replicas[0].description.order) != replicas[0].description


def test_a_batch_line_names_an_adapter_and_a_job_keeps_its_adapters(
    tiny_folder, adapters, expected, tmp_path
):
    lines = [{"prompt": "Hi", "model": name} for name in ("poet", None, "sql", str(tiny_folder), "sqll")]
    source, output = jobs.write(tmp_path / "in.jsonl", lines), tmp_path / "out.jsonl"
    settings = {"max_tokens": 8, "temperature": 0}
    *records, refused = jobs.run_job(tiny_folder, source, output, engine={"lora": adapters}, **settings)
    assert list(map(jobs.text_of, records)) == [expected[name, True] for name in ("poet", None, "sql", None)]
    assert (refused["response"]["status_code"], refused["error"]["code"]) == (404, "model_not_found")
    with pytest.raises(OptionError, match="--lora has changed"):
        jobs.run_job(
            tiny_folder, source, output, engine={"lora": adapters | {"sql": adapters["poet"]}}, **settings
        )


def test_a_command_with_one_conversation_applies_its_one_adapter(tiny_folder, adapters, expected):
    with LLM(tiny_folder, **applying_adapter({"lora": [f"sql={adapters['sql']}"], "threads": 1})) as llm:
        assert llm.chat(user("Hi"), GREEDY)[0].text == expected["sql", True]
    with pytest.raises(OptionError, match="Give --lora once"):
        applying_adapter({"lora": ["a=x", "b=y"]})


def test_among_several_models_an_adapter_goes_to_the_base_that_it_names_or_fits(tiny_folder, tmp_path):
    twin, narrow = random_model(tmp_path / "twin", seed=1), random_model(tmp_path / "narrow", hidden_size=32)
    models = [str(twin), str(tiny_folder), str(narrow)]
    lora = {
        "named": random_adapter(tmp_path / "a", tiny_folder),
        "fitted": random_adapter(tmp_path / "b", narrow, base_model_name_or_path="/another/machine"),
    }
    served = Models(EngineOptions(lora=lora, threads=1))
    served.open(models)
    assert [served.find(name).name for name in lora] == models[1:]
    assert [model.card.adapters for model in served.served] == [(), ("named",), ("fitted",)]
    served.close()
    vague = random_adapter(tmp_path / "c", tiny_folder, base_model_name_or_path=None)
    for given, among, words in (
        ({"x": vague}, models, f"fits {twin} and {tiny_folder}"),
        ({"x": lora["fitted"]}, models[:2], "fits none.*made for /another/machine"),
        (vague, models, "needs a name"),
    ):
        with pytest.raises(OptionError, match=words):
            share_adapters(EngineOptions(lora=given), among, [])
    with pytest.raises(OptionError, match="already that of a model"):
        Models(EngineOptions(lora=lora)).open(models, aliases={"named:latest": models[0]})
    with pytest.raises(OptionError, match="already that of another adapter"):
        Models(EngineOptions(lora=lora | {"Named": vague})).open(models)
