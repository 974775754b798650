"""Opens the kind of session that a model calls for, and refuses to give it another kind's work."""

import os

from longstride import machine
from longstride.errors import RequestError
from longstride.loading.encoder import EncoderError, Task, record_encoder
from longstride.loading.load import Host
from longstride.loading.options import EngineOptions
from longstride.session.embedding import EncoderSession
from longstride.session.session import Session

_KINDS = {"embedding": "an embedding model", "rerank": "a reranker", None: "a model that generates text"}
_WORK = {"embedding": "embed", "rerank": "rerank", None: "generate text"}


def open_session(
    name: str | os.PathLike[str], options: EngineOptions, *, progress: bool = True
) -> Session | EncoderSession:
    try:
        return Session(name, options, progress=progress)
    except EncoderError as error:
        checkpoint = error.checkpoint
    model = record_encoder(checkpoint, options, machine.available_memory())
    return EncoderSession(model, Host(options.make_runtime()))


def generator_of(session: Session | EncoderSession) -> Session:
    if isinstance(session, EncoderSession):
        raise _unable(session, None)
    return session


def encoder_of(session: Session | EncoderSession, task: Task) -> EncoderSession:
    if not isinstance(session, EncoderSession) or session.task != task:
        raise _unable(session, task)
    return session


def _unable(session: Session | EncoderSession, task: Task | None) -> RequestError:
    kind = _KINDS[session.task if isinstance(session, EncoderSession) else None]
    return RequestError(
        f"{session.name} is {kind}, and cannot {_WORK[task]}.", "model", "model_not_supported"
    )
