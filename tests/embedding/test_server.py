"""One server with an embedder, a reranker and a chat model, through the official clients."""

import ollama
import openai
import pytest

from tests.batch.jobs import run_job, write
from tests.server.harness import Server, eventually, user
from tests.support.encoders import CLS, SEP, text_of_length

TEXTS = ["ab", "cd ef", text_of_length(100)]
LONG = text_of_length(300)


@pytest.fixture(scope="module")
def server(embedder_folder, reranker_folder, tiny_folder):
    folders = {"embed": embedder_folder, "rank": reranker_folder, "chat": tiny_folder}
    aliases = [f"--alias={name}={folder}" for name, folder in folders.items()]
    with Server(*map(str, folders.values()), *aliases, "--threads", "1") as running:
        yield running


@pytest.mark.parametrize("encoding", [{}, {"encoding_format": "float"}])  # the client's default is base64
def test_embeddings_have_the_bits_of_the_python_api(server, embedder, encoding):
    reply = server.openai.embeddings.create(model="embed", input=TEXTS, **encoding)
    assert [item.embedding for item in reply.data] == embedder.embed(TEXTS).tolist()
    assert [item.index for item in reply.data] == [0, 1, 2]
    assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (112, 112)


def test_options(server, embedder):
    def vector(given, **options):
        (item,) = server.openai.embeddings.create(model="embed", input=given, **options).data
        return item.embedding

    assert vector("ab", dimensions=5) == embedder.embed("ab", dimensions=5).tolist()
    assert vector([CLS, 5, SEP]) == vector([[CLS, 5, SEP]]) == vector("a", user="me")
    assert vector("ab", extra_body={"input_type": "search_document"}) == vector("read: ab")


def test_a_long_input_is_a_400_unless_it_may_be_cut(server):
    with pytest.raises(openai.BadRequestError, match=r"input\[1\] has 302 tokens.*limit is 200") as raised:
        server.openai.embeddings.create(model="embed", input=["a", LONG])
    assert (raised.value.code, raised.value.param) == ("context_length_exceeded", "input")
    reply = server.post("/v1/embeddings", {"model": "embed", "input": [LONG[:198], LONG], "truncate": True})
    assert reply["data"][0]["embedding"] == reply["data"][1]["embedding"]
    assert (reply["truncated"], reply["usage"]["total_tokens"]) == ([1], 400)


def test_ollamas_routes(server, embedder):
    reply = server.ollama.embed("embed", TEXTS, options={"num_ctx": 8192, "temperature": 0}, keep_alive="9m")
    assert (reply.model, reply.prompt_eval_count) == ("embed", 112)
    assert reply.embeddings == embedder.embed(TEXTS).tolist()
    assert 0 <= reply.load_duration < reply.total_duration
    (short,) = server.ollama.embed("embed:latest", "ab", dimensions=5).embeddings
    assert short == embedder.embed("ab", dimensions=5).tolist()
    assert server.ollama.embeddings("embed", "ab").embedding == embedder.embed("ab", normalize=False).tolist()
    shown = server.ollama.show("embed")
    assert (shown.capabilities, shown.modelinfo["bert.embedding_length"]) == (["embedding"], 48)
    listed = {each.model for each in server.ollama.list().models}
    assert ("embed:latest" in listed, "rank:latest" in listed) == (True, False)


def test_ollama_loads_and_unloads_with_no_input(server):
    def is_loaded():
        return any(
            model.details.family == "bert" and "embedder" in model.name for model in server.ollama.ps().models
        )

    assert server.ollama.embed("embed", keep_alive=0).embeddings == []
    eventually(lambda: not is_loaded())
    assert server.ollama.embeddings("embed").embedding == []
    assert is_loaded()


