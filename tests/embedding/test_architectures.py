"""Each kind of embedder and reranker against transformers in float32, on tiny models that it wrote."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from longstride import LLM, ModelError
from longstride.models import qwen3_reranker
from tests.support import families
from tests.support.adapters import random_adapter
from tests.support.encoders import FAMILIES, edit_json, make_encoder, run, text_of_length, write_stages
from tests.support.models import random_model
from tests.support.tokens import write_tokenizer

# With their frames, these lie on both sides of a block of queries and of a chunk of keys.
TEXTS = [text_of_length(length) for length in (0, 1, 30, 31, 62, 63, 64, 198)]


def places(x):
    return torch.arange(1.0, len(x) + 1)[:, None]


POOLINGS = {
    "cls": lambda x: x[0],
    "max": lambda x: x.amax(0),
    "mean": lambda x: x.mean(0),
    "mean_sqrt_len_tokens": lambda x: x.sum(0) / len(x) ** 0.5,
    "weightedmean": lambda x: (x * places(x)).sum(0) / places(x).sum(),
    "lasttoken": lambda x: x[-1],
}


def embed(folder, texts=TEXTS, **options):
    with LLM(folder, weights="bf16", threads=1) as llm:
        return llm.embed(texts, **options)


def states(model, folder, texts=TEXTS):
    return [run(model, folder, text).last_hidden_state[0] for text in texts]


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, torch.stack(list(theirs)).numpy(), atol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_embedders(tmp_path, family):
    theirs = states(make_encoder(tmp_path, family), tmp_path)
    for pooling in ("mean", "cls", "lasttoken"):
        assert_close(embed(write_stages(tmp_path, pooling)), map(POOLINGS[pooling], theirs))


def test_poolings_are_joined_and_may_leave_out_the_prompt(tmp_path):
    model, texts = make_encoder(tmp_path, "bert", hidden_act="gelu_new"), TEXTS[:4]
    write_stages(tmp_path, list(POOLINGS))
    assert_close(
        embed(tmp_path, texts),
        (torch.cat([pool(x) for pool in POOLINGS.values()]) for x in states(model, tmp_path, texts)),
    )
    write_stages(tmp_path, None, pooling_mode_mean_tokens=True, include_prompt=False)
    prompted = states(model, tmp_path, [f"ask: {text}" for text in texts])
    assert_close(embed(tmp_path, texts, prompt="ask: "), (x[5:].mean(0) for x in prompted))


def test_dense_stages_as_in_embedding_gemma(tmp_path):
    model = make_encoder(tmp_path, "gemma3_text")
    write_stages(tmp_path, "mean", "Dense", "Dense", "Normalize")
    first, second = (families.randomise(torch.nn.Linear(*sizes)) for sizes in ((48, 90), (90, 40, False)))
    edit_json(tmp_path / "2_Dense/config.json", out_features=90)
    identity = "torch.nn.modules.linear.Identity"
    edit_json(tmp_path / "3_Dense/config.json", out_features=40, bias=False, activation_function=identity)
    for path, layer in (("2_Dense", first), ("3_Dense", second)):
        save_file(layer.state_dict(prefix="linear."), tmp_path / path / "model.safetensors")
    vectors = [second(first(x.mean(0)).tanh()) for x in states(model, tmp_path)]
    assert_close(embed(tmp_path), (x / x.norm() for x in vectors))


def test_a_model_that_was_saved_with_fewer_dimensions(tmp_path):
    model = make_encoder(tmp_path, "bert")
    edit_json(write_stages(tmp_path, "mean") / "config_sentence_transformers.json", truncate_dim=20)
    assert_close(embed(tmp_path), (x.mean(0)[:20] for x in states(model, tmp_path)))


def test_roberta_gives_its_padding_token_no_position(tmp_path):
    model, texts = make_encoder(tmp_path, "xlm-roberta"), ["ab [PAD] cd"]
    assert_close(embed(tmp_path, texts), (x.mean(0) for x in states(model, tmp_path, texts)))


def scores(folder, query, documents, **options):
    with LLM(folder, weights="bf16", threads=1) as llm:
        rankings = llm.rerank(query, documents, **options)
    assert [r.score for r in rankings] == sorted((r.score for r in rankings), reverse=True)
    return [r.score for r in sorted(rankings, key=lambda r: r.index)]


@pytest.mark.parametrize("family", ["bert", "xlm-roberta", "mpnet"])
def test_cross_encoders(tmp_path, family):
    model, documents = make_encoder(tmp_path, family, scores=True), TEXTS[1:-1]
    logits = [run(model, tmp_path, "why", document).logits[0, 0] for document in documents]
    assert_close(scores(tmp_path, "why", documents), map(torch.sigmoid, logits))
    edit_json(tmp_path / "config.json", sbert_ce_default_activation_function="torch.nn.Identity")
    assert_close(scores(tmp_path, "why", documents), logits)


def test_qwen3_reranker(tmp_path):
    folder = tmp_path / "Qwen3-Reranker-tiny"
    config = AutoConfig.for_model("qwen3", **FAMILIES["qwen3"] | {"max_position_embeddings": 512})
    model = families.randomise(AutoModelForCausalLM.from_config(config))
    model.save_pretrained(folder)
    write_tokenizer(folder, words=["yes", "no"])
    edit_json(folder / "tokenizer_config.json", tokenizer_class="TokenizersBackend")
    tokenizer = AutoTokenizer.from_pretrained(folder)

    def chance_of_yes(document, query="why"):
        asked = f"<Instruct>: Find it\n<Query>: {query}\n<Document>: {document}"
        tokens = tokenizer.encode(qwen3_reranker.OPENING + asked + qwen3_reranker.ENDING)
        return model(torch.tensor([tokens])).logits[0, -1, tokenizer.encode("yesno")].softmax(0)[0]

    assert_close(scores(folder, "why", TEXTS[:4], instruction="Find it"), map(chance_of_yes, TEXTS[:4]))
    # A query that is cut is still followed by the document's label.
    rest = qwen3_reranker.OPENING + "<Instruct>: Find it\n<Query>: \n<Document>: ab" + qwen3_reranker.ENDING
    cut = scores(folder, "q" * 600, ["ab"], instruction="Find it", truncate=True)
    assert_close(cut, [chance_of_yes("ab", "q" * (512 - len(tokenizer.encode(rest))))])


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("config.json", {"position_embedding_type": "relative_key"}, "'relative_key' are not supported"),
        ("config.json", {"hidden_act": "relu"}, "relu"),
        ("config.json", {"num_attention_heads": 5}, "among 5 heads"),
        ("config.json", {"num_hidden_layers": 1}, "encoder.layer.1"),
        ("config.json", {"model_type": "modernbert"}, "'modernbert' is not supported"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "'median' is not supported"),
        ("config_sentence_transformers.json", {"default_prompt_name": "q"}, "'q' is not among"),
    ],
)
def test_what_we_do_not_run_is_refused_by_name(tmp_path, file, changes, message):
    make_encoder(tmp_path, "bert")
    edit_json(write_stages(tmp_path, "mean") / file, **changes)
    with pytest.raises(ModelError, match=message):
        LLM(tmp_path)


def test_other_stages_and_classifiers_are_refused(tmp_path):
    make_encoder(tmp_path, "bert", scores=True, num_labels=3)
    with pytest.raises(ModelError, match="classifier with 3 labels"):
        LLM(tmp_path)
    with pytest.raises(ModelError, match="'LSTM' that is not supported"):
        LLM(write_stages(tmp_path, "mean", "LSTM"))


def test_an_adapter_is_refused_and_never_ignored(tmp_path):
    base = write_stages(random_model(tmp_path / "base", model_type="qwen3"), "lasttoken")
    adapter = random_adapter(tmp_path / "tuned", base)
    for model, lora in ((base, adapter), (base, {"tuned": adapter}), (adapter, None)):
        with pytest.raises(ModelError, match="take no adapter"):
            LLM(model, lora=lora)
