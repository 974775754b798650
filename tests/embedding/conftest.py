import pytest

from longstride import LLM
from tests.support.encoders import make_encoder, write_stages

PROMPTS = {"query": "ask: ", "passage": "read: ", "topic": "about: "}


@pytest.fixture(scope="package")
def embedder_folder(tmp_path_factory):
    make_encoder(folder := tmp_path_factory.mktemp("embedder"), "bert")
    return write_stages(folder, "mean", "Normalize", prompts=PROMPTS)


@pytest.fixture(scope="package")
def reranker_folder(tmp_path_factory):
    make_encoder(folder := tmp_path_factory.mktemp("reranker"), "bert", scores=True)
    return folder


@pytest.fixture(scope="package")
def embedder(embedder_folder):
    with LLM(embedder_folder, threads=1) as llm:
        yield llm


@pytest.fixture(scope="package")
def reranker(reranker_folder):
    with LLM(reranker_folder, threads=1) as llm:
        yield llm
