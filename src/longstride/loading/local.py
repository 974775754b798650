"""Lists the models on this machine, for `longstride list` and `serve --all`. It makes no request."""

from collections.abc import Iterator

from longstride.checkpoints import downloads, hub_cache, ollama_store
from longstride.checkpoints.stored import StoredModel
from longstride.errors import ModelError
from longstride.loading.options import EngineOptions
from longstride.loading.recording import open_model


def local_models() -> list[StoredModel]:
    """Returns those whose architecture can be run, in the order of their names."""
    return sorted(filter(_is_runnable, _stored_models()), key=lambda model: model.name.lower())


def _stored_models() -> Iterator[StoredModel]:
    """Yields the whole models of every store."""
    yield from hub_cache.stored_models()
    yield from ollama_store.stored_models()


def _is_runnable(model: StoredModel) -> bool:
    try:
        with downloads.forbidden():
            open_model(model.name, EngineOptions(), progress=False).close()
    except ModelError:
        return False
    return True
