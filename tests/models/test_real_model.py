"""SmolLM2-135M-Instruct against transformers in float32, on English prose that a model wrote for this test.

Run with `-s` to see the figures.
"""

from pathlib import Path

import pytest
import torch
from gguf import GGMLQuantizationType, dequantize, quantize
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from longstride import LLM, SamplingParams, machine
from longstride.speculation.drafters.lookup import LookupDrafter
from tests.support.engine import Rig, all_logits, load, plain

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def tokenizer(smol_model):
    return PreTrainedTokenizerFast.from_pretrained(smol_model)


@pytest.fixture(scope="module")
def tokens(tokenizer):
    tokens = tokenizer.encode(Path(__file__).with_name("prose.txt").read_text())
    assert len(tokens) > 1000
    return tokens


@pytest.fixture(scope="module")
def oracle(smol_model):
    return AutoModelForCausalLM.from_pretrained(smol_model, dtype=torch.float32).requires_grad_(False)


@pytest.fixture(scope="module")
def expected(oracle, tokens):
    return oracle(torch.tensor([tokens]), use_cache=False).logits[0]


def our_logits(folder, weights, tokens):
    model = load(folder, weights=weights, threads=machine.usable_threads())
    return torch.from_numpy(all_logits(model, tokens, chunk=128))


def perplexity(logits, tokens):
    return torch.nn.functional.cross_entropy(logits[:-1], torch.tensor(tokens[1:])).exp().item()


def divergence(expected, logits):
    options = {"log_target": True, "reduction": "batchmean"}
    return torch.nn.functional.kl_div(logits.log_softmax(1), expected.log_softmax(1), **options).item()


@pytest.mark.parametrize(
    ("weights", "margin", "most_divergence"), [("bf16", 0.002, 1e-4), ("q8", 0.015, 0.02)]
)
def test_perplexity_is_close_to_float32(smol_model, tokens, expected, weights, margin, most_divergence):
    logits = our_logits(smol_model, weights, tokens)
    ours, theirs, kl = perplexity(logits, tokens), perplexity(expected, tokens), divergence(expected, logits)
    print(f"\n{weights}: perplexity {ours:.4f} against {theirs:.4f} on {len(tokens)} tokens, KL {kl:.2g}")
    assert ours == pytest.approx(theirs, rel=margin)
    assert kl < most_divergence


def test_q4_diverges_no_more_than_q4_0(smol_model, oracle, tokens, expected):
    """The reference keeps float32 activations, so it is a little better than llama.cpp's own."""
    rounded = {}
    for name, parameter in oracle.named_parameters():
        if parameter.ndim == 2:
            kind = GGMLQuantizationType.Q8_0 if "embed_tokens" in name else GGMLQuantizationType.Q4_0
            rounded[name] = torch.from_numpy(dequantize(quantize(parameter.numpy(), kind), kind))
    reference = torch.func.functional_call(oracle, rounded, torch.tensor([tokens]), {"use_cache": False})
    ours = divergence(expected, our_logits(smol_model, "q4", tokens))
    theirs = divergence(expected, reference.logits[0])
    print(f"\nq4: KL {ours:.4f} against {theirs:.4f} for Q4_0")
    assert ours <= theirs


def test_a_greedy_chat_matches_transformers(smol_model, oracle, tokenizer):
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_dict=False)
    with LLM(smol_model, weights="bf16") as llm:
        (result,) = llm.chat(QUESTION, SamplingParams(temperature=0, max_tokens=24))
    logits = oracle(torch.tensor([prompt + result.token_ids])).logits[0, len(prompt) - 1 : -1]
    assert result.prompt_token_ids == prompt
    assert result.token_ids == logits.argmax(1).tolist()
    assert result.text == tokenizer.decode(result.token_ids, skip_special_tokens=True)
    assert "Paris" in result.text


def test_lookup_shortens_a_copy_without_changing_it(smol_model, tokens):
    model = load(smol_model, threads=machine.usable_threads())
    prompt = tokens[:60] * 2 + tokens[:8]
    params = SamplingParams(temperature=0.5, seed=5, max_tokens=40, logprobs=3)
    sequence = Rig(model, LookupDrafter()).run(prompt, params)
    assert sequence.answer == plain(model, prompt, params)
    assert sequence.accepted > sequence.steps
