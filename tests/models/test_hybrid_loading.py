"""Gemma and Qwen3.5 checkpoints as they are found: nested, with tensors to spare, or with bad settings."""

import json
import tracemalloc

import numpy as np
import pytest

from longstride import GenerationError, ModelError
from longstride.loading.options import EngineOptions
from longstride.loading.preparing import record_model
from tests.support.engine import all_logits, load, plain
from tests.support.hybrids import GEMMA3, GEMMA4_EXPERTS, GEMMA4_SHARED, HYBRIDS, QWEN35, QWEN35_EXPERTS
from tests.support.models import edit_tensors, random_model
from tests.support.tokens import EOS

TOKENS = list(range(0, 300, 15))


def logits_of(folder, **options):
    return all_logits(load(folder, **options), TOKENS).tobytes()


def change_config(folder, change):
    path = folder / "config.json"
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


def nest(folder, **outer):
    change_config(
        folder,
        lambda text: {"model_type": text["model_type"].removesuffix("_text"), "text_config": text} | outer,
    )


@pytest.mark.parametrize(
    ("body", "head"),
    [("model.language_model.", "lm_head."), ("language_model.model.", "language_model.lm_head.")],
    ids=["newer", "older"],
)
@pytest.mark.parametrize("name", HYBRIDS)
def test_a_multimodal_checkpoint_gives_its_text_model(tmp_path, name, body, head):
    expected = logits_of(random_model(tmp_path, **HYBRIDS[name]))
    others = (
        "model.vision_tower.norm.weight",
        "model.visual.pos",
        "audio_tower.lm_head.weight",
        "model.norm.weight",
    )

    def rename(tensors):
        renamed = {key.replace("model.", body, 1).replace("lm_head.", head): t for key, t in tensors.items()}
        return renamed | {key: np.zeros(3, np.int64) for key in others}

    edit_tensors(tmp_path, rename)
    nest(tmp_path, vision_config={"hidden_size": 3})
    assert logits_of(tmp_path) == expected


def test_stop_tokens_come_from_the_text_config_if_nothing_else_names_any(tmp_path):
    random_model(tmp_path, **QWEN35, eos_token_id=[7, 8], generation={"eos_token_id": None})
    nest(tmp_path)
    assert set(load(tmp_path).defaults.eos_tokens) == {7, 8, EOS}
    change_config(tmp_path, lambda config: config | {"eos_token_id": 9})
    assert set(load(tmp_path).defaults.eos_tokens) == {9, EOS}


def test_keys_and_values_stored_for_shared_layers_are_ignored(tmp_path):
    expected = logits_of(random_model(tmp_path, **GEMMA4_SHARED))
    stale = tuple(f"model.layers.{index}.self_attn.{part}_" for index in (2, 3) for part in "kv")
    edit_tensors(
        tmp_path, lambda tensors: {key: t for key, t in tensors.items() if not key.startswith(stale)}
    )
    assert logits_of(tmp_path) == expected


@pytest.mark.parametrize("weights", ["q8", "q4", "bf16"])
@pytest.mark.parametrize("config", [GEMMA4_EXPERTS, QWEN35_EXPERTS], ids=["gemma4", "qwen3.5"])
def test_experts_may_be_stored_fused_or_apart(tmp_path, config, weights):
    expected = logits_of(random_model(tmp_path, **config), weights=weights)

    def split(tensors):
        for name in [key.removesuffix(".gate_up_proj") for key in tensors if key.endswith(".gate_up_proj")]:
            gates, ups = np.split(tensors.pop(f"{name}.gate_up_proj"), 2, axis=1)
            for part, each in {"gate": gates, "up": ups, "down": tensors.pop(f"{name}.down_proj")}.items():
                tensors |= {f"{name}.{i}.{part}_proj.weight": matrix.copy() for i, matrix in enumerate(each)}
        return tensors

    edit_tensors(tmp_path, split)
    assert logits_of(tmp_path, weights=weights) == expected


def test_shared_layers_run_only_on_wanted_rows_and_take_no_cache(tmp_path):
    graph = record_model(random_model(tmp_path, **GEMMA4_SHARED), EngineOptions(), False).target.graph
    on_every_row = {
        tensor.name.removeprefix("model.").removesuffix(".weight")
        for op in graph.ops
        for weights in op.weights()
        for tensor in weights.tensors
        if not op.arguments[-1].buffer.narrowed and not tensor.name.startswith("model.layers.0.")
    }
    keys = {f"layers.1.self_attn.{part}_proj" for part in "qkv"}
    assert on_every_row == {"embed_tokens", "per_layer_model_projection", *keys}
    attention = [op.arguments[-1] for op in graph.ops if op.kind == "attend"]
    assert [out.buffer.narrowed for out in attention] == [False, True, True, True]
    assert len(graph.layout.layers) == 2


def test_the_per_layer_table_is_neither_packed_nor_copied(tmp_path):
    sizes = {"vocab_size": 4000, "vocab_size_per_layer_input": 4000, "hidden_size_per_layer_input": 256}
    folder, entries = random_model(tmp_path, **GEMMA4_SHARED | sizes), 4000 * 4 * 256
    tracemalloc.start()
    try:
        model = load(folder)
        all_logits(model, TOKENS)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < entries and model.program.weight_bytes < entries / 2


