"""Lends a loaded model to each request that names one. All share one thread pool and one memory budget.

A model loads when a request first needs it, off the event loop, and loads go one at a time in the order
that they were asked for. Room is made by unloading idle models, the least recently used first. If that is
not enough, a busy model is told to leave: it finishes the requests that it has, and its new ones wait for
it to load again. So no answer is cut off, and no model waits for ever behind one that is never idle.

Only the names given at the start are ever opened, and never with the network.
"""

import asyncio
import gc
import logging
import math
import reprlib
import time
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, Self, TypeVar

from longstride import _native, machine
from longstride.checkpoints import downloads
from longstride.checkpoints.ollama_store import PREFIX, full_name
from longstride.errors import LongstrideError, ModelError, OptionError, RequestError
from longstride.loading.adapter_bases import share_adapters
from longstride.loading.automatic import say
from longstride.loading.budget import Room
from longstride.loading.load import Host
from longstride.loading.memo import Memo, remembering
from longstride.loading.options import EngineOptions
from longstride.session.backend import Stats
from longstride.session.plan import Capability, Card, Loaded, Plan, plan_model

T = TypeVar("T")

_log = logging.getLogger("longstride")


@dataclass(eq=False)
class Served:
    """One model, loaded or not. Only `Models` changes it."""

    name: str
    card: Card
    session: Loaded | None = None
    reserved: int = 0  # bytes of the budget, from the start of a load to the end of the unload
    loads: int = 0
    failed_loads: int = 0
    expires: float | None = None  # in Unix time, while it is idle under a keep-alive
    keep_alive: float = math.inf  # seconds, as its latest request asked
    last_used: float = 0.0
    is_leaving: bool = False  # another model needs its room, so it takes no new requests
    # Each request is a future, which is done once it may use the model.
    waiting: list["asyncio.Future[None]"] = field(default_factory=list)
    users: set["asyncio.Future[None]"] = field(default_factory=set)
    loading: "asyncio.Task[None] | None" = None
    unloading: "asyncio.Task[None] | None" = None
    timer: asyncio.TimerHandle | None = None
    earlier: Stats = field(default_factory=Stats)  # the counts of its past loads
    memo: Memo = field(default_factory=dict)

    @property
    def status(self) -> Literal["loaded", "loading", "unloaded"]:
        if self.session is not None and self.unloading is None:
            return "loaded"
        return "loading" if self.loading else "unloaded"

    async def stats(self) -> Stats:
        """Returns its engine's counts, which go on from one load to the next."""
        return self.earlier if self.session is None else (await self.session.stats()).after(self.earlier)


@dataclass(frozen=True)
class Lease:
    """A loaded model, for the length of one request. Whatever keeps it longer keeps the model's memory."""

    name: str  # for the reply: the one that the request gave, if it is served, or else the model's own
    model: Served
    session: Loaded
    lora: str | None = None  # the adapter that the name stands for


