"""When a head is used, and which are refused."""

import json

import pytest
from safetensors.torch import load_file, save_file

from longstride import LLM
from longstride.errors import ModelError, OptionError
from longstride.loading.load import make_engine
from longstride.loading.options import EngineOptions
from tests.support import families
from tests.support.engine import load, plain
from tests.support.families import FULL
from tests.support.heads import CLUSTERS, GemmaPair, QwenPair


@pytest.fixture(scope="module")
def gemma():
    return families.make("gemma4")


@pytest.fixture
def qwen_folder(tmp_path):
    return QwenPair(families.make("qwen3.5")).save(tmp_path / "qwen")[0]


def drafters_of(folder, **options):
    return list(make_engine(load(folder, **options), EngineOptions(**options)).speculator.drafted)


def rewrite(folder, change):
    file = folder / "model.safetensors"
    save_file(change(load_file(file)), file)


def test_qwens_head_is_used_unasked(qwen_folder):
    assert "mtp" in drafters_of(qwen_folder)
    assert drafters_of(qwen_folder, drafters="mtp") == ["mtp"]
    assert drafters_of(qwen_folder, draft=qwen_folder)[-2:] == ["mtp", "model"]


def test_qwens_head_is_found_in_a_multimodal_checkpoint(qwen_folder):
    config = qwen_folder / "config.json"
    config.write_text(json.dumps({"model_type": "qwen3_5", "text_config": json.loads(config.read_text())}))
    rewrite(
        qwen_folder, lambda old: {name.replace("model.", "model.language_model."): old[name] for name in old}
    )
    assert drafters_of(qwen_folder, drafters="mtp") == ["mtp"]


def test_qwen_runs_without_a_head(qwen_folder):
    answer = plain(load(qwen_folder), "Hello", max_tokens=5)
    rewrite(qwen_folder, lambda old: {name: old[name] for name in old if not name.startswith("mtp.")})
    assert "mtp" not in drafters_of(qwen_folder)
    assert plain(load(qwen_folder), "Hello", max_tokens=5) == answer
    with pytest.raises(OptionError, match=r"'mtp' needs a multi-token-prediction head, and .*qwen has none"):
        LLM(qwen_folder, drafters="mtp")


def test_a_head_that_lacks_a_tensor_is_refused_unless_it_is_left_out(qwen_folder):
    rewrite(qwen_folder, lambda old: {name: old[name] for name in old if name != "mtp.norm.weight"})
    with pytest.raises(ModelError, match=r"no tensor 'mtp\.norm\.weight'.* without the drafter 'mtp'"):
        LLM(qwen_folder)
    assert drafters_of(qwen_folder, drafters="lookup") == ["lookup"]


@pytest.mark.parametrize("options", [{"drafters": "none"}, {"drafters": "lookup"}, {"max_draft": 0}], ids=str)
def test_a_head_that_would_not_be_used_takes_no_memory(qwen_folder, options):
    model = load(qwen_folder, **options)
    assert model.head is None
    assert model.program.page_bytes < load(qwen_folder).program.page_bytes


def test_an_assistant_is_recognised_and_is_the_drafter_mtp(gemma, tmp_path):
    folder, options = GemmaPair(gemma).save(tmp_path)
    assert drafters_of(folder, **options)[-1] == "mtp"
    with pytest.raises(OptionError, match="an assistant, so its drafter is 'mtp', not 'model'"):
        LLM(folder, drafters="model", **options)
    with pytest.raises(OptionError, match=r"has none\. Name a Gemma 4 assistant, .* with --draft"):
        LLM(folder, drafters="mtp")
    with pytest.raises(ModelError, match=r"is an assistant, .* cannot run alone"):
        LLM(options["draft"])


@pytest.mark.parametrize(
    ("settings", "mismatch"),
    [
        ({"backbone_hidden_size": 32}, "hidden size of 32, and the model's is 64"),
        ({"text": {"vocab_size": 320}}, "vocabulary size of 320, and the model's is 288"),
        ({"text": {"head_dim": 8}}, "sliding_attention head size of 8, and the model's is 16"),
        ({"text": {"global_head_dim": 64}}, "full_attention head size of 64, and the model's is 32"),
        ({"text": {"num_key_value_heads": 1}}, "sliding_attention key-value head count of 1, and .* is 2"),
        ({"text": {"attention_k_eq_v": True}}, "full_attention key-value head count of 1, and .* is 2"),
    ],
)
def test_an_assistant_of_other_sizes_is_refused(gemma, tmp_path, settings, mismatch):
    folder, options = GemmaPair(gemma, **settings).save(tmp_path)
    with pytest.raises(ModelError, match=f"assistant cannot draft for .*model: it expects a {mismatch}"):
        LLM(folder, **options)


def test_an_assistant_is_refused_by_other_models(gemma, tmp_path, tiny_folder, qwen_folder):
    _, options = GemmaPair(gemma).save(tmp_path)
    for folder in (tiny_folder, qwen_folder, families.save(families.make("gemma3"), tmp_path / "third")):
        with pytest.raises(ModelError, match="it is an assistant for Gemma 4, which that model is not"):
            LLM(folder, **options)
    all_global = families.save(families.make("gemma4", layer_types=[FULL] * 4), tmp_path / "global")
    with pytest.raises(ModelError, match="it reads sliding_attention layers, and the model has none"):
        LLM(all_global, **options)


@pytest.mark.parametrize("token", [-1, 0, families.VOCABULARY, 2**40])
def test_a_damaged_token_ordering_is_refused(gemma, tmp_path, token):
    pair = GemmaPair(gemma, **CLUSTERS)
    order = pair.head.masked_embedding.token_ordering
    order[order == 7] = token
    folder, options = pair.save(tmp_path)
    with pytest.raises(
        ModelError, match=r"assistant: 'masked_embedding\.token_ordering' must name each token"
    ):
        LLM(folder, **options)


@pytest.mark.parametrize(
    ("settings", "fault"),
    [
        ({"num_centroids": 7}, "288 tokens cannot be shared equally by 7 centroids"),
        ({"centroid_intermediate_top_k": 13}, "centroid_intermediate_top_k"),
    ],
)
def test_centroids_that_do_not_fit_are_refused(gemma, tmp_path, settings, fault):
    folder, options = GemmaPair(gemma, **CLUSTERS | settings).save(tmp_path)
    with pytest.raises(ModelError, match=fault):
        LLM(folder, **options)