@pytest.mark.parametrize(
    ("config", "change", "message"),
    [
        (GEMMA3, {"attn_logit_softcapping": 50}, "'attn_logit_softcapping' is not supported"),
        (GEMMA3, {"use_bidirectional_attention": True}, "embedding model"),
        (GEMMA3, {"hidden_activation": "relu"}, "activation 'relu'"),
        (GEMMA3, {"layer_types": ["sliding_attention"]}, "for each of 2 layers"),
        (GEMMA3, {"query_pre_attn_scalar": 1e300}, "'query_pre_attn_scalar' must be"),
        (GEMMA3, {"rope_scaling": {"frequency_divisors": [1e-9] * 8}}, "'frequency_divisors'"),
        (GEMMA4_SHARED, {"num_kv_shared_layers": 3}, "some have no keys and values"),
        (GEMMA4_SHARED, {"num_kv_shared_layers": 9}, "some have no keys and values"),
        (GEMMA4_SHARED, {"vocab_size_per_layer_input": 200}, "must equal 'vocab_size'"),
        (GEMMA4_SHARED, {"hidden_size_per_layer_input": 0}, "for which its config has no place"),
        (GEMMA4_SHARED, {"use_double_wide_mlp": True}, r"layers.2.mlp.gate_proj.* implies \(192, 72\)"),
        (GEMMA4_SHARED, {"global_head_dim": 25}, "25, must be even"),
        (GEMMA4_SHARED, {"final_logit_softcapping": 1e-300}, "'final_logit_softcapping' must be"),
        (GEMMA4_SHARED, {"per_layer_config": {"1": {"head_dim": 24}}}, "different shapes"),
        (GEMMA4_SHARED, {"per_layer_config": {"0": {"sliding_window": 4}}}, "'sliding_window'"),
        (GEMMA4_EXPERTS, {"num_global_key_value_heads": 3}, "4 attention heads cannot share 3"),
        (GEMMA4_EXPERTS, {"top_k_experts": 6}, "only 5 to choose from"),
        (GEMMA4_EXPERTS, {"num_experts": None}, "'num_experts' is missing"),
        (QWEN35, {"layer_types": ["linear_attention"] * 3}, "no full_attention layer"),
        (QWEN35, {"layer_types": ["sliding_attention"] * 3}, "full_attention or linear_attention"),
        (QWEN35, {"linear_conv_kernel_dim": 9}, "up to 8 taps"),
        (QWEN35, {"linear_num_key_heads": 3}, "4 delta-net heads cannot share 3"),
        (QWEN35, {"partial_rotary_factor": 0.2}, "rotates 3 of a head's 16"),
        (QWEN35, {"partial_rotary_factor": 2}, "'partial_rotary_factor' is not supported"),
        (QWEN35_EXPERTS, {"num_experts_per_tok": 6}, "only 5 to choose from"),
    ],
    ids=lambda value: "".join(value) if isinstance(value, dict) and len(value) == 1 else "",
)
def test_a_bad_setting_is_named(tmp_path, config, change, message):
    change_config(random_model(tmp_path, **config), lambda config: config | change)
    with pytest.raises(ModelError, match=message):
        load(tmp_path)


@pytest.mark.parametrize("name", HYBRIDS)
def test_any_value_of_any_setting_runs_or_is_refused(tmp_path, name):
    path = random_model(tmp_path, **HYBRIDS[name]) / "config.json"
    config, refused = json.loads(path.read_text()), 0
    unset = ("rope_parameters", "per_layer_config", "partial_rotary_factor", "dtype", "text_config")
    for key in (*config, *unset):
        for value in (None, 0, 1, 2**31 - 1, 1e-300, 1e300, "x", {"1": 1}):
            path.write_text(json.dumps(config | {key: value}))
            try:
                model = load(tmp_path, drafters="none")
            except ModelError:
                refused += 1
            else:
                assert np.isfinite(all_logits(model, [1, 2])).all(), (key, value)
    assert refused > 4 * len(config)


@pytest.mark.parametrize(
    "tensor", ["linear_attn.A_log", "linear_attn.conv1d.weight", "mlp.experts.down_proj"]
)
def test_a_damaged_tensor_is_named(tmp_path, tensor):
    name = f"model.layers.0.{tensor}"
    edit_tensors(random_model(tmp_path, **QWEN35_EXPERTS), lambda found: found | {name: found[name] * np.nan})
    with pytest.raises(ModelError, match=f"{name}.* damaged"):
        load(tmp_path)


def test_damage_in_the_per_layer_table_fails_only_the_requests_that_meet_it(tmp_path):
    def spoil(tensors):
        tensors["model.embed_tokens_per_layer.weight"][7] = np.nan
        return tensors

    edit_tensors(random_model(tmp_path, **GEMMA4_SHARED), spoil)
    model = load(tmp_path)
    with pytest.raises(GenerationError, match="NaN"):
        plain(model, [1, 7], max_tokens=1)
    assert plain(model, [1, 8], max_tokens=1).token_ids
