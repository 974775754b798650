"""An answer is the same when its replica dies after every step."""

from dataclasses import replace
from datetime import datetime

import pytest

from longstride import SamplingParams
from longstride.cluster import dispatch
from longstride.engine.sequence import Sequence
from longstride.protocols.chat import ChatBody
from longstride.session.delivery import EventQueue
from longstride.session.query import RawText
from longstride.text.parts import Reasoning, Text
from tests.cluster.fleets import Fleet, loaded, on_calls, told
from tests.server import test_tool_formats, test_tools
from tests.server.calls import thinking, tool
from tests.server.harness import CHAT, body_for
from tests.support.models import chain, random_model, scripted_model
from tests.support.queries import chat, events_of, query, run
from tests.support.shared import shared_file
from tests.support.tokens import CHATML

LONG = {"max_tokens": 24, "ignore_eos": True, "seed": 5}
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 6}, "size": {"enum": [1, 22, 333]}},
    "required": ["name", "size"],
    "additionalProperties": False,
}
QUERIES = {
    "chat": query([chat("hi")], SamplingParams(**LONG, logprobs=2), streamed=True),
    "unstreamed": query([chat("hi")], SamplingParams(**LONG)),
    "penalties": query(
        [[1, 2]],
        SamplingParams(
            **LONG, temperature=0, repetition_penalty=1.3, frequency_penalty=1, presence_penalty=1
        ),
    ),
    "choices that end apart": query(
        [RawText("a"), [7, 8]], SamplingParams(**LONG, n=3, min_tokens=2, stop_token_ids=range(40))
    ),
    "echo": query([RawText("é漢")], SamplingParams(**LONG, n=2, logprobs=1, prompt_logprobs=1), echo=True),
    "scoring": query([[1, 2], [3, 4]], SamplingParams(max_tokens=0, seed=1, prompt_logprobs=0), echo=True),
    "schema": query([chat("hi")], SamplingParams(max_tokens=60, seed=3, n=2, json_schema=SCHEMA)),
    "regex": query([[1]], SamplingParams(seed=3, regex="(ab|é){4}-[0-9]{3}")),
    "to the context's end": query([[9] * 500], SamplingParams(seed=3, ignore_eos=True)),
}
CALLERS = test_tools.FAMILIES | {
    family.template: family.script for family in test_tool_formats.FAMILIES.values()
}


@pytest.fixture(autouse=True)
def _a_report_for_each_step(monkeypatch):
    """An engine's pieces would otherwise be joined, by timing."""
    take = EventQueue.take

    async def take_one(self):
        first, *self._events = await take(self)
        return [first]

    class OneByOne(EventQueue):
        take = take_one

    monkeypatch.setattr("longstride.session.session.EventQueue", OneByOne)
    monkeypatch.setattr(dispatch, "_MAX_LOSSES", 10_000)


@pytest.fixture(scope="module")
def replicas(tiny_folder):
    with loaded(tiny_folder, tiny_folder, drafters="none") as both:
        yield both


def survives(replicas, asked):
    """The choices, which must be those of one engine left in peace."""
    fleet = Fleet(replicas, dies=lambda name, results: len(results) == 2)
    events = run(events_of(fleet.backend().generate(asked)))
    assert told(events) == told(run(events_of(replicas[0].session.generate(asked))))
    assert len(fleet.asked) == sum(piece.speculation.steps for piece in events[1:] if piece.completion) > 1
    return told(events)[1]


@pytest.mark.parametrize("name", QUERIES)
def test_a_sampled_answer(replicas, name):
    choices = survives(replicas, QUERIES[name])
    if name == "choices that end apart":
        assert len({len(end.token_ids) for end in choices}) > 2


