"""Chat and text completions, through the openai package. The Python API is the oracle."""

import openai
import pytest

from longstride import LLM, SamplingParams
from tests.server.harness import CHAT, COMPLETIONS, user
from tests.support.tokens import BOS, EOS


@pytest.fixture(scope="module")
def llm(model_folder):
    with LLM(model_folder, threads=1, drafters="none") as model:
        yield model


def chat(server, messages, **options):
    return server.openai.chat.completions.create(model="any", messages=messages, **options)


def complete(server, prompt, **options):
    return server.openai.completions.create(model="any", prompt=prompt, **options)


@pytest.mark.parametrize(
    "option",
    [
        {"temperature": 0.4},
        {"top_p": 0.3},
        {"top_k": 3},
        {"min_p": 0.4},
        {"repetition_penalty": 5.0},
        {"frequency_penalty": -2.0},
        {"presence_penalty": -2.0},
        {"logit_bias": {65: 4.0}},
        {"stop_token_ids": list(range(64))},
        {"stop": ["\ufffd"]},
        {"seed": 6},
    ],
    ids=lambda option: next(iter(option)),
)
def test_each_sampling_field_acts_as_in_python(server, llm, option):
    base = {"seed": 5, "max_tokens": 40}
    plain, wanted = llm.chat([user("hi")] * 2, [SamplingParams(**base), SamplingParams(**base | option)])
    assert wanted.text != plain.text
    assert chat(server, user("hi"), extra_body=base | option).choices[0].message.content == wanted.text
    raw = complete(server, wanted.prompt_token_ids, extra_body=base | option)
    assert raw.choices[0].text == wanted.text


def test_top_k_of_zero_or_minus_one_is_off(server):
    extras = ({}, {"top_k": 0}, {"top_k": -1})
    assert len({complete(server, "hi", seed=1, extra_body=extra).choices[0].text for extra in extras}) == 1


def test_min_tokens_and_ignore_eos(server):
    def length(**extra):
        reply = chat(server, user("hi"), max_tokens=9, logit_bias={str(EOS): 100}, extra_body=extra)
        return reply.usage.completion_tokens, reply.choices[0].finish_reason

    assert length() == (1, "stop")
    assert length(min_tokens=4) == (5, "stop")
    assert length(ignore_eos=True) == (9, "length")


def test_samples_with_logprobs_and_usage(server, llm):
    wanted = llm.chat(user("hi"), SamplingParams(seed=2, n=3, max_tokens=12, logprobs=2))
    reply = chat(
        server, user("hi"), seed=2, n=3, max_completion_tokens=12, max_tokens=1, logprobs=True, top_logprobs=2
    )
    assert [choice.index for choice in reply.choices] == [0, 1, 2]
    for choice, result in zip(reply.choices, wanted, strict=True):
        assert (choice.message.content, choice.finish_reason) == (result.text, result.finish_reason)
        assert [
            (t.token, t.logprob, [o.logprob for o in t.top_logprobs]) for t in choice.logprobs.content
        ] == [(t.text, t.logprob, [o.logprob for o in t.top]) for t in result.logprobs]
    assert reply.usage.prompt_tokens == len(wanted[0].prompt_token_ids)
    assert reply.usage.completion_tokens == sum(len(result.token_ids) for result in wanted)


def test_the_clients_stream_helper_rebuilds_the_reply(server):
    options = {"seed": 2, "n": 2, "max_tokens": 20, "logprobs": True, "top_logprobs": 2}
    whole = chat(server, user("hi"), **options)
    with server.openai.chat.completions.stream(
        model="any", messages=user("hi"), stream_options={"include_usage": True}, **options
    ) as stream:
        stream.until_done()
        rebuilt = stream.current_completion_snapshot
    assert [(c.message.role, c.message.content, c.logprobs, c.finish_reason) for c in rebuilt.choices] == [
        (c.message.role, c.message.content, c.logprobs, c.finish_reason) for c in whole.choices
    ]
    assert rebuilt.usage.total_tokens == whole.usage.total_tokens


@pytest.mark.parametrize("include_usage", [False, True])
def test_only_the_last_chunk_has_usage_and_speculation(server, include_usage):
    options = {"n": 2, "max_tokens": 5, "stream_options": {"include_usage": include_usage}}
    *rest, last = chat(server, user("hi"), stream=True, **options)
    assert not any(chunk.usage or "speculation" in chunk.model_extra for chunk in rest)
    assert last.speculation.keys() == {"steps", "drafted", "accepted"}
    assert (last.usage is not None, last.choices == []) == (include_usage, include_usage)
    assert server.send(CHAT, {"messages": user("hi"), "stream": True, **options}).text.endswith("[DONE]\n\n")


def test_an_unseeded_reply_reports_its_seed(server):
    first = complete(server, "hi")
    assert complete(server, "hi", seed=first.seed).choices == first.choices


