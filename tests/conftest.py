import signal
from pathlib import Path

import pytest

from tests.support.models import random_model

pytest.register_assert_rewrite(
    "tests.support.engine",
    "tests.server.harness",
    "tests.server.calls",
    "tests.cluster.fleets",
    "tests.cluster.streams",
)


@pytest.fixture(scope="session", autouse=True)
def _interruptible_children():
    """A process inherits an ignored SIGINT, as from a shell's background job, but not a handler."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.fixture(scope="session", autouse=True)
def _own_cache_folder(tmp_path_factory):
    """Keeps the user's trained heads and Ollama models out of the tests, and the tests' out of the cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LONGSTRIDE_CACHE", str(tmp_path_factory.mktemp("longstride-cache")))
        patch.setenv("OLLAMA_MODELS", str(tmp_path_factory.mktemp("ollama")))
        yield


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """A random Llama with a context of 512. Shared, so tests must not change it."""
    return random_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def smol_id():
    return "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="session")
def smol_model(smol_id) -> Path:
    """The folder of a real model, downloaded into the Hugging Face cache on first use."""
    from longstride.checkpoints import open_checkpoint

    return open_checkpoint(smol_id, progress=False).folder
