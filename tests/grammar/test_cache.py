"""A grammar is compiled once, on its caller's thread, and shared."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from longstride import LLM, RequestError, SamplingParams
from longstride.sampling.grammar import GrammarCompiler, GrammarSource, compiler
from longstride.session.prompt import make_request
from tests.support.grammars import CONSTRAINTS
from tests.support.models import VOCABULARY
from tests.support.tokens import EOS


@pytest.fixture
def grammars(model):
    return GrammarCompiler(model.tokenizer, VOCABULARY, frozenset([EOS]))


def word(text):
    return GrammarSource("lark", f'start: "{text}"', "grammar")


def test_one_schema_given_two_ways_is_one_grammar(model):
    first, second, other = (
        make_request(model, [1], SamplingParams(**CONSTRAINTS[kind][0])).grammar
        for kind in ("schema", "schema as text", "regex")
    )
    assert first is second is not other


def test_callers_at_the_same_time_share_one_compilation(grammars):
    with ThreadPoolExecutor(8) as pool:
        compiled = list(pool.map(grammars.compile, [word("a")] * 8))
    assert all(grammar is compiled[0] for grammar in compiled)


@pytest.mark.parametrize(("limit", "value"), [("_CACHED_GRAMMARS", 2), ("_CACHED_BYTES", 25)])
def test_the_least_recently_used_grammar_makes_room(grammars, monkeypatch, limit, value):
    monkeypatch.setattr(compiler, limit, value)
    monkeypatch.setattr(compiler, "_survives_trial", lambda constraint: constraint.text)
    a, b, _, _ = (grammars.compile(word(text)) for text in "abac")
    assert grammars.compile(word("a")) is a
    assert grammars.compile(word("b")) is not b


def test_a_refusal_is_not_kept(grammars, monkeypatch):
    def refuse(constraint):
        raise RequestError("No.")

    with monkeypatch.context() as patch, pytest.raises(RequestError):
        patch.setattr(compiler, "_survives_trial", refuse)
        grammars.compile(word("a"))
    assert grammars.compile(word("a")).matcher.compute_ff_bytes() == b"a"


def test_other_requests_run_while_a_grammar_compiles(tiny_folder, monkeypatch):
    started, released = threading.Event(), threading.Event()

    def trial(constraint):
        if "slow" in constraint.text:
            started.set()
            assert released.wait(60)
        return constraint.text

    monkeypatch.setattr(compiler, "_survives_trial", trial)
    with LLM(tiny_folder) as llm, ThreadPoolExecutor(1) as pool:
        slow = pool.submit(llm.complete, "hi", SamplingParams(choice=["slow"]))
        assert started.wait(60)
        assert llm.complete("hi", SamplingParams(choice=["quick"]))[0].text == "quick"
        assert not slow.done()
        released.set()
        assert slow.result()[0].text == "slow"
