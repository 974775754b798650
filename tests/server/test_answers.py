"""One request has one answer, however it is sent and whatever else the server is doing."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.server.harness import (
    CHAT,
    COMPLETIONS,
    FIXED_COSTS,
    MESSAGES,
    RESPONSES,
    ROUTES,
    Server,
    body_for,
    patched,
    streamed_text,
    text_of,
    user,
)
from tests.support.tokens import BOS

COPY = "Repeat this exactly, twice: The quick brown fox jumps over the lazy dog near the quiet river bank."


@pytest.fixture(scope="module")
def smol(smol_model):
    with Server(smol_model, command=patched(FIXED_COSTS)) as running:
        yield running


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("temperature", [0, 1])
def test_streamed_batched_cached_or_speculated(smol, temperature):
    options = {"seed": 5, "temperature": temperature, "logprobs": True, "top_logprobs": 3}
    body = body_for(CHAT, COPY, 40, cache_salt=f"t{temperature}", **options)
    plain = smol.post(CHAT, body | {"speculate": False})
    assert (cached(plain), plain["speculation"]["drafted"]) == (0, 0)

    warm = smol.post(CHAT, body)
    assert warm["choices"] == plain["choices"]
    assert cached(warm) == warm["usage"]["prompt_tokens"] - 1
    assert warm["speculation"]["accepted"] > 0
    assert (
        warm["speculation"]["steps"] + warm["speculation"]["accepted"] == warm["usage"]["completion_tokens"]
    )

    others = [
        smol.open(COMPLETIONS, {"prompt": f"{n},", "max_tokens": 4000, "ignore_eos": True}) for n in range(16)
    ]
    smol.wait_until(sequences_running=16)
    chunks = smol.stream(CHAT, body | {"cache_salt": f"cold{temperature}"})
    assert smol.metrics()["sequences_running"] >= 16
    for other in others:
        other.close()
    assert streamed_text(CHAT, chunks) == text_of(CHAT, plain)
    logprobs = [chunk["choices"][0]["logprobs"] for chunk in chunks]
    assert [t for part in logprobs if part for t in part["content"]] == plain["choices"][0]["logprobs"][
        "content"
    ]
    smol.wait_idle()


def test_both_clients_get_a_real_models_answer(smol):
    question = user("What is the capital of France?")
    options = {"model": "any", "extra_body": {"temperature": 0}}
    answers = {
        smol.openai.chat.completions.create(messages=question, max_tokens=12, **options)
        .choices[0]
        .message.content,
        smol.openai.responses.create(input=question, max_output_tokens=12, **options).output_text,
        smol.anthropic.messages.create(messages=question, max_tokens=12, **options).content[0].text,
    }
    [answer] = answers
    assert "Paris" in answer


def test_metrics_count_what_a_reply_reports(smol):
    before = smol.wait_idle()
    reply = smol.post(CHAT, body_for(CHAT, COPY, 30, temperature=0))
    change = {name: value - before.get(name, 0) for name, value in smol.wait_idle().items()}
    usage, speculation = reply["usage"], reply["speculation"]
    assert change["drafted_tokens_total:lookup"] > 0
    for kind in ("drafted", "accepted"):
        by_drafter = [value for name, value in change.items() if name.startswith(f"{kind}_tokens_total:")]
        assert sum(by_drafter) == speculation[kind]
    assert change["decode_steps_total"] == speculation["steps"]
    assert change["generated_tokens_total"] == usage["completion_tokens"]
    assert change["prompt_tokens_total"] == usage["prompt_tokens"]
    assert change["cached_prompt_tokens_total"] == cached(reply)
    assert change["time_to_first_token_seconds_count"] == change["time_per_token_seconds_count"] == 1
    assert change[f"requests_total:{CHAT}:200"] == 1


def test_every_route_gives_one_answer_at_once(server):
    def ask(case):
        route, streamed = case
        body = body_for(route, "hi", 60, seed=5, ignore_eos=True)
        if streamed:
            return streamed_text(route, server.stream(route, body))
        return text_of(route, server.post(route, body))

    cases = [(route, streamed) for route in (CHAT, RESPONSES, MESSAGES) for streamed in (False, True)]
    alone = ask(cases[0])
    with ThreadPoolExecutor(len(cases)) as pool:
        assert list(pool.map(ask, cases)) == [alone] * len(cases)


@pytest.mark.parametrize(("name", "bos_tokens"), [("server", 1), ("scripted", 0)])
def test_chat_routes_share_one_prompt_with_one_bos(request, name, bos_tokens):
    server = request.getfixturevalue(name)
    tokens = server.post("/tokenize", {"messages": user("hi")})["tokens"]
    assert tokens.count(BOS) == bos_tokens
    # Under a fresh salt, a full cache hit can only come from the same ids.
    server.post(COMPLETIONS, {"prompt": tokens, "max_tokens": 1, "cache_salt": "bos"})
    chat, response, message = (
        server.post(route, body_for(route, "hi", 1, cache_salt="bos"))["usage"]
        for route in (CHAT, RESPONSES, MESSAGES)
    )
    assert {
        (chat["prompt_tokens"], chat["prompt_tokens_details"]["cached_tokens"]),
        (response["input_tokens"], response["input_tokens_details"]["cached_tokens"]),
        (message["input_tokens"] + message["cache_read_input_tokens"], message["cache_read_input_tokens"]),
    } == {(len(tokens), len(tokens) - 1)}


@pytest.mark.parametrize("speculate", [False, True])
@pytest.mark.parametrize(
    ("script", "max_tokens", "text", "reason"),
    [
        ("go:a b END c d e go:", 5, "a b ", "stop"),
        ("go:a b END c d e go:", 3, "a b ", "stop"),
        ("go:a b END c d e go:", 2, "a b ", "length"),
        ("split:x END! z split:", 5, "x ", "stop"),
        ("split:x END! z split:", 2, "x EN", "length"),
    ],
)
def test_a_stop_wins_over_the_length(scripted, speculate, script, max_tokens, text, reason):
    body = body_for(COMPLETIONS, script * 3, max_tokens, stop="END", speculate=speculate)
    [choice], chunks = scripted.post(COMPLETIONS, body)["choices"], scripted.stream(COMPLETIONS, body)
    assert (choice["text"], choice["finish_reason"]) == (text, reason)
    assert (streamed_text(COMPLETIONS, chunks), chunks[-1]["choices"][0]["finish_reason"]) == (text, reason)


def test_a_stop_inside_an_accepted_draft(smol):
    reply = smol.post(
        COMPLETIONS, body_for(COMPLETIONS, " a b END c d e" * 10, 5, temperature=0, stop=" END")
    )
    assert (text_of(COMPLETIONS, reply), reply["choices"][0]["finish_reason"]) == (" a b", "stop")
    assert reply["speculation"]["accepted"] > 0


def test_drafts_are_cut_to_the_limit(smol):
    body = {"prompt": " red blue" * 10, "temperature": 0}
    words = text_of(COMPLETIONS, smol.post(COMPLETIONS, body | {"speculate": False})).split()
    replies = [smol.post(COMPLETIONS, body | {"max_tokens": limit}) for limit in range(1, 10)]
    for limit, reply in enumerate(replies, 1):
        assert text_of(COMPLETIONS, reply).split() == words[:limit]
        assert reply["usage"]["completion_tokens"] == limit
    assert any(reply["speculation"]["accepted"] for reply in replies)


@pytest.mark.parametrize("max_tokens", range(1, 11))
def test_characters_split_at_every_byte(scripted, max_tokens):
    wanted = "é漢🦊".encode()[:max_tokens]
    messages = [*user("hi"), {"role": "assistant", "content": "bytes:"}]
    body = {
        "prompt": "bytes:",
        "messages": messages,
        "continue_final_message": True,
        "max_tokens": max_tokens,
    }
    for route in (CHAT, COMPLETIONS, MESSAGES):
        assert text_of(route, scripted.post(route, body)) == wanted.decode(errors="replace")
        assert streamed_text(route, scripted.stream(route, body)) == wanted.decode(errors="replace")
    tokens = scripted.post(CHAT, body | {"logprobs": True})["choices"][0]["logprobs"]["content"]
    assert [token["bytes"] for token in tokens[: len(wanted)]] == [[byte] for byte in wanted]


def test_the_cache_reaches_the_last_shared_message(server):
    messages, shared = [], 0
    for turn in range(3):
        messages += user(f"Question {turn}, at some length.")
        body = {"messages": messages, "cache_salt": "turns"}
        reply = server.post(
            CHAT, body | {"max_tokens": 20, "chat_template_kwargs": {"enable_thinking": True}}
        )
        assert cached(reply) == shared
        shared = server.post("/tokenize", body)["count"]  # the template drops the reasoning that followed
        messages.append({"role": "assistant", "content": "<think>Hm.</think>An answer."})
        server.post(COMPLETIONS, {"prompt": f"{turn} is unrelated", "cache_salt": "turns"})


@pytest.mark.parametrize("route", ROUTES)
def test_no_prefix_crosses_a_salt(server, route):
    def hits(salt):
        before = server.metrics()["cached_prompt_tokens_total"]
        server.post(route, body_for(route, "A secret of some length.", 1, cache_salt=f"{route}{salt}"))
        return server.metrics()["cached_prompt_tokens_total"] - before

    assert [hits(salt) > 0 for salt in "abab"] == [False, False, True, True]


def test_no_guess_crosses_a_salt(smol):
    body = body_for(COMPLETIONS, "The capital of France", 4, temperature=0)
    first, other, again = (smol.post(COMPLETIONS, body | {"cache_salt": salt}) for salt in "aba")
    assert first["choices"] == other["choices"] == again["choices"]
    assert other["speculation"]["accepted"] == 0 < again["speculation"]["accepted"]