def test_held_back_text_and_accepted_guesses(tmp_path):
    table = chain("go:", "x ", "EN", "ough ", *"é漢".encode(), "E", "ND!", " z") | chain(
        "red ", "blue ", "red "
    )
    folder = scripted_model(tmp_path, table, generation={"do_sample": False})
    with loaded(folder, folder, weights="bf16", drafters="prediction,lookup", max_draft=2) as both:
        [end] = survives(both, query([RawText("go:")], SamplingParams(seed=1, stop="END")))
        assert (end.parts, end.stop_reason) == ([Text("x ENough é漢")], "END")
        params = SamplingParams(seed=1, max_tokens=30, prediction="blue red " * 9)
        asked = query([RawText("red ")], params)
        events = run(events_of(Fleet(both, lambda _, results: len(results) == 4).backend().generate(asked)))
        assert told(events) == told(run(events_of(both[0].session.generate(asked))))
        assert events[-1].completion.accepted_prediction_tokens == 18


@pytest.mark.parametrize("template", CALLERS)
def test_reasoning_and_calls(tmp_path, template):
    text = shared_file(f"templates/{template}.jinja").read_text()
    folder = scripted_model(
        tmp_path,
        CALLERS[template],
        template=text,
        generation={"do_sample": False},
        max_position_embeddings=4096,
    )
    body = body_for(CHAT, "hi", 300, tools=[tool(CHAT)], frequency_penalty=2, seed=1, **thinking(CHAT))
    with loaded(folder, folder, weights="bf16", drafters="none") as both:
        [end] = survives(both, ChatBody.read(body).query())
        assert (end.parts[-1].name, end.finish_reason) == ("weather", "tool_calls")
        if "Qwen3-" in template:
            assert end.parts[0] == Reasoning(test_tools.THOUGHT)
            [end] = survives(both, ChatBody.read(body | {"reasoning_budget": 1}).query())
            assert end.parts[0] == Reasoning("Hmm, ")


def test_drawn_seeds_and_the_templates_clock_are_kept(tmp_path):
    folder = random_model(tmp_path, template="{{ strftime_now('%H:%M:%S.%f') }}" + CHATML)
    params = SamplingParams(max_tokens=12, ignore_eos=True)
    openings = []

    def dies(name, results):
        openings.extend(results[:1])
        return len(results) == 2

    with loaded(folder, folder, drafters="none") as both:
        asked = query([chat("hi")] * 2, params)
        _, choices = told(run(events_of(Fleet(both, dies).backend().generate(asked))))
        first = openings[0]
        assert datetime.strptime(bytes(first.prompts[0][:15]).decode(), "%H:%M:%S.%f")
        assert all(opening == first for opening in openings)
        assert len({each.seed for each in first.params}) == 2
        for prompt, end in zip(first.prompts, choices, strict=True):
            alone = run(events_of(both[0].session.generate(query([prompt], replace(params, seed=end.seed)))))
            assert told(alone)[1][0].token_ids == end.token_ids


def test_the_next_replica_reads_the_answer_and_does_not_decode_it(tiny_folder, monkeypatch):
    picked, emit = [], Sequence.emit

    def logged(self, *arguments):
        picked.append((self._program, len(self.tokens)))
        return emit(self, *arguments)

    monkeypatch.setattr(Sequence, "emit", logged)
    asked = query([[1] * 40], SamplingParams(**LONG))
    with loaded(tiny_folder, tiny_folder, drafters="none") as (a, b):
        run(events_of(a.session.generate(replace(asked, params=[SamplingParams(max_tokens=1)]))))
        fleet = Fleet([a, b], on_calls(0, after=11))
        end = run(events_of(fleet.backend().generate(asked)))[-1].completion
        on_b = [position for program, position in picked if program is b.session.model.program]
    assert (fleet.asked, on_b) == (["a", "b"], list(range(50, 64)))
    assert (len(end.token_ids), end.cached_tokens) == (24, 39)


@pytest.mark.parametrize("after", [0, 1])
def test_losses_before_any_new_token(replicas, after):
    asked, first = QUERIES["echo"], on_calls(0, after=5)
    later = on_calls(1, after=after)
    fleet = Fleet(replicas, lambda *report: first(*report) | later(*report))
    events = run(events_of(fleet.backend().generate(asked)))
    assert (len(fleet.asked), told(events)) == (3, told(run(events_of(replicas[0].session.generate(asked)))))
