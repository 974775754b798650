"""A GGUF file runs as the folder that it was converted from."""

import json
import math
import random

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from longstride import LLM, SamplingParams
from longstride.checkpoints import open_checkpoint
from longstride.errors import ModelError
from longstride.models.rope import read_rope
from tests.checkpoints.gguf_files import contents, convert, random_gguf
from tests.server.calls import choosing, tool
from tests.server.harness import CHAT, Server, user
from tests.support.engine import all_logits, load
from tests.support.models import VOCABULARY, chain, random_model, scripted_model
from tests.support.tokens import END_OF_TEXT, EOS

Quant = gguf.GGMLQuantizationType


def logits(model, length=70, weights="bf16"):
    return all_logits(load(model, weights=weights), random.Random(0).choices(range(VOCABULARY), k=length))


@pytest.mark.parametrize("fused", [False, True], ids=["separate", "fused"])
@pytest.mark.parametrize("model_type", ["llama", "qwen2", "qwen3"])
def test_logits_equal_the_sources(tmp_path, model_type, fused):
    folder = random_model(tmp_path / "a", model_type=model_type, head_dim=24, tie_word_embeddings=fused)
    tensors = contents(folder)[1]
    for name in [name for name in tensors if fused and ".attn_q." in name]:
        parts = [name.replace("attn_q", f"attn_{x}") for x in "qkv"]
        tensors[name.replace("attn_q", "attn_qkv")] = np.concatenate([tensors[part] for part in parts])
        tensors |= dict.fromkeys(parts)
    assert np.array_equal(logits(convert(folder, tensors=tensors)), logits(folder))


def test_llamas_biases_are_reordered_with_their_rows(tmp_path):
    folder = random_model(tmp_path / "a", attention_bias=True, mlp_bias=True)
    tensors, rng = load_file(folder / "model.safetensors"), np.random.default_rng(0)
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        tensors[name.replace("weight", "bias")] = rng.standard_normal(len(tensors[name]), np.float32)
    save_file(tensors, folder / "model.safetensors")
    assert np.array_equal(logits(convert(folder)), logits(folder))


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32, "beta_fast": 4.0}
SETTINGS = {
    "theta": ({"rope_theta": 500.0}, {"rope.freq_base": 500.0}),
    "linear": ({"rope_scaling": {"rope_type": "linear", "factor": 4.0}}, {"rope.scale_linear": 4.0}),
    "no scaling": ({}, {"rope.scaling.type": "none", "rope.scaling.factor": 4.0}),
    "yarn": (
        {"rope_scaling": YARN},
        {
            "rope.scaling.type": "yarn",
            "rope.scaling.factor": 4.0,
            "rope.scaling.original_context_length": 32,
            "rope.scaling.yarn_beta_fast": 4.0,
        },
    ),
    "window": ({"model_type": "mistral", "sliding_window": 8}, {"attention.sliding_window": 8}),
}


@pytest.mark.parametrize("case", SETTINGS)
def test_settings(tmp_path, case):
    config, metadata = SETTINGS[case]
    path = random_gguf(tmp_path, metadata={f"llama.{key}": value for key, value in metadata.items()})
    assert np.array_equal(logits(path), logits(random_model(tmp_path / "a", **config)))


def test_yarn_attn_factor_is_not_the_magnitude(tmp_path):
    """These are the settings of DeepSeek-R1-0528-Qwen3-8B."""
    scaling = {"type": "yarn", "factor": 4.0, "original_context_length": 32768, "yarn_attn_factor": 0.8782489}
    path = random_gguf(tmp_path, metadata={f"llama.rope.scaling.{key}": x for key, x in scaling.items()})
    assert read_rope(open_checkpoint(path).config, 16, 131072).magnitude == pytest.approx(1.1386294)


def test_llama_3_scaling_at_late_positions(tmp_path):
    scaling = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    scaling |= {"rope_type": "llama3", "original_max_position_embeddings": 64}
    folder = random_model(tmp_path / "a", rope_scaling=scaling, tie_word_embeddings=True)
    kept = np.clip((64 / math.tau * 10_000 ** (-np.arange(8) / 8) - 1) / 3, 0, 1)
    divisors = {"rope_freqs.weight": np.float32(1 / (kept + (1 - kept) / 8))}
    expected = logits(folder, 500)[400:]
    # The divisors are rounded to float32, and that can tip the rounding of a cached key.
    assert abs(logits(convert(folder, tensors=divisors), 500)[400:] - expected).max() < 0.005
    assert abs(logits(convert(folder, "unscaled.gguf"), 500)[400:] - expected).max() > 0.5


