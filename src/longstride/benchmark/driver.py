"""Runs requests on an engine directly, with no thread between, so that steps can be timed."""

from longstride.engine.request import Request
from longstride.engine.results import Piece
from longstride.engine.sequence import Failure, Sequence
from longstride.engine.step import Engine
from longstride.loading.model import Model


def start(engine: Engine, model: Model, request: Request) -> Sequence:
    """Steps until the request's first token is out."""
    sequence = Sequence(
        request, model.program, model.tokenizer, _raise_failure, sample=0, index=0, streaming=True
    )
    engine.add(sequence)
    while not sequence.steps:
        engine.step()
    return sequence


def _raise_failure(event: Piece | Failure) -> None:
    if isinstance(event, Failure):
        raise event.error