class Models:
    """The served models. It is opened and closed from any thread, and used from one event loop."""

    def __init__(
        self, options: EngineOptions, *, memory: int | None = None, keep_alive: float = math.inf
    ) -> None:
        """`memory` is the budget in bytes: by default, what is free now. `keep_alive` is in seconds."""
        self.served: list[Served] = []
        self.names: dict[str, Served] = {}  # aliases and adapters too
        self.memory = machine.available_memory() if memory is None else memory
        self._options, self._keep_alive = options, keep_alive
        self._aliases: Mapping[str, str] = {}
        self._own_options: dict[str, EngineOptions] = {}  # each model's, with its adapters alone
        self._room = Room(self.memory)
        self._runtime: _native.Runtime | None = None
        self._threads = ThreadPoolExecutor(2, "longstride-loader")  # an unload never waits for a load
        self._one_load = asyncio.Lock()
        self._changed = asyncio.Event()  # a request has ended, or a model has gone
        self._closed = False

    @classmethod
    def holding(cls, name: str, card: Card, session: Loaded) -> Self:
        """Serves one model that was loaded elsewhere, as by replicas, and that stays loaded."""
        models = cls(EngineOptions())
        models._add(Served(name, card, session, loads=1))
        return models

    def open(
        self, names: Iterable[str], found: Iterable[str] = (), aliases: Mapping[str, str] | None = None
    ) -> None:
        """Downloads and checks `names`, and adds those of `found` that can be run as they are.

        Each alias stands for one of `names`, or for an adapter. A model that is alone, with no keep-alive, is
        loaded too.
        """
        self._aliases = aliases = aliases or {}
        given = dict.fromkeys(names)
        known = {*aliases, *given, *(PREFIX + _tag(name) for name in given if name.startswith(PREFIX))}
        others = [name for name in dict.fromkeys(found) if known.isdisjoint((name, name.lower()))]
        adapters = list(filter(None, self._options.adapter_sources()))
        _require_own_names(adapters, [*given, *others, *aliases])
        self._own_options = share_adapters(self._options, list(given), others)
        self._runtime = self._options.make_runtime()
        self._room = Room(self.memory, len(given) + len(others))
        for name in given:
            memo: Memo = {}
            with remembering(memo):
                plan = plan_model(name, self._own_options[name], self._room, progress=True)
            self._add(model := Served(name, plan.card, memo=memo))
            if self._room.models == 1 and self._keep_alive == math.inf:
                model.reserved = plan.card.memory_bytes
                self._pack(model, plan)
        for name in others:
            try:
                self._add(Served(name, self._plan(name, {}).card))  # most will never be used, so keep nothing
            except LongstrideError as error:
                say(True, f"Leaving out {name}. {error}")
        if not self.served:
            raise ModelError("No model on this machine can be run. Get one with `longstride pull MODEL`.")
        if lost := next((name for name in adapters if name not in self.names), None):
            raise OptionError(f"The adapter {lost} has no base here that can run it.")
        self.names |= {alias: self.names[name] for alias, name in aliases.items()}

    def find(self, name: object, needs: Capability | None = None) -> Served:
        """Returns the model that a request's `model` field names, if it can do what the request `needs`.

        A model that is alone answers to any name, unless it has adapters, whose names may be mistyped.
        No name stands for the only model that is able.
        """
        able = [model for model in self.served if needs is None or needs in model.card.capabilities]
        if known := self.resolve(name):
            model = self.names[known]
        elif len(self.served) == 1 and not (name and self.served[0].card.adapters):
            model = self.served[0]
        elif not name and len(able) == 1:
            model = able[0]
        elif not name and not able:
            raise RequestError(
                f"No model here can do {needs}. {self.listing()}", "model", "model_not_supported"
            )
        elif not name:
            raise RequestError(f"model is required. {self.listing()}", "model")
        else:
            problem = f"The model {_SHORT.repr(name)} is not served here."
            raise RequestError(f"{problem} {self.listing()}", "model", "model_not_found")
        if model not in able:
            others = f" These can: {', '.join(other.name for other in able)}." if able else ""
            abilities = " and ".join(model.card.capabilities)
            problem = f"{model.name} is a model for {abilities}, and cannot do {needs}.{others}"
            raise RequestError(problem, "model", "model_not_supported")
        return model

    def resolve(self, name: object) -> str | None:
        """Returns the served name that this one stands for. It may be written as Ollama's apps write it."""
        if not isinstance(name, str):
            return None
        return name if name in self.names else {_tag(each): each for each in self.names}.get(_tag(name))

    def adapter_of(self, name: str) -> str | None:
        """Returns the adapter that a served name stands for, if any."""
        own = self._aliases.get(name, name)
        return own if own in self.names[name].card.adapters else None

    def listing(self) -> str:
        return f"This server has: {', '.join(self.names)}."

    @asynccontextmanager
    async def use(
        self, name: object, needs: Capability | None = None, keep_alive: float | None = None
    ) -> AsyncIterator[Lease]:
        """Waits until the named model is loaded, and keeps it so. A failure has the code "model_load_failed".

        `keep_alive` replaces the server's until the model's next request: 0 unloads it as soon as it is idle.
        """
        model = self.find(name, needs)
        request = asyncio.get_running_loop().create_future()
        model.keep_alive = self._keep_alive if keep_alive is None else keep_alive
        model.last_used = time.monotonic()
        model.waiting.append(request)
        try:
            self._admit(model)
            if not request.done():
                model.loading = model.loading or asyncio.create_task(self._load(model))
            await request
            assert model.session is not None
            known = self.resolve(name) or model.name
            yield Lease(known, model, model.session, self.adapter_of(known))
        finally:
            if request in model.waiting:
                model.waiting.remove(request)
            model.users.discard(request)
            model.last_used = time.monotonic()
            self._time_idleness(model)
            self._changed.set()

    def unload(self, name: object) -> None:
        """Unloads a model as soon as it is idle, unless another request comes first."""
        model = self.find(name)
        model.keep_alive = 0
        self._time_idleness(model)

    def check_health(self) -> None:
        for model in self.served:
            if model.session is not None:
                model.session.check_health()

    def close(self) -> None:
        """Cuts short any load, and stops every engine. Requests in progress fail with the code "closed"."""
        self._closed = True
        self._threads.shutdown()
        for model in self.served:
            if (session := model.session) is not None:
                session.close()

    def _add(self, model: Served) -> None:
        self.served.append(model)
        self.names |= dict.fromkeys((model.name, *model.card.adapters), model)

    def _admit(self, model: Served) -> None:
        """Lets in the requests that wait for a model, if it takes any. From now on they keep it loaded."""
        if model.status == "loaded" and not model.is_leaving:
            for request in model.waiting:
                if not request.cancelled():
                    model.users.add(request)
                    request.set_result(None)
            model.waiting.clear()
            self._time_idleness(model)

    def _time_idleness(self, model: Served) -> None:
        """Starts the keep-alive of a model that is idle, and stops that of any other."""
        if model.timer:
            model.timer.cancel()
        model.timer = model.expires = None
        is_ours = self._runtime is not None  # or it could not be loaded again
        if is_ours and model.status == "loaded" and not model.users and model.keep_alive < math.inf:
            model.expires = time.time() + model.keep_alive
            model.timer = asyncio.get_running_loop().call_later(model.keep_alive, self._start_unload, model)

    async def _load(self, model: Served) -> None:
        """Lets in the requests that wait for a model, once it is loaded, or else fails them."""
        failure = None
        async with self._one_load:
            if model.unloading:
                await model.unloading
            try:
                if model.waiting and model.session is None:
                    await self._bring_in(model)
            except Exception as error:
                failure = self._load_failure(model, error)
            if failure:  # its traceback, which held what had been packed, has gone
                if not self._closed:
                    await self._off_loop(_free_memory)
                model.reserved = 0
                for request in model.waiting:
                    if not request.cancelled():
                        request.set_exception(LongstrideError(str(failure), code=failure.code))
                model.waiting.clear()
            self._admit(model)
            # If any still wait, its keep-alive ran out as it arrived.
            model.loading = asyncio.create_task(self._load(model)) if model.waiting else None

    async def _bring_in(self, model: Served) -> None:
        """The plan comes first, so a model whose files have gone or gone bad unloads no other."""
        plan = await self._off_loop(partial(self._plan, model.name, model.memo))
        model.card = plan.card
        try:
            while model.waiting and (shortfall := self._shortfall(plan.card)) > 0:
                await self._make_room(shortfall, plan.card)
        finally:
            self._tell_to_leave([])
        if model.waiting:  # or all who asked for it have hung up
            model.reserved = plan.card.memory_bytes
            await self._off_loop(partial(self._pack, model, plan))

    def _load_failure(self, model: Served, error: Exception) -> LongstrideError:
        if self._closed:
            return _closed()
        model.failed_loads += 1
        is_worded = isinstance(error, LongstrideError)
        message = f"{model.name} could not be loaded. {error if is_worded else 'The server has logged why.'}"
        _log.error("%s", message, exc_info=None if is_worded else error)
        return LongstrideError(message, code="model_load_failed")

    def _shortfall(self, card: Card) -> int:
        """Returns the bytes to be freed: for the budget, or because other programs have taken the memory."""
        over_budget = sum(model.reserved for model in self.served) + card.memory_bytes - self.memory
        return max(over_budget, card.weight_bytes - machine.available_memory())

    async def _make_room(self, shortfall: int, card: Card) -> None:
        """Takes the next step towards freeing `shortfall` bytes, and waits until something has changed."""
        self._changed.clear()
        if not any(model.unloading for model in self.served):
            if not (leaving := choose_to_unload(self.served, shortfall)):
                raise OptionError(
                    f"Not enough memory: its weights need {machine.format_size(card.weight_bytes)}, and "
                    f"{machine.format_size(machine.available_memory())} is available."
                )
            self._tell_to_leave(leaving)
            for model in leaving:
                if not model.users:
                    self._start_unload(model)
        await self._changed.wait()

    def _tell_to_leave(self, leaving: list[Served]) -> None:
        for model in self.served:
            model.is_leaving = model in leaving
            if model.waiting:
                self._admit(model)

    def _start_unload(self, model: Served) -> None:
        model.unloading = asyncio.create_task(self._unload(model))
        self._time_idleness(model)

    async def _unload(self, model: Served) -> None:
        try:
            if not self._closed:
                await self._off_loop(partial(_close, model))
                model.earlier, model.session = (await model.stats()).at_rest(), None
                await self._off_loop(partial(_free_memory, thaw=len(self.served) == 1))
        except Exception:
            if not self._closed:
                _log.exception("%s was not unloaded cleanly.", model.name)
        finally:
            model.reserved, model.unloading, model.is_leaving = 0, None, False
            if not self._closed:
                model.session = None
            self._changed.set()

    async def _off_loop(self, work: Callable[[], T]) -> T:
        self._check_open()
        return await asyncio.wrap_future(self._threads.submit(work))

    def _plan(self, name: str, memo: Memo) -> Plan:
        with downloads.forbidden(), remembering(memo):
            return plan_model(name, self._own_options[name], self._room, progress=False)

    def _pack(self, model: Served, plan: Plan) -> None:
        assert self._runtime is not None
        with downloads.forbidden():
            model.session = plan.load(Host(self._runtime.sibling(), self._check_open))
        model.loads += 1

    def _check_open(self) -> None:
        if self._closed:
            raise _closed()


