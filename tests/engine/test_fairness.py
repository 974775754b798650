"""A short request starts within a few steps whatever else runs, and the others lose little by it.

The scheduler and the cache are real. No model runs, since only steps and rows are counted.
"""

import random
from types import SimpleNamespace

import pytest

from longstride.cache import PAGE_SLOTS, PagePool, PageTable, StatePool, WindowPool
from longstride.engine.scheduler import Limits, Scheduler
from tests.support.engine import assert_idle

HEADER = list(range(40))  # as a chat template gives every prompt


class Job:
    """A sequence, as the scheduler sees it."""

    def __init__(self, prompt, max_tokens, length):
        self.tokens, self.prompt_length, self.length = list(prompt), len(prompt), length or max_tokens
        self.request, self.table = SimpleNamespace(max_tokens=max_tokens), PageTable()
        self.cursor, self.cached_tokens, self.ended = 0, None, False
        self.content, self.pictures = self.tokens, None

    answered = property(lambda self: len(self.tokens) - self.prompt_length)
    tokens_left = property(lambda self: self.request.max_tokens - self.answered)
    first_wanted_row = property(lambda self: len(self.tokens) - 1)


class Server:
    def __init__(self, pages=20_000, states=0, window_pages=0, **limits):
        def store(size):
            return SimpleNamespace(pages=size, copy_page=lambda *_: None)

        self.pool = PagePool(
            store(pages),
            StatePool(states, lambda *_: None) if states else None,
            WindowPool(store(window_pages), 64, 11) if window_pages else None,
        )
        self.limits, self.rng = Limits(**limits), random.Random(0)
        self.scheduler = Scheduler(self.pool, self.limits)
        self.steps = self.rows = 0

    def add(self, prompt, max_tokens, *, n=1, length=None, call=None):
        """`length` is where the answer stops of itself."""
        if isinstance(prompt, int):
            prompt = HEADER + self.rng.choices(range(1000), k=prompt)
        jobs = [Job(prompt, max_tokens, length) for _ in range(n)]
        for job in jobs:
            self.scheduler.add(job, call or jobs[0])
        return jobs[-1]

    def step(self, count=1):
        for _ in range(count):
            batch = self.scheduler.schedule()
            assert sum(rows for _, rows in batch) <= self.limits.rows
            for job, rows in batch:
                self.pool.span(job.table, [0] * rows, job.cursor + rows, (), 0)
            for job, rows in batch:
                self.rows, job.cursor = self.rows + rows, job.cursor + rows
                if rows > 1 or job.cursor % PAGE_SLOTS == 0 or not job.answered:
                    self.pool.share(job.table, job.tokens, job.cursor)
                if job.cursor == len(job.tokens):
                    job.tokens.append(self.rng.randrange(1000))
                if job.answered == job.length:
                    job.ended = True
                    self.scheduler.remove(job)
            self.steps += 1

    def steps_until(self, done, each_step=lambda: None):
        start = self.steps
        while not done():
            assert self.steps - start < 20_000
            each_step()
            self.step()
        return self.steps - start

    def finish(self):
        self.steps_until(lambda: not (self.scheduler.running or self.scheduler.waiting))
        assert_idle(self.pool)
        assert not (self.scheduler._tickets or self.scheduler._running_by_call)


# The server's settings, then its load: how many requests, their prompt, their answer and their samples.
LOADS = {
    "four long prompts": ({}, 4, 4000, 10, 1),
    "forty long prompts": ({}, 40, 4000, 10, 1),
    "n of 128": ({}, 1, 10, 3000, 128),
    "64 long answers": ({}, 64, 10, 3000, 1),
    "70 long answers": ({}, 70, 10, 3000, 1),
    "a full cache": ({"pages": 100}, 12, 300, 2000, 1),
    "one answer that fills the cache": ({"pages": 100}, 1, 2960, 200, 1),
    "one prompt that fills the cache": ({"pages": 1000}, 1, 31_950, 10, 1),
    "every recurrent state": ({"states": 4}, 6, 100, 3000, 1),
    "every window": ({"window_pages": 44}, 6, 500, 3000, 1),
}


