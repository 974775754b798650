"""Finding an adapter and its base, and refusing by name what cannot be applied."""

import json
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest

from longstride import LLM, ModelError, OptionError, RequestError, SamplingParams
from longstride.loading.adapters import names_model, open_adapter
from longstride.loading.options import EngineOptions
from tests.checkpoints.gguf_files import convert
from tests.checkpoints.mock_hub import MODEL, mock_hub
from tests.support.adapters import CONFIG, PREFIX, WEIGHTS, edit_adapter, random_adapter
from tests.support.engine import load, plain
from tests.support.hybrids import QWEN35_EXPERTS
from tests.support.models import random_model
from tests.support.tokens import write_tokenizer

PARAMS = SamplingParams(max_tokens=6, seed=0, logprobs=1, ignore_eos=True)
HI = [{"role": "user", "content": "Hi"}]
QUERY = f"{PREFIX}model.layers.0.self_attn.q_proj"


def answer(model, **options):
    return plain(load(model, **options), "Hello", PARAMS)


@pytest.fixture
def adapter(tiny_folder, tmp_path):
    return random_adapter(tmp_path / "adapter", tiny_folder)


@pytest.fixture
def adapted(tiny_folder, adapter):
    expected = plain(load(tiny_folder, lora={"x": adapter}), "Hello", PARAMS, lora="x")
    assert expected != answer(tiny_folder)
    return expected


def test_an_adapter_without_a_name_is_always_applied(tiny_folder, adapter, adapted):
    swept = shutil.copytree(adapter, adapter.with_name("lr=1e-4"))
    for given in (adapter, str(adapter / WEIGHTS), [str(swept)]):
        assert answer(tiny_folder, lora=given) == adapted


def test_an_adapters_folder_loads_over_its_base_with_its_own_tokenizer(adapter, adapted):
    assert answer(adapter) == adapted
    write_tokenizer(adapter, template="{{ messages[0].content }}!")
    model = load(adapter)
    assert model.name == str(adapter)
    assert model.tokenizer.encode_chat(HI) == list(b"Hi!")


def test_a_template_of_its_own_is_used_without_a_name_and_warned_of_with_one(tiny_folder, adapter, caplog):
    write_tokenizer(adapter)
    usual = load(tiny_folder, lora={"x": adapter}).tokenizer.encode_chat(HI)
    assert not caplog.text
    write_tokenizer(adapter, template="{{ messages[0].content }}!")
    assert load(tiny_folder, lora=adapter).tokenizer.encode_chat(HI) == list(b"Hi!")
    assert not caplog.text
    assert load(tiny_folder, lora={"x": adapter}).tokenizer.encode_chat(HI) == usual
    assert "x comes with another chat template" in caplog.text


def test_a_base_may_be_named_from_the_adapters_folder(tiny_folder, tmp_path, adapted):
    shutil.copytree(tiny_folder, tmp_path / "base")
    assert (
        answer(random_adapter(tmp_path / "tuned", tiny_folder, base_model_name_or_path="./base")) == adapted
    )


def test_an_adapter_beside_weights_is_never_passed_over_in_silence(tiny_folder, adapter, adapted, caplog):
    both = shutil.copytree(
        adapter, shutil.copytree(tiny_folder, adapter.with_name("both")), dirs_exist_ok=True
    )
    assert answer(both) == adapted
    assert "Applying the adapter" in caplog.text
    shutil.copy(convert(shutil.copytree(tiny_folder, adapter.with_name("source"))), adapter)
    assert answer(adapter) != adapted
    assert "without the adapter beside it" in caplog.text


