"""Requests for different adapters share a batch and its drafters, and never a cached state."""

import random
import shutil
from collections import Counter

import pytest

from longstride import LLM, SamplingParams
from longstride.cluster.affinity import marks_of
from longstride.loading.options import EngineOptions
from longstride.loading.preparing import record_model
from longstride.speculation.drafters.mtp import MtpDrafter
from tests.engine.test_guarantee import (
    ARCHITECTURES,
    HARD_PATHS,
    ISAS,
    random_workload,
    run_in_random_conditions,
)
from tests.support.adapters import random_adapter
from tests.support.engine import CheckEverything, Rig, load, plain
from tests.support.hybrids import GEMMA3, QWEN35
from tests.support.models import random_model
from tests.support.queries import query
from tests.support.trained_heads import FAMILIES, counting, trained

TEXT = random.Random(0).choices(range(256), k=110)
PARAMS = SamplingParams(max_tokens=8, ignore_eos=True, seed=1, logprobs=2)
KINDS = {"plain": {}, "windows": GEMMA3 | {"sliding_window": 40}, "recurrent": QWEN35}


def two_adapters(folder, base):
    return {
        "wide": random_adapter(
            folder / "wide", base, seed=1, modules=r"lm_head|model\.(?!embed|.*\.experts).*"
        ),
        "thin": random_adapter(folder / "thin", base, seed=2, modules=r".*\.(v|down)_proj", r=17),
    }


@pytest.mark.parametrize(
    ("architecture", "weights"),
    [
        ("llama", "q4"),
        ("qwen2, odd sizes", "bf16"),
        ("gemma4, shared layers", "q8"),
        ("qwen3.5, experts", "q8"),
    ],
)
def test_nothing_changes_the_answer_of_an_adapter_or_of_its_base(tmp_path, architecture, weights):
    rng, seen = random.Random(f"adapters {architecture}"), Counter()
    base = random_model(tmp_path / "base", **ARCHITECTURES[architecture])
    adapters = two_adapters(tmp_path, base)
    # Each answer to compare with is from a model that has never met another adapter.
    alone = {name: load(base, weights=weights, lora=adapters.get(name)) for name in (None, *adapters)}
    for _ in range(4):
        workload, names = [], []
        for prompt, params, sample, _ in random_workload(rng, alone[None]):
            for name in rng.sample(list(alone), rng.randint(1, 2)):
                workload.append((prompt, params, sample, plain(alone[name], prompt, params, sample=sample)))
                names.append(name)
        for turn, spare_pages in enumerate(rng.sample([0, 2, 100], 3)):
            options = {"isa": ISAS[turn % len(ISAS)], "threads": rng.randint(1, 2), "weights": weights}
            model = load(base, lora=adapters, **options)
            seen += run_in_random_conditions(rng, model, workload, spare_pages, names)
        if set(seen) >= HARD_PATHS:
            break
    assert set(seen) == {*HARD_PATHS, "adapters share a pass"}


@pytest.mark.parametrize("kind", KINDS)
def test_a_prefix_is_cached_under_its_adapters_content(tmp_path, kind):
    base = random_model(tmp_path / "base", **KINDS[kind])
    adapters = two_adapters(tmp_path, base)
    adapters["copy"] = shutil.copytree(adapters["wide"], tmp_path / "copy")
    adapters["louder"] = random_adapter(
        tmp_path / "louder", base, seed=2, modules=r".*\.(v|down)_proj", r=17, lora_alpha=10
    )
    rig = Rig(load(base, lora=adapters))
    first = {name: rig.run(TEXT, PARAMS, lora=name) for name in (None, "wide", "thin", "louder")}
    assert [one.completion.cached_tokens for one in first.values()] == [0] * 4
    assert len({one.logits[0] for one in first.values()}) == 4
    for name, same in ((None, None), ("thin", "thin"), ("copy", "wide")):
        again = rig.run(TEXT, PARAMS, lora=name)
        assert (again.completion.cached_tokens, again.answer) == (len(TEXT) - 1, first[same].answer)


@pytest.mark.parametrize("kind", ["plain", "recurrent"])
def test_the_disk_cache_follows_the_content_when_a_name_moves(tmp_path, kind):
    base = random_model(tmp_path / "base", **KINDS[kind])
    wide, thin = two_adapters(tmp_path, base).values()

    def answers(adapters, *names):
        with LLM(base, lora=adapters, disk_cache=tmp_path / "disk", threads=1, drafters="none") as llm:
            return [llm.complete(TEXT, PARAMS, lora=name)[0] for name in names]

    (before,) = answers({"a": wide}, "a")
    replaced, own, renamed = answers({"a": thin, "b": wide}, "a", None, "b")
    assert (replaced.cached_tokens, own.cached_tokens) == (0, 0)
    assert renamed.cached_tokens >= 96
    assert renamed.logprobs == before.logprobs != replaced.logprobs


def test_replicas_are_drawn_to_a_prompt_only_under_its_adapter():
    marks = [set(marks_of(query([TEXT], PARAMS), digest)) for digest in (None, "0a", "0b")]
    assert len(set.union(*marks)) == 3 * len(marks[0]) > 0


@pytest.mark.parametrize("family", FAMILIES)
def test_a_head_drafts_for_an_adapter(tmp_path, family):
    base, options = trained(family).save(tmp_path)
    adapter = random_adapter(tmp_path / "adapter", base, modules=r"model\..*\.down_proj", lora_alpha=0.3)
    model, prompt = load(base, lora={"x": adapter}, **options | {"drafters": "mtp"}), counting(b"ha", 45)
    params = SamplingParams(temperature=0, max_tokens=20, seed=0, logprobs=1)
    expected = {name: plain(model, prompt, params, lora=name) for name in ("x", None)}
    rig = Rig(model, MtpDrafter(model.head))
    sequences = {name: rig.add(prompt, params, lora=name) for name in expected}
    rig.finish()
    assert expected["x"] != expected[None]
    assert {name: one.answer for name, one in sequences.items()} == expected
    assert sequences["x"].accepted > 5


def test_a_draft_model_drafts_for_an_adapter(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("longstride.loading.load.Planner", CheckEverything)
    adapter = random_adapter(tmp_path, tiny_folder, lora_alpha=0.5)
    params = SamplingParams(temperature=0, max_tokens=30, seed=0, logprobs=1, ignore_eos=True)
    with LLM(tiny_folder, lora={"x": adapter}, draft=tiny_folder, drafters="model", threads=1) as llm:
        (result,) = llm.complete(TEXT, params, lora="x")
    assert result.logprobs == plain(load(tiny_folder, lora=adapter), TEXT, params).logprobs
    assert result.speculation.accepted > 5


def test_each_distinct_adapter_counts_in_the_memory_budget(tiny_folder, tmp_path):
    adapter = random_adapter(tmp_path / "a", tiny_folder, modules=r".*\.o_proj", r=8)

    def weight_bytes(lora):
        options = EngineOptions(lora=lora)
        return record_model(tiny_folder, options, False).footprint(options).weight_bytes

    twice = {"a": adapter, "b": shutil.copytree(adapter, tmp_path / "b")}
    assert weight_bytes(twice) - weight_bytes(None) == 2 * (8 * 64 + 64 * 8) * 2  # two layers, in f16
