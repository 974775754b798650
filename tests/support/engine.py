"""Drives the engine a step at a time, with nothing left to timing, and watches which paths it takes."""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
import pytest

from longstride import SamplingParams
from longstride.cache import PAGE_SLOTS, PagePool, StatePool, pages_for
from longstride.engine.scheduler import Limits
from longstride.engine.sequence import Sequence
from longstride.engine.step import Engine
from longstride.graph import Span
from longstride.loading.load import load_model
from longstride.loading.options import EngineOptions
from longstride.protocols.python import chat_query
from longstride.session.answer import AnswerParser
from longstride.session.events import Failure
from longstride.session.prompt import make_request, make_requests
from longstride.speculation.costs import StepCosts
from longstride.speculation.meter import Meter
from longstride.speculation.planner import Planner
from longstride.speculation.speculator import Speculator
from longstride.speculation.tree import ROOT

_MAX_STEPS = 20_000  # an engine that stops advancing fails the test instead of hanging it


def load(folder, *, isa="", threads=1, **options):
    with pytest.MonkeyPatch.context() as patch:
        if isa:
            patch.setenv("LONGSTRIDE_ISA", isa)
        return load_model(folder, EngineOptions(threads=threads, **options), progress=False)


def all_logits(model, tokens, chunk=64, first=0, lora=None):
    """The logits at each position from `first`, by passes of `chunk` rows that write over the first pages."""
    pages, rows = range(pages_for(len(tokens))), []
    adapter = model.program.adapters.get(lora, (0,))[0]
    for start in range(0, len(tokens), chunk):
        part = tokens[start : start + chunk]
        end = start + len(part)
        wanted = min(len(part), max(0, end - first))
        assert model.program.run([Span(part, end, (), pages, wanted, window_pages=pages, adapter=adapter)])
        rows.append(model.program.logits.array()[:wanted].copy())
    return np.concatenate(rows)


class CheckEverything(Planner):
    """Gives every guess a row, and makes steps look so slow that no drafter is ever skipped."""

    def plain_seconds(self, load):
        return 1e6

    def floor(self, load):
        return 0.0

    def begin(self, drafts, load, max_nodes):
        self._limits = load.spare_rows, max_nodes
        return super().begin(drafts, load, max_nodes)

    def choose(self, budget):
        (spare, max_nodes), nodes = self._limits, []
        for draft in budget.drafts:
            nodes.append(list(range(min(len(draft.tree.tokens), max_nodes, spare))))
            spare -= len(nodes[-1])
        return nodes


@dataclass(frozen=True)
class Answer:
    """All that the guarantee covers."""

    token_ids: list
    text: str
    finish_reason: str
    stop_reason: object
    logprobs: list
    prompt_logprobs: list
    logits: list  # the bytes of each row that was read


class Recorded(Sequence):
    """A sequence that keeps its events and its logits. `truth` is its answer, for drafters that cheat."""

    def __init__(self, model, request, sample, truth):
        self.truth, self.events, self.logits = truth, [], []
        self._rows = model.program.logits.array()
        parser = AnswerParser(model, request, self.events.append)
        super().__init__(request, model.program, sample, parser.constraint, parser)

    def score_prompt(self, row):
        self.logits.append(self._rows[row].tobytes())
        super().score_prompt(row)

    def emit(self, row, mask):
        self.logits.append(self._rows[row].tobytes())
        return super().emit(row, mask)

    @property
    def future(self):
        return self.truth[len(self.tokens) - self.prompt_length :]

    @property
    def completion(self):
        if isinstance(self.events[-1], Failure):
            raise self.events[-1].error
        return self.events[-1].completion

    @property
    def answer(self):
        done = self.completion
        assert "".join(piece.text for piece in self.events) == done.text
        assert [token for piece in self.events for token in piece.token_ids] == done.token_ids
        assert [entry for piece in self.events for entry in piece.logprobs or ()] == (done.logprobs or [])
        reasons = done.finish_reason, done.stop_reason
        return Answer(done.token_ids, done.text, *reasons, done.logprobs, done.prompt_logprobs, self.logits)


