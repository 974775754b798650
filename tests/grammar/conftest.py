import pytest

from tests.support.engine import load


@pytest.fixture(scope="session")
def model(tiny_folder):
    """Its vocabulary is padded past its tokenizer's. Shared, so that each grammar is compiled once."""
    return load(tiny_folder, threads=2)