def test_parts_and_the_developer_role(server, llm):
    parts = [{"type": "text", "text": "one "}, {"type": "text", "text": "two"}]
    reply = chat(server, [{"role": "developer", "content": parts}, *user(parts)], seed=1, max_tokens=20)
    messages = [{"role": "system", "content": "one two"}, *user("one two")]
    assert (
        reply.choices[0].message.content == llm.chat(messages, SamplingParams(seed=1, max_tokens=20))[0].text
    )


@pytest.mark.parametrize(
    ("fields", "ending"),
    [
        ({"chat_template_kwargs": {"enable_thinking": True}}, "assistant\n<think>"),
        ({"reasoning_effort": "none"}, "<think></think>"),
        ({"add_generation_prompt": False}, "hi<|im_end|>\n"),
        (
            {
                "messages": [*user("hi"), {"role": "assistant", "content": "So"}],
                "continue_final_message": True,
            },
            "hi<|im_end|>\n<|im_start|>assistant\nSo",
        ),
    ],
)
def test_fields_that_shape_the_prompt(server, fields, ending):
    body = {"messages": user("hi")} | fields
    tokens = server.post("/tokenize", body)["tokens"]
    assert server.post("/detokenize", {"tokens": tokens})["prompt"].endswith(ending)
    reply = server.post(CHAT, body | {"seed": 1, "max_tokens": 16})
    assert reply["choices"][0]["message"]["content"] == complete(server, tokens, seed=1).choices[0].text


def test_batched_text_and_token_prompts(server, llm):
    wanted = llm.complete(["ab", "cde"], SamplingParams(seed=3, n=2, max_tokens=16))
    for prompts in (["ab", "cde"], [[BOS, *b"ab"], [BOS, *b"cde"]]):
        reply = complete(server, prompts, seed=3, n=2)
        assert [choice.text for choice in reply.choices] == [result.text for result in wanted]
        assert reply.usage.prompt_tokens == 7


@pytest.mark.parametrize("max_tokens", [0, 6])
def test_echo_gives_prompt_logprobs(server, llm, max_tokens):
    params = SamplingParams(seed=1, max_tokens=max_tokens, logprobs=2, prompt_logprobs=2)
    [wanted] = llm.complete("aéb", params)
    scored = wanted.prompt_logprobs[1:] + wanted.logprobs
    options = {"seed": 1, "max_tokens": max_tokens, "logprobs": 2, "echo": True}
    [choice] = complete(server, "aéb", **options).choices
    assert choice.text == "aéb" + wanted.text
    assert choice.logprobs.tokens[:5] == ["<s>", "a", r"\xc3", r"\xa9", "b"]
    assert choice.logprobs.text_offset[:6] == [0, 0, 1, 2, 2, 3][: 5 + max_tokens]
    assert choice.logprobs.token_logprobs == [None, *(token.logprob for token in scored)]
    assert choice.logprobs.top_logprobs == [None, *({o.text: o.logprob for o in (*t.top, t)} for t in scored)]

    deltas = [chunk.choices[0] for chunk in complete(server, "aéb", stream=True, **options)]
    assert "".join(delta.text for delta in deltas) == choice.text
    for name, values in choice.logprobs:
        assert [value for d in deltas if d.logprobs for value in getattr(d.logprobs, name)] == values


def test_a_prompt_that_fills_the_context_can_be_scored(server):
    [choice] = complete(server, [65] * 512, max_tokens=0, echo=True, logprobs=0).choices
    assert (choice.text, len(choice.logprobs.token_logprobs)) == ("A" * 512, 512)


def test_harmless_fields_are_ignored(server):
    body = {"messages": user("hi"), "seed": 1, "max_tokens": 8}
    harmless = {"user": "u", "store": True, "tools": [], "tool_choice": "auto", "stop": None, "n": None}
    harmless |= {"response_format": {"type": "text"}, "service_tier": "auto", "made_up": {"a": [1]}}
    assert server.post(CHAT, body | harmless)["choices"] == server.post(CHAT, body)["choices"]


def test_models(server, model_folder):
    [card] = server.openai.models.list()
    assert (card.id, card.max_model_len) == (str(model_folder), 512)
    assert server.openai.models.retrieve(card.id) == card
    assert [model.id for model in server.anthropic.models.list()] == [card.id]
    assert server.post(COMPLETIONS, {"model": "another", "prompt": "hi"})["model"] == card.id
    with pytest.raises(openai.NotFoundError):
        server.openai.models.retrieve("another")


def test_tokenize_and_detokenize(server):
    assert server.post("/tokenize", {"prompt": "hi"}) == {
        "count": 3,
        "max_model_len": 512,
        "tokens": [BOS, *b"hi"],
    }
    tokens = server.post("/tokenize", {"prompt": "é漢🦊", "add_special_tokens": False})["tokens"]
    assert server.post("/detokenize", {"tokens": tokens}) == {"prompt": "é漢🦊"}
