"""Which replica a prompt goes to."""

import pytest

from longstride import SamplingParams
from longstride.cluster import affinity
from longstride.cluster.affinity import Affinity, marks_of
from longstride.session.query import RawText
from tests.support import queries
from tests.support.queries import query


def chat(*texts):
    return queries.chat(*texts, system="Be kind. " * 500)


def transcript(*texts):
    return RawText("".join(f"Someone says this: {text * 20}\n" for text in texts) + "Reply:")


def tokens(*texts):
    return list("".join(text * 40 for text in texts).encode())


def choose(chooser, prompt, salt=None, **loads):
    return chooser.choose(
        marks_of(query([prompt], SamplingParams(), cache_salt=salt)), loads or {"a": 0, "b": 0}
    )


@pytest.mark.parametrize("form", [chat, transcript, tokens])
def test_conversations_spread_and_their_turns_follow_them(form):
    chooser = Affinity()
    homes = [choose(chooser, form(name)) for name in "pqrs"]
    assert homes == ["a", "b", "a", "b"]
    for more in (["x", "y"], ["x", "an edit"], ["x", "y", "z", "w"]):
        assert [choose(chooser, form(name, *more), a=3, b=0) for name in "pqrs"] == homes


@pytest.mark.parametrize(
    ("busy", "idle", "stays"), [(8, 0, True), (9, 0, False), (38, 20, True), (39, 20, False), (64, 60, False)]
)
def test_an_overloaded_holder_loses_the_conversation(busy, idle, stays):
    chooser = Affinity()
    choose(chooser, chat("p"))
    home = "a" if stays else "b"
    assert choose(chooser, chat("p", "x", "y"), a=busy, b=idle) == home
    assert choose(chooser, chat("p", "x", "y", "z", "w")) == home


def test_one_prompt_asked_many_times_follows_the_load():
    chooser = Affinity()
    assert [choose(chooser, chat("p"), a=load, b=0) for load in (0, 0, 1)] == ["a", "a", "b"]


def test_questions_on_one_document_stay_together_while_that_costs_nothing():
    chooser, document = Affinity(), "Once upon a time. " * 100
    assert [choose(chooser, queries.chat(document + question)) for question in "pqr"] == ["a"] * 3
    assert choose(chooser, queries.chat(document + "s"), a=1, b=0) == "b"


def test_nothing_is_held_under_another_salt():
    chooser = Affinity()
    choose(chooser, chat("p"), "mine")
    homes = [choose(chooser, chat("p", "x", "y"), salt, a=1, b=0) for salt in ("yours", None, "mine")]
    assert homes == ["b", "b", "a"]


def test_replicas_that_come_and_go_move_no_other_conversation():
    chooser = Affinity()
    assert [choose(chooser, chat(name)) for name in "pq"] == ["a", "b"]
    chooser.keep_only(["b", "c"])
    assert [choose(chooser, chat(name, "x", "y"), b=0, c=0) for name in "qp"] == ["b", "c"]
    assert set(chooser._memories) == {"b", "c"}


def test_memory_is_bounded_and_keeps_what_is_in_use(monkeypatch):
    monkeypatch.setattr(affinity, "_REMEMBERED_MARKS", 10)
    chooser = Affinity()
    for number in range(50):
        choose(chooser, chat(str(number)), a=0)
        choose(chooser, chat("p"), a=0)
    assert len(chooser._memories["a"].marks) == 10
    assert [choose(chooser, chat(name, "x", "y"), a=1, b=0) for name in "p0"] == ["a", "b"]
    assert len(marks_of(query([RawText("\n" * (1 << 20))], SamplingParams()))) == affinity._MAX_MARKS