def loaded(name, **limits):
    settings, count, prompt, answer, n = LOADS[name]
    server = Server(**settings, **limits)
    return server, [server.add(prompt, answer, n=n) for _ in range(count)]


@pytest.mark.parametrize("max_tokens", [1, 20, 3000])
@pytest.mark.parametrize("after", [0, 3, 170])
@pytest.mark.parametrize("load", LOADS)
def test_a_short_request_starts_within_a_few_steps_and_is_not_held_up_after(load, after, max_tokens):
    server, _ = loaded(load)
    server.step(after)
    short = server.add(5, max_tokens, length=min(max_tokens, 20))
    assert server.steps_until(lambda: short.answered) <= 5
    assert server.steps_until(lambda: short.ended) == short.length - 1


@pytest.mark.parametrize("max_tokens", [1, 300, 3000])
def test_in_a_crowd_that_waits_for_room_only_a_far_smaller_request_goes_first(max_tokens):
    server = Server(pages=100)
    crowd = [server.add(100, 3000) for _ in range(60)]
    server.step(170)
    short = server.add(5, max_tokens)
    server.step(3)
    assert not crowd[-1].answered and bool(short.answered) == (max_tokens < 3000)


def test_a_short_turn_of_a_long_conversation_is_a_short_request():
    server = Server()
    first = server.add(5000, 10)
    server.finish()
    for _ in range(8):
        server.add(4000, 10)
    server.step(3)
    second = server.add(first.tokens + [1] * 30, 100)
    assert server.steps_until(lambda: second.answered) == 1


def test_a_middling_prompt_does_not_wait_for_far_longer_ones():
    server, _ = loaded("forty long prompts")
    server.step(3)
    middling = server.add(600, 100)
    assert server.steps_until(lambda: middling.answered) <= 10


def test_a_long_prompt_does_not_wait_for_another_request_s_samples():
    server, _ = loaded("n of 128")
    server.step(10)
    long = server.add(1120, 1)
    assert server.steps_until(lambda: long.ended) <= 21


def test_the_prompts_of_one_call_share_a_turn():
    server = Server(sequences=4)
    for _ in range(50):
        server.add(300, 10, call="many")
    other = server.add(300, 10)
    assert server.steps_until(lambda: other.ended) < 30


@pytest.mark.parametrize("max_tokens", [1, 20, 3000])
@pytest.mark.parametrize(
    "settings", [{"sequences": 2}, {"pages": 20}, {"states": 1}, {"states": 3}, {"window_pages": 11}], ids=str
)
def test_a_flood_of_short_requests_starves_no_long_one(settings, max_tokens):
    def run(flood):
        server = Server(**settings)
        jobs = [server.add(prompt, 600 - prompt) for prompt in (400, 560, 300)]

        def arrive():
            while flood and len(server.scheduler.waiting) < 12:
                server.add(5, max_tokens, length=min(max_tokens, 50))

        steps = server.steps_until(lambda: all(job.ended for job in jobs), arrive)
        server.finish()
        return steps

    assert run(flood=True) <= 3 * run(flood=False)


@pytest.mark.parametrize("settings", [{}, {"pages": 150}, {"states": 8}, {"window_pages": 90}], ids=str)
@pytest.mark.parametrize("call", [None, "one"], ids=["many clients", "a batch"])
def test_fairness_costs_a_batch_nothing_and_a_crowd_of_clients_little(settings, call):
    def run(**limits):
        server, rng = Server(**settings, **limits), random.Random(1)
        for _ in range(150):
            while len(server.scheduler.waiting) + len(server.scheduler.running) >= 128 and not call:
                server.step()
            server.add(rng.randrange(200), rng.choice([10, 100, 100]), call=call)
        server.finish()
        return server

    fair, in_order = run(), run(express_places=0)
    if call:
        assert (fair.steps, fair.rows) == (in_order.steps, in_order.rows)
    assert fair.steps <= 1.02 * in_order.steps and fair.rows <= 1.05 * in_order.rows
