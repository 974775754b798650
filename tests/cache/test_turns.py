"""A template that drops old reasoning rewrites the last answer, so a later turn needs an earlier state."""

import pytest

from longstride import LLM, SamplingParams
from tests.support.engine import load, plain
from tests.support.hybrids import QWEN35
from tests.support.models import random_model
from tests.support.shared import shared_file
from tests.support.tokens import EOS, write_tokenizer

FORGETFUL = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\n' + message.content.split('</think>')[-1] + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{{ '<|im_start|>assistant\n<think>\n' }}"
)


@pytest.fixture(params=["own", "Qwen3.5"])
def folder(request, tmp_path):
    template = FORGETFUL
    if request.param != "own":
        template = shared_file("templates/Qwen3.5-4B.jinja").read_text()
    random_model(tmp_path, **QWEN35)
    write_tokenizer(tmp_path, words=["<think>", "</think>", "assistant"], template=template)
    return tmp_path


def test_each_turn_finds_the_last_shared_message_and_another_user_the_system_prompt(folder):
    reference, params = load(folder), SamplingParams(max_tokens=12, seed=0, ignore_eos=True, logprobs=0)
    system = {"role": "system", "content": "Answer as a surveyor would."}

    def message_ends(done):
        return [at + 1 for at, token in enumerate(done.prompt_token_ids) if token == EOS]

    with LLM(folder, threads=1) as llm:
        messages, shared = [system], 0
        for turn in range(3):
            messages.append({"role": "user", "content": f"How long is stride number {turn}?"})
            (done,) = llm.chat(messages, params)
            assert done.cached_tokens == shared
            assert done.logprobs == plain(reference, done.prompt_token_ids, params).logprobs
            assert done.prompt_token_ids.count(reference.tokenizer.token_id("<think>")) == 1
            shared = message_ends(done)[-1]
            messages.append({"role": "assistant", "content": "<think>\nPace it out.\n</think>\n\nA yard."})
            llm.chat([{"role": "user", "content": f"{turn}: something else altogether"}], params)
        (other,) = llm.chat([system, {"role": "user", "content": "Where is north?"}], params)
        assert other.cached_tokens == message_ends(other)[0]
