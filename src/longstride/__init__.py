"""LLM inference for CPUs, with speculation that never changes the answer.

The names here, `cluster.build_app`, the commands and the server's routes are the public interface. Submodules
are otherwise internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from longstride.errors import GenerationError, LongstrideError, ModelError, OptionError, RequestError

if TYPE_CHECKING:
    from longstride.batch.rows import answer_rows
    from longstride.llm import LLM
    from longstride.sampling import SamplingParams, TokenLogprob
    from longstride.session.embedding_query import Ranking
    from longstride.session.events import Completion, Piece, Speculation
    from longstride.text.parts import ToolCall

__all__ = [
    "LLM",
    "Completion",
    "GenerationError",
    "LongstrideError",
    "ModelError",
    "OptionError",
    "Piece",
    "Ranking",
    "RequestError",
    "SamplingParams",
    "Speculation",
    "TokenLogprob",
    "ToolCall",
    "answer_rows",
]

# Imported on first use, so that `longstride --help` does not wait for the engine.
_HOMES = {
    "LLM": "llm",
    "answer_rows": "batch.rows",
    "Completion": "session.events",
    "Piece": "session.events",
    "Ranking": "session.embedding_query",
    "Speculation": "session.events",
    "ToolCall": "text.parts",
    "SamplingParams": "sampling",
    "TokenLogprob": "sampling",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'longstride' has no attribute '{name}'")
    return getattr(import_module(f"longstride.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
