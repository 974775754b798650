"""Real replicas in this process, and a fleet of them whose faults a test decides."""

import asyncio
import pickle
import threading
from contextlib import aclosing, contextmanager
from dataclasses import replace
from itertools import count

from longstride.cluster.backend import ClusterBackend
from longstride.cluster.fleet import HEARTBEAT, ReplicaLostError
from longstride.cluster.replica import Replica
from longstride.cluster.roster import Roster
from longstride.loading.options import EngineOptions
from longstride.session.events import join_pieces


@contextmanager
def loaded(*folders, **options):
    """A replica for each folder, named a, b and so on."""
    options = EngineOptions(threads=1, **options)
    replicas = [Replica(name, str(folder), options) for name, folder in zip("abc", folders, strict=False)]
    try:
        yield replicas
    finally:
        for replica in replicas:
            replica.session.close()


@contextmanager
def stalled(replica):
    """Its engine takes no step."""
    released, thread = threading.Event(), replica.session._thread
    thread._inbox.put((lambda _: released.wait(), [None]))
    try:
        yield
    finally:
        released.set()


class Fleet:
    """`dies(name, results)` is asked before each report of an answer, and given those already delivered."""

    def __init__(self, replicas, dies=lambda name, results: False):
        self.members = {replica.name: replica for replica in replicas}
        self.silent = set()
        self.asked = []  # the replica of each call for an answer
        self.heartbeats = 0
        self._dies = dies

    def backend(self):
        roster = Roster(self, next(iter(self.members.values())).description.order)
        roster.listed()
        return ClusterBackend("model", roster)

    def replicas(self):
        return {name: replica.description for name, replica in self.members.items()}

    async def call(self, name, request):
        await until(lambda: self.members)
        is_answer, results = pickle.loads(request)[0] == "generate", []
        self.asked += [name] * is_answer
        replica = self.members.get(name) or next(iter(self.members.values()))
        async with aclosing(replica.serve(name, request)) as messages:
            async for message in messages:
                await until(lambda: name not in self.silent)
                if replica.name not in self.members:
                    raise ReplicaLostError("it was removed")
                self.heartbeats += message == HEARTBEAT
                if is_answer and message != HEARTBEAT:
                    if self._dies(name, results):
                        raise ReplicaLostError("it was killed")
                    results.append(pickle.loads(message).result)
                yield message


def on_calls(*numbers, after):
    """Those calls die, counted from 0, once they have delivered `after` reports."""
    calls, current = count(), [0]

    def dies(name, results):
        if not results:
            current[0] = next(calls)
        return current[0] in numbers and len(results) == after

    return dies


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)


async def settled(backend, **wanted):
    """The stats, once they have these values."""
    while True:
        stats = await backend.stats()
        if all(getattr(stats, name) == value for name, value in wanted.items()):
            return stats
        await asyncio.sleep(0.001)


def told(events):
    """All that events say, however they were cut, bar what depends on timing, the cache and random ids."""
    started, *pieces = events
    choices = sorted(join_pieces(pieces), key=lambda piece: piece.index)
    assert len(choices) == sum(params.n for params in started.params)
    assert sum(piece.completion is not None for piece in pieces) == len(choices)
    results = []
    for piece in choices:
        end = piece.completion
        assert end.speculation.steps + end.speculation.accepted == max(len(end.token_ids), 1)
        assert (piece.parts, piece.token_ids, repr(piece.logprobs)) == (
            end.parts,
            end.token_ids,
            repr(end.logprobs),
        )
        parts = [replace(part, id="") if part in end.tool_calls else part for part in end.parts]
        logprobs = [(repr(token), token.characters) for token in end.logprobs or ()]  # an echo opens with NaN
        results.append(
            replace(end, parts=parts, tool_calls=[], logprobs=logprobs, cached_tokens=0, speculation=None)
        )
    return replace(started, id=""), results
