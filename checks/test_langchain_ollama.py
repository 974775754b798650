"""LangChain's Ollama classes work unchanged, and get the text that the other protocols give.

They run in a virtual environment of their own: docs/ollama.md has the commands.
"""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.checkpoints.gguf_files import random_gguf
from tests.server.harness import CHAT, Server, text_of, user
from tests.server.test_tools import ODD, THOUGHT, family  # noqa: F401 (a fixture)
from tests.support.drawings import SMOLVLM, circle
from tests.support.ollama_store import add_model

CLIENT = Path(__file__).with_name("langchain_ollama_client.py")
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"

pytestmark = pytest.mark.skipif("LONGSTRIDE_FRAMEWORKS" not in os.environ, reason="see docs/ollama.md")


def run(scenario, server, model, home):
    python = Path(os.environ["LONGSTRIDE_FRAMEWORKS"], "bin", "python").absolute()
    env = {"HOME": str(home), "LANGSMITH_TRACING": "false"}
    return json.loads(
        subprocess.check_output([python, CLIENT, scenario, server.url, model], env=env, cwd=home)
    )


def test_a_model_of_ollamas_store_gives_the_text_of_chat_completions(tmp_path):
    """LONGSTRIDE_GGUF may name a real model's file."""
    gguf = Path(os.environ.get("LONGSTRIDE_GGUF") or random_gguf(tmp_path / "model"))
    add_model(tmp_path / "store", "library/small/latest", gguf)
    with Server("ollama:small", "--threads", "1", env={"OLLAMA_MODELS": str(tmp_path / "store")}) as server:
        found = run("text", server, "small", tmp_path)
        settings = {"seed": 3, "temperature": 0.9, "max_tokens": 60}
        expected = server.post(CHAT, {"messages": user("Why is the sky blue?"), **settings})
    assert found["texts"] == [text_of(CHAT, expected)] * 5
    assert found["usage"]["total_tokens"] == expected["usage"]["total_tokens"]
    assert found["mood"] in ("glad", "sad")


def test_reasoning_calls_and_their_results(family, tmp_path):  # noqa: F811
    whole, streamed, after_results = run("tools", family, "any", tmp_path)
    assert whole == streamed
    assert (whole["reasoning"], whole["text"]) == (THOUGHT, "Checking.")
    assert whole["calls"] == [["weather", {"city": city}] for city in ("Oslo", ODD)]
    assert after_results["prompt_tokens"] > whole["prompt_tokens"] + len("Rain in Oslo")


def test_embeddings_have_the_bits_of_the_other_route(tmp_path):
    with Server(EMBEDDER, "--threads", "1") as server:
        found = run("vectors", server, EMBEDDER, tmp_path)
        expected = server.post(
            "/v1/embeddings", {"input": ["Cats purr.", "Rain fell in Oslo.", "Cats purr."]}
        )
    assert found == [item["embedding"] for item in expected["data"]]


def test_a_picture_gets_the_answer_that_the_official_client_gets(tmp_path):
    circle("red", (512, 128)).save(file := tmp_path / "picture.png")  # flat, so that it has few tiles
    question, options = "What colour is the circle?", {"temperature": 0, "num_predict": 12}
    with Server(SMOLVLM, "--threads", "1") as server:
        found = run("picture", server, SMOLVLM, tmp_path)
        message = {"role": "user", "content": question, "images": [file]}
        assert server.ollama.chat(SMOLVLM, [message], options=options).message.content == found
        assert server.ollama.generate(SMOLVLM, question, images=[file], options=options).response == found
        assert "vision" in server.ollama.show(SMOLVLM).capabilities
    assert "red" in found.lower()
