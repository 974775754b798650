"""`ollama:NAME` opens a model where Ollama keeps it, with what its Modelfile added."""

import json

import numpy as np
import pytest

from longstride import LLM, SamplingParams
from longstride.batch.identity import identify
from longstride.checkpoints import ollama_store, open_checkpoint
from longstride.errors import ModelError, OptionError, RequestError
from longstride.loading.local import local_models
from longstride.text import Tokenizer
from tests.checkpoints.gguf_files import convert, random_gguf, tokenizer_metadata, write_gguf
from tests.server.harness import user
from tests.support.models import chain, scripted_model
from tests.support.ollama_store import add_model, manifest_of, write_blob
from tests.support.tokens import CHATML, write_tokenizer

GO_TEMPLATE = "{{ range .Messages }}<start_of_turn>{{ .Content }}{{ end }}"


@pytest.fixture(scope="module")
def gguf(tmp_path_factory):
    return random_gguf(tmp_path_factory.mktemp("gguf"))


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "store"))
    return tmp_path / "store"


def test_a_stored_model_is_its_file_with_ollamas_defaults_and_is_only_read(store, gguf):
    add_model(store, "library/tiny/latest", gguf, template=GO_TEMPLATE, projector="unused")
    before = {path: path.stat().st_ctime_ns for path in store.rglob("*")}
    with LLM("ollama:tiny", threads=1) as stored, LLM(gguf, threads=1) as plain:
        [answer] = stored.chat(user("Hi"), SamplingParams(seed=1, max_tokens=20))
        usual = SamplingParams(seed=1, max_tokens=20, temperature=0.8, top_k=40, top_p=0.9)
        assert answer.token_ids == plain.chat(user("Hi"), usual)[0].token_ids
    assert open_checkpoint("ollama:tiny").folder == store / "blobs"
    assert {path: path.stat().st_ctime_ns for path in store.rglob("*")} == before


def test_names_are_those_of_ollama(store, gguf, monkeypatch):
    monkeypatch.setattr("longstride.checkpoints.hub_cache.stored_models", list)
    add_model(store, "library/tiny/latest", gguf)
    add_model(store, "me/tiny/1B", gguf)
    add_model(store, "owner/repo-GGUF/Q8_0", gguf, host="hf.co")
    add_model(store, "library/large/cloud")
    add_model(store, "library/damaged/latest").write_text("{")
    (store / "manifests/registry.ollama.ai/library/tiny/.DS_Store").write_text("")
    # In the newer layout, a tag is a link to a list with a manifest for each engine.
    engines = {"mlx": manifest_of(store, tensor="x"), "llamacpp": manifest_of(store, gguf)}
    listing = write_blob(
        store, {"manifests": [{"runner": k, **write_blob(store, v)} for k, v in engines.items()]}
    )
    (link := store / "manifests-v2/ollama.com/library/new/4b").parent.mkdir(parents=True)
    link.symlink_to(store / "blobs" / listing["digest"].replace(":", "-"))

    names = ["hf.co/owner/repo-GGUF:Q8_0", "me/tiny:1B", "new:4b", "tiny:latest"]
    assert [model.name for model in local_models()] == [f"ollama:{n}" for n in names]
    for name in [*names, "TINY", "library/tiny", "registry.ollama.ai/library/tiny:latest", "me/tiny:1b"]:
        assert ollama_store.find(f"ollama:{name}").weights().read_bytes() == gguf.read_bytes()


def test_the_modelfile_gives_defaults_that_a_request_overrides(store, tmp_path):
    table = chain("\n", "one ", "two ", "three ", "<|im_start|>", "four")
    gguf = convert(scripted_model(tmp_path / "model", table))
    params = {"temperature": 0, "stop": ["<|im_start|>", "three"], "num_ctx": 8, "num_predict": -1, "seed": 5}
    turns = [{"role": "user", "content": "Ahoy"}, {"role": "assistant", "content": "Arr"}]
    add_model(store, "library/pirate/latest", gguf, system="Be a pirate.", params=params, messages=turns)
    add_model(store, "library/plain/latest", gguf)
    with LLM("ollama:pirate", threads=1) as llm, LLM(gguf, threads=1) as plain:
        for own in ([], [{"role": "system", "content": "Be brief."}]):
            system = own or [{"role": "system", "content": "Be a pirate."}]
            [answer], [written_out] = llm.chat(own + user("Hi")), plain.chat(system + turns + user("Hi"))
            assert answer.prompt_token_ids == written_out.prompt_token_ids
            assert (answer.text, answer.seed) == ("one two ", 5)
        assert llm.chat(user("Hi"), SamplingParams(stop="other"))[0].text == "one two three "
    jobs = [identify("", open_checkpoint(f"ollama:{name}"), "auto", {}) for name in ("pirate", "plain")]
    assert jobs[0] != jobs[1]