def test_ollama_cuts_a_text_only_on_request(server, embedder):
    with pytest.raises(ollama.ResponseError, match=r"input\[0\] has 302 tokens.*limit is 200.*400"):
        server.ollama.embed("embed", LONG)
    with pytest.raises(ollama.ResponseError, match=r"prompt.* has 302 tokens"):
        server.ollama.embeddings("embed", LONG)
    (cut,) = server.ollama.embed("embed", LONG, truncate=True).embeddings
    assert cut == embedder.embed(LONG[:198]).tolist()
    with pytest.raises(ollama.ResponseError, match="cannot do embedding"):
        server.ollama.embed("chat", "a")


def test_rerank(server, reranker):
    best = reranker.rerank("why", TEXTS, top_n=2)
    body = {"model": "rank", "query": "why", "top_n": 2}
    documents = [{"text": TEXTS[0]}, *TEXTS[1:]]
    reply = server.post("/v1/rerank", body | {"documents": documents, "return_documents": True})
    assert reply["results"] == [
        {"index": r.index, "relevance_score": r.score, "document": {"text": TEXTS[r.index]}} for r in best
    ]
    assert reply["usage"]["total_tokens"] == 124
    server.wait_for("route=/v1/rerank status=200 model=rank prompt_tokens=124 total=")
    bare = server.post("/v1/rerank", body | {"texts": TEXTS})
    assert bare == [{"index": r.index, "score": r.score} for r in best]


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("/v1/embeddings", {"model": "embed", "input": []}, "one or more"),
        ("/v1/embeddings", {"model": "embed", "input": ["a", None]}, "should be a string"),
        ("/v1/embeddings", {"model": "embed", "input": ["a"] * 2049}, "2049 items, but the limit is 2048"),
        ("/v1/embeddings", {"model": "embed", "input": "a", "encoding_format": "int8"}, "base64"),
        ("/v1/embeddings", {"model": "embed", "input": "a", "prompt": "b"}, "prompt is not supported"),
        ("/v1/embeddings", {"model": "embed", "input": "a", "instruction": "b"}, "instruction is not"),
        ("/v1/embeddings", {"input": "a", "prompt_name": "topic", "input_type": "query"}, "they differ"),
        ("/v1/embeddings", {"model": "chat", "input": "a"}, "embed"),
        ("/v1/rerank", {"model": "embed", "query": "a", "documents": ["b"]}, "rerank"),
        ("/v1/rerank", {"model": "rank", "query": "a"}, "documents or texts"),
        ("/v1/rerank", {"model": "rank", "query": "a", "texts": [LONG]}, "texts[0] and the query have 304"),
        ("/v1/rerank", {"model": "rank", "query": "a", "texts": ["b"], "raw_scores": True}, "raw_scores"),
        ("/v1/chat/completions", {"model": "embed", "messages": user("a")}, "cannot do completion"),
        ("/tokenize", {"model": "embed", "prompt": "a"}, "embed"),
    ],
)
def test_bad_requests(server, path, body, message):
    reply = server.send(path, body)
    assert reply.status == 400, reply.text
    assert message in reply.json["error"]["message"]


def test_batch_lines(tmp_path, embedder_folder, embedder, reranker_folder, reranker):
    def bodies(model, lines):
        source = write(tmp_path / f"{model.name}.jsonl", lines)
        return [record["response"]["body"] for record in run_job(model, source, source.with_suffix(".out"))]

    line = {"custom_id": "a", "method": "POST", "url": "/v1/embeddings", "body": {"input": TEXTS}}
    whole, bare, long = bodies(embedder_folder, [line, {"prompt": "ab"}, {"prompt": LONG}])
    assert [item["embedding"] for item in whole["data"]] == embedder.embed(TEXTS).tolist()
    assert bare["data"] == whole["data"][:1]
    assert long["error"]["code"] == "context_length_exceeded"
    line |= {"url": "/v1/rerank", "body": {"query": "why", "documents": TEXTS}}
    (ranked,) = bodies(reranker_folder, [line])
    assert [r["relevance_score"] for r in ranked["results"]] == [
        r.score for r in reranker.rerank("why", TEXTS)
    ]
