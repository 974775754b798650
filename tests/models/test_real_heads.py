"""Qwen3.5-0.8B and Gemma 4 E2B with their heads, on the released weights.

Each runs if it is in the Hugging Face cache. LONGSTRIDE_DOWNLOAD=1 fetches them, which is about 12 GB.
Run with `-s` to see the figures.
"""

import os

import pytest
import torch
from transformers import AutoModelForCausalLM

from longstride import LLM, SamplingParams, machine
from longstride.checkpoints import open_checkpoint
from longstride.checkpoints.hub_cache import cached_weights
from longstride.errors import ModelError
from longstride.speculation.drafters.mtp import MtpDrafter
from tests.support.engine import Rig, load
from tests.support.mtp import draft_chains
from tests.support.tokens import write_tokenizer
from tests.support.trained_heads import FAMILIES, counting, trained

QUESTION = "List the eight planets in order from the Sun, with one short sentence about each."
DRAFTS = 3
# Qwen3.5-0.8B is reported to give 2.74 tokens a step, and 1.80 with a norm of its head's input wrong.
MIN_TOKENS_A_STEP = 2.3


def folder_of(name):
    if folder := cached_weights(name, revision=None):
        return folder
    if os.environ.get("LONGSTRIDE_DOWNLOAD") != "1":
        pytest.skip(f"{name} is not in the Hugging Face cache. Set LONGSTRIDE_DOWNLOAD=1 to fetch it.")
    try:
        return open_checkpoint(name, progress=False).folder
    except ModelError as error:
        if error.__cause__ is None:  # a refusal of what was fetched, not a failure to fetch it
            raise
        pytest.skip(str(error))


def check(folder, options, question, words, monkeypatch):
    params = SamplingParams(temperature=0, max_tokens=96, logprobs=0, seed=0)
    messages, template = [{"role": "user", "content": question}], {"enable_thinking": False}

    def answer(**options):
        with LLM(folder, context=512, **options) as llm:
            return llm.chat(messages, params, chat_template_kwargs=template)[0]

    result, drafted = answer(drafters="none"), answer(drafters="mtp", **options)
    assert all(word in result.text for word in words), result.text
    assert (drafted.token_ids, drafted.logprobs) == (result.token_ids, result.logprobs)

    rate = tokens_a_step(folder, options, result, params, monkeypatch)
    agreement, error = compare_with_transformers(folder, result)
    print(
        f"\n{rate:.2f} tokens a step; transformers picks {agreement:.0%} of them, logprobs {error:.3f} apart"
    )
    assert rate > MIN_TOKENS_A_STEP
    assert agreement > 0.9
    assert error < 0.05


def tokens_a_step(folder, options, result, params, monkeypatch):
    """With a chain of fixed length, so that this machine's speed has no say."""
    draft_chains(monkeypatch)
    model = load(folder, context=512, threads=machine.usable_threads(), **options)
    sequence = Rig(model, MtpDrafter(model.head), draft_nodes=DRAFTS).run(result.prompt_token_ids, params)
    assert sequence.answer.token_ids == result.token_ids
    return len(result.token_ids) / sequence.steps


def compare_with_transformers(folder, result):
    """Ours is q8 and theirs bfloat16, since E2B in float32 takes 20 GB."""
    oracle = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).requires_grad_(False)
    tokens, answer = (
        torch.tensor([result.prompt_token_ids + result.token_ids]),
        torch.tensor(result.token_ids),
    )
    theirs = oracle(tokens, use_cache=False).logits[0, -len(answer) - 1 : -1].float().log_softmax(1)
    errors = theirs[range(len(answer)), answer] - torch.tensor([entry.logprob for entry in result.logprobs])
    return (theirs.argmax(1) == answer).float().mean().item(), errors.abs().mean().item()


@pytest.mark.parametrize(
    ("name", "assistant"),
    [("Qwen/Qwen3.5-0.8B", None), ("google/gemma-4-E2B-it", "google/gemma-4-E2B-it-assistant")],
)
def test_released_weights(name, assistant, monkeypatch):
    options = {"draft": folder_of(assistant)} if assistant else {}
    check(folder_of(name), options, QUESTION, ["Mercury", "Venus", "Earth"], monkeypatch)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_same_check_on_tiny_trained_weights(family, tmp_path, monkeypatch):
    """So that it still works on the day that the released ones are there."""
    folder, options = trained(family).save(tmp_path)
    write_tokenizer(folder, template="{{ messages[0].content }}")
    text = bytes(counting(b"ae", 30)).decode()
    check(folder, options, text[:8], [text[8:]], monkeypatch)
