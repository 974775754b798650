import pytest

from longstride import LLM


@pytest.fixture(scope="module")
def llm(tiny_folder):
    with LLM(tiny_folder, context=128) as llm:
        yield llm