def test_an_adapter_on_the_hub_is_downloaded_once(tiny_folder, adapter, adapted, tmp_path, monkeypatch):
    random_adapter(adapter, tiny_folder, base_model_name_or_path=MODEL)
    with mock_hub(tmp_path / "cache", monkeypatch) as hub:
        hub.files = {path.name: path.read_bytes() for path in tiny_folder.iterdir()}
        files = {path.name: path.read_bytes() for path in adapter.iterdir()}
        dora = json.dumps(json.loads(files[CONFIG]) | {"use_dora": True}).encode()
        hub.others = {"owner/tuned": files | {"optimizer.pt": b"0"}, "owner/dora": files | {CONFIG: dora}}
        with pytest.raises(ModelError, match="use_dora"):
            load(MODEL, lora="owner/dora")
        assert hub.downloads == [f"owner/dora/{CONFIG}"]
        assert answer("owner/tuned") == adapted
        assert not any("optimizer" in name for name in hub.downloads)
        hub.user_agents.clear()
        assert answer(MODEL, lora="owner/tuned") == answer("owner/tuned") == adapted
        assert hub.user_agents == []
        random_adapter(adapter, tiny_folder, base_model_name_or_path="owner/tiny-instruct")
        with pytest.raises(ModelError, match=f"was made for owner/tiny-instruct, not for {MODEL}"):
            load(MODEL, lora=adapter)


@pytest.mark.parametrize(
    ("base", "model", "same"),
    [
        ("unsloth/qwen2.5-7b-instruct-unsloth-bnb-4bit", "Qwen/Qwen2.5-7B-Instruct-GPTQ-Int4", True),
        ("Qwen/Qwen3-1.7B", "bartowski/Qwen_Qwen3-1.7B-GGUF:Q4_K_M", True),
        ("meta-llama/Meta-Llama-3.1-8B-Instruct", "meta-llama/Llama-3.1-8B-Instruct", True),
        ("HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct", False),
        ("google/gemma-3-1b-it", "google/gemma-3-1b-pt", False),
        ("Qwen/Qwen2.5-7B", "Qwen/Qwen2-7B", False),
        ("/workspace/model", "Qwen/Qwen2-7B", None),
        ("Qwen/Qwen2-7B", "./models/q.gguf", None),
    ],
)
def test_names_on_the_hub_tell_a_base_from_its_kin(tiny_folder, tmp_path, base, model, same):
    adapter = random_adapter(tmp_path, tiny_folder, modules="lm_head", base_model_name_or_path=base)
    assert names_model(open_adapter(adapter, False), model) is same


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("use_dora", True),
        ("modules_to_save", ["lm_head"]),
        ("bias", "all"),
        ("lora_bias", True),
        ("trainable_token_indices", [0]),
        ("target_parameters", ["mlp.experts.down_proj"]),
        ("layer_replication", [[0, 2]]),
        ("alora_invocation_tokens", [5]),
        ("use_qalora", True),
        ("init_lora_weights", "pissa_niter_4"),
        ("a_setting_of_next_year", {"on": 1}),
        ("rank_pattern", {"(": 4}),
        ("target_modules", 3),
        ("lora_alpha", "16"),
    ],
)
def test_a_setting_that_is_not_honoured_is_refused_by_name(tiny_folder, tmp_path, key, value):
    with pytest.raises(ModelError, match=f"'{key}'"):
        load(tiny_folder, lora=random_adapter(tmp_path, tiny_folder, **{key: value}))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({f"{PREFIX}model.embed_tokens.lora_embedding_A": np.ones((6, 300))}, "lora_embedding_A"),
        ({f"{QUERY}.lora_B.weight": None}, "lacks the lora_B of 'model.layers.0.self_attn.q_proj'"),
        ({f"{QUERY}.lora_A.weight": np.ones((5, 64))}, "implies a matrix of rank 6"),
        ({f"{QUERY}.lora_A.weight": np.full((6, 64), np.nan)}, "holds NaN"),
        ({f"{QUERY}.base_layer.weight": np.ones((64, 64))}, "holds other base weights"),
    ],
)
def test_a_tensor_that_cannot_be_applied_is_refused_by_name(tiny_folder, adapter, change, words):
    edit_adapter(adapter, lambda own: {n: x.astype("f") for n, x in (own | change).items() if x is not None})
    with pytest.raises(ModelError, match=re.escape(words)):
        load(tiny_folder, lora=adapter)