class Rig:
    """An engine with an empty prefix cache. `seen` counts the hard paths that it has taken.

    It writes over the model's cache, so only the latest rig of a model may run.
    """

    def __init__(self, model, *drafters, pages=None, states=None, window_pages=None, **limits):
        self.model, self.seen = model, Counter()
        scribble(model.program)
        self.limits = replace(Limits(), **limits)
        planner = CheckEverything(Meter(StepCosts({1: 1.0})))
        self.speculator = _WatchedSpeculator(drafters, planner, self.limits.draft_nodes, self.seen)
        for drafter in drafters:  # forget the passes by which the meter timed it
            getattr(drafter.network, "passes", []).clear()
        self.pool = _WatchedPool(model, pages, states, window_pages, self.seen)
        self.engine = Engine(model.program, self.pool, self.speculator if drafters else None, self.limits)
        self.scheduler = self.engine.scheduler

    def add(self, prompt, params=None, *, sample=0, salt=None, lora=None, truth=(), **settings):
        """`prompt` is a text, tokens or messages."""
        tokens = self.model.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
        params = params or SamplingParams(**{"seed": 0} | settings)
        if tokens and isinstance(tokens[0], dict):
            [request] = make_requests(
                self.model, chat_query(prompt, params, {"cache_salt": salt, "lora": lora})
            )
        else:
            request = make_request(self.model, tokens, params, cache_salt=salt, lora=lora)
        sequence = Recorded(self.model, request, sample, list(truth))
        self.engine.add(sequence)
        return sequence

    def step(self, count=1):
        for _ in range(count):
            if self.engine.busy:
                self.engine.step()

    def finish(self):
        """Runs until idle, when nothing may be held any longer."""
        for _ in range(_MAX_STEPS):
            if not self.engine.busy:
                break
            self.engine.step()
        assert not self.engine.busy
        assert_idle(self.pool)
        assert not self.speculator._open_guesses
        assert not self.speculator.planner._paces
        for member in self.speculator._drafters:
            assert not member.dropped_for and not member.account.earnings
            for held in vars(member.drafter).values():  # what it has learned may stay, but no sequence
                if isinstance(held, PagePool):
                    assert_idle(held)
                elif isinstance(held, dict | set):
                    assert not any(isinstance(key, Sequence) for key in held)
        self.seen["request preempted"] = self.scheduler.preemptions

    def run(self, prompt, params=None, **arguments):
        sequence = self.add(prompt, params, **arguments)
        self.finish()
        return sequence


def assert_idle(pool):
    assert pool.free + pool.cached == pool.size
    assert pool.states is None or pool.states.spare == pool.states.size
    assert pool.windows is None or (pool.windows.spare, pool.windows.booked) == (pool.windows.size, 0)


def plain(model, prompt, params=None, **arguments):
    """The answer of a request run alone, with no drafter and nothing cached."""
    return Rig(model).run(prompt, params, **arguments).answer


def scribble(program):
    """Or the pages that an earlier run left would hold the right values by luck."""
    program.run([Span([0] * PAGE_SLOTS, PAGE_SLOTS, (), (0,), PAGE_SLOTS, window_pages=(0,))])
    for page in range(1, min(program.store.pages, 32)):
        program.store.copy_page(0, page)
    for page in range(1, min(program.window_store.pages, 32) if program.window_store else 0):
        program.window_store.copy_page(0, page)
    for state in range(1, min(program.states, 32)):
        program.copy_state(0, state)


class _WatchedSpeculator(Speculator):
    def __init__(self, drafters, planner, max_nodes, seen):
        super().__init__(drafters, planner, max_nodes)
        self._seen = seen

    def time_pass(self, batch, **arguments):
        self._seen["adapters share a pass"] += len({work.sequence.table.adapter for work in batch}) > 1
        super().time_pass(batch, **arguments)

    def _score_guesses(self, work):
        if work.path:
            parent = ROOT
            for node in (work.nodes[place] for place in work.path):
                self._seen["non-first branch accepted"] += node != min(work.tree.children[parent].values())
                parent = node
            first, last = work.end, work.end + len(work.path) - 1
            self._seen["page crossed by a path"] += first // PAGE_SLOTS != last // PAGE_SLOTS
            self._seen["node moved between pages"] += any(
                (first + depth) // PAGE_SLOTS != (first + place) // PAGE_SLOTS
                for depth, place in enumerate(work.path)
            )
        self._seen["guess rejected"] += len(work.nodes) > len(work.path)
        super()._score_guesses(work)


class _WatchedPool(PagePool):
    def __init__(self, model, pages, states, window_pages, seen):
        usual = PagePool.of(model.program, model.defaults.eos_tokens)
        super().__init__(model.program.store, usual.states, usual.windows)
        if self.states and states:
            self.states = StatePool(states, model.program.copy_state, model.defaults.eos_tokens)
        if self.windows and window_pages:
            self.windows.size = window_pages
        self.size = min(self.size, pages or self.size)
        self._seen = seen

    def open(self, table, tokens, reusable, spare=0):
        hit = super().open(table, tokens, reusable, spare)
        self._seen["full page shared"] += (hit or 0) >= PAGE_SLOTS
        self._seen["partial page copied"] += (hit or 0) % PAGE_SLOTS > 0
        return hit

    def grow(self, table, slots):
        cached = self.cached
        room = super().grow(table, slots)
        self._seen["page evicted"] += cached - self.cached
        return room