_SHORT = reprlib.Repr()
_SHORT.maxstring = 200


def choose_to_unload(models: Iterable[Served], shortfall: int) -> list[Served]:
    """Returns the loaded models that should go to free `shortfall` bytes, or none if even all are too few.

    Idle ones are taken first, and of those the least recently used. One that proves not to be needed stays,
    so that a small embedder does not leave each time that two large models change places.
    """
    loaded = [model for model in models if model.status == "loaded"]
    chosen: list[Served] = []
    for model in sorted(loaded, key=lambda model: (bool(model.users), not model.is_leaving, model.last_used)):
        if shortfall > 0:
            chosen.append(model)
            shortfall -= model.reserved
    if shortfall > 0:
        return []
    for model in chosen[::-1]:
        if shortfall + model.reserved <= 0:
            chosen.remove(model)
            shortfall += model.reserved
    return chosen


def _tag(name: str) -> str:
    """Returns a name as Ollama compares it: in lower case, with `:latest`, and with no `ollama:`."""
    return full_name(name).lower()


def _require_own_names(adapters: list[str], models: list[str]) -> None:
    """Names are compared as Ollama's apps write them, or a request for one could get the other's answer."""
    taken = {_tag(name): f"a model, {name}" for name in models}
    for name in adapters:
        if other := taken.get(_tag(name)):
            raise OptionError(f"The adapter's name {name} is already that of {other}.")
        taken[_tag(name)] = f"another adapter, {name}"


def _close(model: Served) -> None:
    assert model.session is not None
    model.session.close()


def _free_memory(*, thaw: bool = False) -> None:
    """Frees a model's objects, which refer to one another, and returns the heap's free pages to the system.

    The server freezes what exists once it is ready. That includes a model only if it is the only one.
    """
    if thaw:
        gc.unfreeze()
    gc.collect()
    if thaw:
        gc.freeze()
    _native.trim_heap()


def _closed() -> LongstrideError:
    return LongstrideError("The server is shutting down.", code="closed")