@pytest.mark.parametrize(
    ("other", "words"),
    [({"hidden_size": 32}, "has shape"), ({"num_hidden_layers": 3}, "no linear layer 'model.layers.2")],
)
def test_an_adapter_of_another_model_is_refused_with_that_models_name(tiny_folder, tmp_path, other, words):
    adapter = random_adapter(
        tmp_path / "a", random_model(tmp_path / "b", **other), base_model_name_or_path="o/big"
    )
    with pytest.raises(ModelError, match=f"does not fit {tiny_folder}.*{words}.*made for o/big"):
        load(tiny_folder, lora=adapter)


def test_an_adapter_of_experts_is_refused(tmp_path):
    base = random_model(tmp_path / "base", **QWEN35_EXPERTS)
    adapter = edit_adapter(
        random_adapter(tmp_path / "adapter", base, modules=r".*shared_expert\.up_proj"),
        lambda own: {name.replace("shared_expert", "experts.0"): x for name, x in own.items()},
    )
    with pytest.raises(ModelError, match="changes experts"):
        load(base, lora=adapter)


def test_what_is_not_a_usable_adapter_says_why(tiny_folder, adapter, tmp_path):
    def refused(words, model=tiny_folder, **options):
        with pytest.raises((ModelError, OptionError), match=words):
            load(model, **options)

    refused("has no adapter_config.json", lora=tiny_folder)
    refused("not an adapter's folder", lora=str(tmp_path / "typo"))
    refused("is an adapter, and a whole model is needed", draft=adapter)
    refused("has an adapter of its own", adapter, lora=random_adapter(tmp_path / "b", tiny_folder, seed=1))
    refused("of type IA3", lora=random_adapter(tmp_path / "b", tiny_folder, peft_type="IA3"))
    refused("task SEQ_CLS", lora=random_adapter(tmp_path / "b", tiny_folder, task_type="SEQ_CLS"))
    refused(
        "no folder /gone/base.*--lora",
        random_adapter(adapter, tiny_folder, base_model_name_or_path="/gone/base"),
    )
    refused("does not name its base", random_adapter(adapter, tiny_folder, base_model_name_or_path=None))
    (adapter / WEIGHTS).rename(adapter / "adapter_model.bin")
    refused("only pickle weights", lora=adapter)


@pytest.mark.parametrize("lora", ["", 3, ["a=x", "a=y"], ["x", "y"], "a=", "=x", {"a b": "x"}, {1: "x"}])
def test_a_bad_option_is_refused_before_anything_is_opened(lora):
    with pytest.raises(OptionError, match="adapter"):
        EngineOptions(lora=lora)


def test_every_python_call_takes_an_adapters_name(tiny_folder, adapter, adapted):
    messages = [{"role": "user", "content": "Hello"}]
    with LLM(tiny_folder, lora={"x": adapter}, threads=1) as llm, LLM(adapter, threads=1) as whole:
        assert llm.adapters == ["x"]
        assert llm.complete("Hello", PARAMS, lora="x")[0].logprobs == adapted.logprobs
        assert list(llm.stream("Hello", PARAMS, lora="x"))[-1].completion.logprobs == adapted.logprobs
        assert llm.chat(messages, PARAMS, lora="x")[0].logprobs == whole.chat(messages, PARAMS)[0].logprobs
        rows = llm.generate([list(b"Hello")], sampling_params=replace(PARAMS, logprobs=None), lora="x")
        assert rows[0, 5:].tolist() == adapted.token_ids
        with pytest.raises(RequestError, match="no adapter 'y'. This model has 'x'"):  # noqa: RUF043
            llm.complete("Hello", lora="y")