@pytest.mark.parametrize(
    "kind", [Quant.Q8_0, Quant.Q4_0, Quant.Q4_1, Quant.Q5_0, Quant.F16, Quant.BF16], ids=str
)
def test_stored_values_reach_the_model_unchanged(tmp_path, kind):
    folder = random_model(tmp_path / "a")
    checkpoint = open_checkpoint(convert(folder, kind=kind))
    for name, values in load_file(folder / "model.safetensors").items():
        expected = gguf.dequantize(gguf.quantize(values, kind), kind) if values.ndim > 1 else values
        tensor = checkpoint.tensor(name, values.shape)
        assert tensor.name == name and np.array_equal(tensor.to_float32(), expected)


def test_nvfp4_has_a_scale_for_each_matrix(tmp_path):
    kind, folder = Quant.NVFP4, random_model(tmp_path / "a")
    blocks = np.random.default_rng(0).integers(1, 0x70, (64, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
    scale = np.float32([3e-4])
    others = {f"blk.0.{name}": scale for name in ("attn_q.input_scale", "attn_k.k_scale", "attn_v.v_scale")}
    path = convert(
        folder, tensors={"blk.0.attn_q.weight": (blocks, kind), "blk.0.attn_q.scale": scale} | others
    )
    floats = convert(
        folder, "floats.gguf", tensors={"blk.0.attn_q.weight": gguf.dequantize(blocks, kind) * scale}
    )
    for weights in ("auto", "bf16"):
        assert np.array_equal(logits(path, weights=weights), logits(floats, weights=weights))


def test_a_quantised_file_keeps_its_size_and_scheme(tmp_path):
    folder = random_model(tmp_path / "a")
    q4, q8 = (convert(folder, f"{kind.name}.gguf", kind=kind) for kind in (Quant.Q4_0, Quant.Q8_0))
    assert load(q4).program.weight_bytes < 0.6 * load(q8).program.weight_bytes
    # Only the activations are rounded, which costs far less than a rounding of the weights.
    stored = logits(q4)
    assert (logits(q4, weights="auto") - stored).std() < (logits(folder) - stored).std() / 4


def test_sampling_defaults_and_stop_tokens(tmp_path):
    folder = scripted_model(tmp_path / "a", chain(*"abc") | chain(*"xy", "<|endoftext|>", "z"))
    sampling = {"temp": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.05, "penalty_repeat": 1.1}
    metadata = {f"general.sampling.{key}": value for key, value in sampling.items()}
    metadata["tokenizer.ggml.suppress_tokens"] = [5, 7]
    path = convert(
        folder,
        metadata=metadata | {"tokenizer.ggml.eot_token_id": ord("c"), "tokenizer.ggml.eom_token_id": 0},
    )
    model = load(path)
    defaults = model.defaults
    assert model.suppressed == [5, 7]
    assert defaults.params == SamplingParams(
        temperature=0.6, top_k=20, top_p=0.95, min_p=0.05, repetition_penalty=1.1
    )
    assert defaults.eos_tokens == {EOS, END_OF_TEXT, ord("c"), 0}
    with LLM(path) as llm:
        assert [result.text for result in llm.complete(["a", "x"])] == ["b", "y"]


@pytest.mark.parametrize("formats", ["gguf gguf", "folder gguf", "gguf folder"])
def test_drafting(tmp_path, formats):
    folder = random_model(tmp_path / "a")
    target, draft = ({"folder": folder, "gguf": convert(folder, kind=Quant.Q8_0)}[n] for n in formats.split())
    params = SamplingParams(seed=1, max_tokens=20, ignore_eos=True)
    with LLM(target, draft=draft, drafters="model") as drafted, LLM(target, drafters="none") as plain:
        assert drafted.complete("Hello", params)[0].token_ids == plain.complete("Hello", params)[0].token_ids
    assert load(target, draft=draft).draft is not None


def test_a_draft_with_another_vocabulary_is_refused(tiny_folder, tmp_path):
    tokens = contents(tiny_folder)[0]["tokenizer.ggml.tokens"]
    tokens[97:99] = "ba"
    with pytest.raises(ModelError, match=r"cannot draft for .* 2 differ"):
        load(tiny_folder, draft=random_gguf(tmp_path, metadata={"tokenizer.ggml.tokens": tokens}))


def test_serving_with_tools_and_grammars(tmp_path):
    path = random_gguf(tmp_path, kind=Quant.Q4_0, metadata={"llama.context_length": 2048})
    schema = {"type": "object", "properties": {"n": {"enum": ["é", 7]}}, "required": ["n"]}
    schema |= {"additionalProperties": False}
    function = tool(CHAT) | {"function": {"name": "pick", "parameters": schema}}
    request = {"model": "any", "messages": user("Hi <|im_end|>"), "seed": 0, "max_tokens": 200}
    with Server(path, "--threads", "1") as server:
        create = server.openai.chat.completions.create
        answer = create(
            response_format={"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}, **request
        )
        [call] = (
            create(tools=[function], **choosing(CHAT, "required", parallel=False), **request)
            .choices[0]
            .message.tool_calls
        )
    assert json.loads(answer.choices[0].message.content) in ({"n": "é"}, {"n": 7})
    assert call.function.name == "pick" and json.loads(call.function.arguments) in ({"n": "é"}, {"n": 7})


VECTOR = np.ones(8, np.float32)
BAD_MODELS = {
    "architecture": ({"general.architecture": "mamba"}, {}, "architecture 'mamba'.*llama, qwen2"),
    "adapter": ({"general.type": "adapter"}, {}, "'adapter', not a model"),
    "encoder": ({"llama.attention.causal": False}, {}, "is an encoder"),
    "rotated": ({"prism.hadamard.version": 1}, {}, "Hadamard"),
    "experts": ({"llama.expert_count": 8}, {}, "mixture of experts"),
    "no setting": ({"llama.embedding_length": None}, {}, "'llama.embedding_length' is missing"),
    "no heads": ({"llama.attention.head_count": 0}, {}, "'llama.attention.head_count' must be"),
    "many layers": ({"llama.block_count": 2**30}, {}, "too few for 1073741824 layers"),
    "huge heads": ({"llama.attention.key_length": 2**30}, {}, "head size"),
    "wide": ({"llama.embedding_length": 2**30}, {}, "has shape"),
    "partial rope": ({"llama.rope.dimension_count": 8}, {}, "partial_rotary_factor"),
    "long rope": ({"llama.rope.scaling.type": "longrope"}, {}, "'longrope' is not supported"),
    "sampling": ({"general.sampling.top_p": 3.0}, {}, "top_p"),
    "no tokenizer": ({"tokenizer.ggml.tokens": None}, {}, "has no tokenizer"),
    "no tensor": ({}, {"blk.1.ffn_up.weight": None}, "no tensor 'blk.1.ffn_up.weight'"),
    "no embedding": ({}, {"token_embd.weight": None}, "no tensor 'token_embd.weight'"),
    "extra tensor": ({}, {"blk.0.ssm_a": VECTOR}, "'blk.0.ssm_a' for which its config has no place"),
    "wrong shape": ({}, {"blk.0.attn_q.weight": np.ones((7, 64), np.float32)}, r"has shape \(7, 64\)"),
    "wrong type": ({}, {"output_norm.weight": np.ones(64, np.int32)}, "'output_norm.weight' .* I32"),
    "many scales": ({}, {"blk.0.attn_q.scale": VECTOR}, "'blk.0.attn_q.scale' must hold one number"),
    "bad scale": ({}, {"blk.0.attn_q.scale": np.float32([np.nan])}, "holds NaN"),
    "few divisors": ({}, {"rope_freqs.weight": VECTOR[:3]}, "'rope_freqs.weight' does not fit"),
    "zero divisor": ({}, {"rope_freqs.weight": 0 * VECTOR}, "frequency_divisors.* above 0"),
}


@pytest.mark.parametrize("case", BAD_MODELS)
def test_bad_model(tiny_folder, tmp_path, case):
    metadata, tensors, message = BAD_MODELS[case]
    with pytest.raises(ModelError, match=message):
        load(random_gguf(tmp_path, metadata=metadata, tensors=tensors))
