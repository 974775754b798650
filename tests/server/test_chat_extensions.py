"""The fields of chat completions that the page uses: progress, drafters and the usual sampling."""

from longstride.session.backend import ResumeState
from longstride.session.events import Piece, Speculation, Started, join_pieces
from tests.server.harness import CHAT, body_for, streamed_text


def reports_of(chunks):
    return [choice["speculation"] for c in chunks for choice in c["choices"] if "speculation" in choice]


def test_each_token_comes_with_its_drafter(server, validate):
    body = body_for(CHAT, "hi", 40, seed=3, ignore_eos=True, regex="(abc){20}")
    chunks = server.stream(CHAT, body | {"return_speculation": True})
    reports, totals = reports_of(chunks), chunks[-1]["speculation"]
    tokens = [token for report in reports for token in report["tokens"]]
    assert len(tokens) == 40
    assert "".join(token["text"] for token in tokens) == streamed_text(CHAT, chunks) == ("abc" * 20)[:40]
    assert sum(token["drafter"] is not None for token in tokens) == totals["accepted"]
    assert reports[-1]["steps"] == totals["steps"] == 40 - totals["accepted"]
    seconds = [report["decode_seconds"] for report in reports]
    assert seconds == sorted(seconds)
    for chunk in chunks:
        validate(chunk, "CreateChatCompletionStreamResponse")

    plain = reports_of(server.stream(CHAT, body | {"return_speculation": True, "speculate": False}))
    assert [token for report in plain for token in report["tokens"]] == [
        token | {"drafter": None} for token in tokens
    ]
    assert not reports_of(server.stream(CHAT, body))


def test_usual_sampling_yields_to_any_setting(server):
    def answer(**fields):
        return server.post(CHAT, body_for(CHAT, "hi", 24, seed=1, ignore_eos=True, **fields))["choices"]

    assert answer(usual_sampling=True) == answer(temperature=0.8, top_k=40, min_p=0.05) != answer()
    assert answer(usual_sampling=True, top_p=0.99) == answer(top_p=0.99)


def test_speculation_is_shown_only_in_a_stream(server):
    reply = server.send(CHAT, body_for(CHAT, "hi", return_speculation=True))
    assert (reply.status, reply.json["error"]["param"]) == (400, "return_speculation")


def test_progress_changes_nothing_else(server):
    """How many chunks of progress come depends on timing. The page's tests hold the engine to see them."""
    body = body_for(CHAT, "long " * 90, seed=1, logprobs=True, n=2, cache_salt="progress")
    chunks = server.stream(CHAT, body | {"return_progress": True})
    for index, choice in enumerate(server.post(CHAT, body | {"return_progress": True})["choices"]):
        own = [chunk for chunk in chunks if chunk["choices"][0]["index"] == index]
        logprobs = [t for c in own for t in (c["choices"][0]["logprobs"] or {"content": []})["content"]]
        assert (streamed_text(CHAT, own), logprobs) == (
            choice["message"]["content"],
            choice["logprobs"]["content"],
        )
    assert not any("prompt_progress" in c for c in server.stream(CHAT, body | {"cache_salt": "other"}))


def test_progress_is_no_part_of_the_answer_that_a_replica_takes_over():
    progress = Piece(0, [], [], None, None, [], Speculation(0, 0, 0), 0, 0.0, prompt_read=128)
    first = Piece(0, [], [7], None, None, [], Speculation(1, 0, 0), 0, 0.0)
    state = ResumeState(Started("id", [], []))
    state.record(progress)
    assert not state.pieces
    [joined] = join_pieces([progress, first])
    assert (joined.token_ids, joined.prompt_read) == ([7], None)
