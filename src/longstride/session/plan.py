"""Works out what a model can do and how much memory it will take, before any of its weights are read."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal, Protocol, TypeAlias

from longstride.graph import packed_bytes
from longstride.loading.budget import Room
from longstride.loading.encoder import EncoderError, EncoderRecording, record_encoder
from longstride.loading.load import Host, load_sized, size_model
from longstride.loading.options import EngineOptions
from longstride.loading.vision import VisionRecording
from longstride.session.about import About
from longstride.session.backend import Stats
from longstride.session.embedding import EncoderSession
from longstride.session.session import Session
from longstride.text.infill import InfillFormat

Capability: TypeAlias = Literal["chat", "completion", "infill", "embedding", "rerank", "vision"]


class Loaded(Protocol):
    """A model in memory, of any kind. One that has the capability "completion" is also a `Backend`."""

    def check_health(self) -> None: ...

    async def stats(self) -> Stats: ...

    def close(self) -> None:
        """Stops its threads, and fails its work with the code "closed". It may be called twice."""


@dataclass(frozen=True, kw_only=True)
class Card:
    """What is known of a model whether or not it is loaded."""

    capabilities: tuple[Capability, ...]
    context: int
    weight_bytes: int = 0
    memory_bytes: int = 0  # the most that it will take: weights, working memory and a full cache
    about: About = field(default_factory=About)
    adapters: tuple[str, ...] = ()  # the names that requests may give in its place


@dataclass(frozen=True)
class Plan:
    """A model that has been opened and checked. It holds the tokenizer and open files, so it is not kept."""

    card: Card
    load: Callable[[Host], Loaded]


def plan_model(name: str, options: EngineOptions, room: Room, *, progress: bool) -> Plan:
    try:
        sized = size_model(name, options, room, progress=progress)
    except EncoderError as error:
        return _plan_encoder(record_encoder(error.checkpoint, options, room.available))
    tokenizer = sized.recording.tokenizer
    card = Card(
        capabilities=generating(
            tokenizer.has_chat_template,
            InfillFormat.find(tokenizer) is not None,
            isinstance(sized.recording.vision, VisionRecording),
        ),
        context=sized.budget.context,
        weight_bytes=sized.footprint.weight_bytes,
        # The total overstates a draft model that was given fewer pages so as to fit.
        memory_bytes=min(sized.footprint.total(sized.budget), room.available),
        about=About.of_writer(sized.recording),
        adapters=tuple(name for name in sized.recording.target.adapters if name is not None),
    )
    return Plan(card, lambda host: Session(load_sized(sized, host, progress=progress), sized.options))


def _plan_encoder(model: EncoderRecording) -> Plan:
    card = Card(
        capabilities=(model.task,),
        context=model.context,
        weight_bytes=packed_bytes([model.graph]),
        memory_bytes=model.memory_bytes,
        about=replace(About.of(model.checkpoint, model.graph), width=model.graph.outputs["result"].width),
    )
    return Plan(card, lambda host: EncoderSession(model, host))


def generating(has_chat_template: bool, can_infill: bool, sees: bool) -> tuple[Capability, ...]:
    """Returns the capabilities of a model that writes text."""
    able: dict[Capability, bool] = {
        "chat": has_chat_template,
        "completion": True,
        "infill": can_infill,
        "vision": sees,
    }
    return tuple(name for name in able if able[name])
