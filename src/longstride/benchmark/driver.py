"""Runs requests on an engine directly, with no thread between, so that steps can be timed."""

from longstride.engine.request import Request
from longstride.engine.sequence import Sequence
from longstride.engine.step import Engine
from longstride.loading.model import Model
from longstride.session.answer import AnswerParser
from longstride.session.events import Failure, Piece


def start(engine: Engine, model: Model, request: Request) -> Sequence:
    """Steps until the request's first token is out."""
    sequence = AnswerParser(model, request, _raise_failure).sequence()
    engine.add(sequence)
    while not sequence.steps:
        engine.step()
    return sequence


def _raise_failure(event: Piece | Failure) -> None:
    if isinstance(event, Failure):
        raise event.error
