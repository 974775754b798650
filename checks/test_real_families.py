"""Granite and SmolLM3 on their released weights: against transformers, converted by llama.cpp, and served.

They are about 7 GB to download. Run with `-s` to see the figures.
"""

import json
import sys
from functools import partial

import numpy as np
import pytest
import torch
from safetensors import safe_open
from scipy.special import log_softmax
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from checks.test_gguf import PROSE, run, source
from longstride import LLM, SamplingParams, machine
from longstride.checkpoints import open_checkpoint
from longstride.loading import pairing
from longstride.text import Tokenizer
from tests.server.calls import tool
from tests.server.harness import CHAT, Server, user
from tests.support.engine import all_logits, load

GRANITE = "ibm-granite/granite-4.0-350m"
MODELS = [GRANITE, "HuggingFaceTB/SmolLM3-3B"]
MESSAGES = [{"role": "user", "content": "What is the capital of France? Answer in one sentence."}]
NO_THINKING = {"enable_thinking": False}
MAX_DIVERGENCE = 0.02


@pytest.fixture(scope="module", params=MODELS, ids=["granite", "smollm3"])
def name(request):
    return request.param


@pytest.fixture(scope="module")
def folder(name):
    return open_checkpoint(name).folder


def answer(model, **options):
    params = SamplingParams(temperature=0, max_tokens=40, logprobs=0, seed=0)
    with LLM(model, context=1024, draft="none", **options) as llm:
        return llm.chat(MESSAGES, params, chat_template_kwargs=NO_THINKING)[0]


@pytest.fixture(scope="module")
def plain(folder):
    return answer(folder, drafters="none")


def test_it_answers_the_prompt_that_transformers_makes(folder, plain):
    expected = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        MESSAGES, add_generation_prompt=True, **NO_THINKING
    )
    assert list(plain.prompt_token_ids) == expected["input_ids"]
    assert "Paris" in plain.text and plain.finish_reason == "stop"


def oracle(folder):
    """The model in float32, which holds one module's weights at a time. SmolLM3's would take 12 GB."""
    config = AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    files = {key: path for path in folder.glob("*.safetensors") for key in safe_open(path, "pt").keys()}  # noqa: SIM118

    def read(key, module, _):
        module.weight = torch.nn.Parameter(safe_open(files[key], "pt").get_tensor(key).float())

    for name, module in model.named_modules():
        if hasattr(module, "weight"):
            is_tied = name == "lm_head" and config.tie_word_embeddings
            module.register_forward_pre_hook(
                partial(read, f"{'model.embed_tokens' if is_tied else name}.weight")
            )
            module.register_forward_hook(lambda module, *_: delattr(module, "weight"))
    return model


def test_logits_agree(name, folder):
    tokens = Tokenizer.from_folder(folder).encode(PROSE.read_text())[:128]
    ours = log_softmax(all_logits(load(folder, threads=machine.usable_threads()), tokens), axis=-1)
    with torch.no_grad():
        theirs = oracle(folder)(torch.tensor([tokens])).logits[0].log_softmax(-1).numpy()
    divergence = (np.exp(theirs) * (theirs - ours)).sum(axis=-1).mean()
    print(f"\n{name}: KL {divergence:.4f}, same top token {(ours.argmax(1) == theirs.argmax(1)).mean():.0%}")
    assert divergence < MAX_DIVERGENCE


def test_its_gguf_gives_the_same_answer(folder, plain, tmp_path):
    path, text = tmp_path / "model.gguf", PROSE.read_text() + " It's 12345 café\n\n\tdef f(): 你好"
    run(sys.executable, source() / "convert_hf_to_gguf.py", folder, "--outtype", "bf16", "--outfile", path)
    try:
        converted, tokens = answer(path), Tokenizer.from_checkpoint(open_checkpoint(path)).encode(text)
    finally:
        path.unlink()
    assert tokens == Tokenizer.from_folder(folder).encode(text)
    assert converted.prompt_token_ids == plain.prompt_token_ids
    assert (converted.token_ids, converted.logprobs) == (plain.token_ids, plain.logprobs)


def test_it_calls_a_tool_and_reads_its_result(folder):
    messages = user("What is the weather in Oslo?")
    with Server(folder, "--context", "1024", "--draft", "none", wait=False) as server:
        ask = partial(
            server.openai.with_options(timeout=600, max_retries=50).chat.completions.create,
            **{"model": "any", "tools": [tool(CHAT)], "temperature": 0, "max_tokens": 60},
            reasoning_effort="none",
        )
        called = ask(messages=messages).choices[0].message
        [call] = called.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": "Oslo"})
        result = {"role": "tool", "tool_call_id": call.id, "content": "17 degrees, with hail"}
        answered = ask(messages=[*messages, called.to_dict(), result]).choices[0].message
        print(f"\n{answered.content}")
        assert "17" in answered.content and "hail" in answered.content
        assert "generic" not in server.log


def test_granites_vocabulary_pairs_a_larger_model_with_it():
    token_id = Tokenizer.from_checkpoint(open_checkpoint(GRANITE)).token_id
    assert [pairing.sibling_for(token_id, size) for size in (1.6e9, 3.4e9)] == [None, GRANITE]