def test_a_template_that_only_ollama_can_render_is_named_and_can_be_replaced(store, tmp_path, capsys):
    gguf = random_gguf(tmp_path, metadata={"tokenizer.chat_template": None})
    add_model(store, "library/tiny/latest", gguf, template=GO_TEMPLATE)
    with LLM("ollama:tiny", threads=1) as llm, pytest.raises(RequestError, match="--chat-template"):
        llm.chat(user("Hi"))
    assert "ollama:tiny has a chat template only in Ollama's own form" in capsys.readouterr().err
    with LLM("ollama:tiny", threads=1, chat_template=CHATML) as llm:
        [answer] = llm.chat(user("Hi"), SamplingParams(max_tokens=1))
        assert bytes(answer.prompt_token_ids[1:8]) == b"user\nHi"
    assert capsys.readouterr().err == ""
    for bad in (GO_TEMPLATE, "", "chatml", "{% for m in messages %}"):
        with pytest.raises(OptionError, match="Jinja"):
            LLM("ollama:tiny", chat_template=bad)


def test_gemma_3_gets_what_ollamas_engine_assumes(store, tmp_path):
    write_tokenizer(tmp_path, words=["<image_soft_token>"], template=None)
    sizes = {"block_count": 34, "embedding_length": 8, "attention.head_count": 1, "feed_forward_length": 8}
    sizes |= {"context_length": 64, "attention.sliding_window": 8, "final_logit_softcapping": 30.0}
    metadata = {f"gemma3.{key}": value for key, value in sizes.items()} | tokenizer_metadata(tmp_path, 261)
    metadata |= {"general.architecture": "gemma3", "tokenizer.ggml.eos_token_ids": [7, 258, 999]}
    tensors = {f"blk.{n}.attn_norm.weight": np.ones(8, np.float32) for n in range(34)}
    tensors["token_embd.weight"] = np.ones((260, 8), np.float32)
    gguf = write_gguf(tmp_path / "model.gguf", metadata, tensors)
    add_model(store, "library/gemma3/latest", gguf, template=GO_TEMPLATE)

    checkpoint = open_checkpoint("ollama:gemma3")
    rope = checkpoint.config.get("rope_parameters")["full_attention"]
    assert (rope["rope_type"], rope["factor"], rope["rope_theta"]) == ("linear", 8, 1e6)
    assert checkpoint.config.get("rms_norm_eps") == 1e-6
    assert "final_logit_softcapping" not in checkpoint.config
    assert checkpoint.generation_config.get("eos_token_id") == [258, 256, 7]
    tokenizer = Tokenizer.from_checkpoint(checkpoint)
    assert tokenizer.vocab_size == 260
    chat = [
        {"role": "system", "content": "S"},
        *user("A "),
        {"role": "assistant", "content": "B"},
        *user("C"),
    ]
    assert tokenizer.decode(tokenizer.encode_chat(chat)) == (
        "<start_of_turn>user\nS\n\nA<end_of_turn>\n<start_of_turn>model\nB<end_of_turn>\n"
        "<start_of_turn>user\nC<end_of_turn>\n<start_of_turn>model\n"
    )


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ({"adapter": "x"}, "has an adapter"),
        ({"params": "{"}, "not valid JSON"),
        ({"params": {"temperature": "hot"}}, "temperature must be a number"),
        ({"params": {"presence_penalty": 9}}, "presence_penalty must be a number"),
        ({"messages": [{"role": "user"}]}, "messages of tiny:latest are damaged"),
    ],
)
def test_a_bad_layer_is_named(store, gguf, layers, message):
    add_model(store, "library/tiny/latest", gguf, **layers)
    with pytest.raises(ModelError, match=message):
        LLM("ollama:tiny", threads=1)


def test_a_model_that_is_not_there_is_explained(store, gguf):
    def refusal(name, **options):
        with pytest.raises((ModelError, OptionError)) as caught:
            open_checkpoint(name, **options)
        return str(caught.value)

    assert f"no Ollama models in {store}" in refusal("ollama:tiny")
    path = add_model(store, "library/tiny/1b", gguf)
    add_model(store, "library/apple/latest", tensor="x")
    assert "It has apple:latest, tiny:1b." in refusal("ollama:tiny")
    assert "Name a model" in refusal("ollama:")
    assert "MLX" in refusal("ollama:apple")
    assert "Leave out --revision" in refusal("ollama:tiny:1b", revision="main")
    ollama_store.find("tiny:1b").weights().unlink()
    assert "Run `ollama pull tiny:1b`" in refusal("ollama:tiny:1b")
    manifest = json.loads(path.read_text())
    manifest["layers"][0]["digest"] = "sha256:../../elsewhere"
    path.write_text(json.dumps(manifest))
    assert "damaged digest" in refusal("ollama:tiny:1b")
