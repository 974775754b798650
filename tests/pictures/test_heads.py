"""Prediction heads after a picture, where a token's position is no longer its slot."""

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from longstride import SamplingParams
from longstride.speculation.drafters.mtp import MtpDrafter
from tests.support import vision
from tests.support.engine import Rig, load, plain
from tests.support.heads import GemmaPair, QwenPair
from tests.support.mtp import WatchedMtp, draft_chains
from tests.support.trained_heads import DEPTH, counting, trained
from tests.support.vision import SLOT, noise, turn

PICTURE = noise(40, 64)
AS_WRITTEN = "{{ messages[0].content }}"


def with_eyes(pair, folder):
    """Saves a Qwen3.5 and its head with a vision encoder. Returns transformers' form of the whole."""
    model = vision.make("qwen3.5", **pair.target.config.to_dict())
    model.model.language_model.load_state_dict(pair.target.model.state_dict())
    text_only = load_file(pair.save(folder / "text")[0] / "model.safetensors")
    file = vision.save("qwen3.5", model, folder) / "model.safetensors"
    save_file(
        load_file(file) | {name: tensor for name, tensor in text_only.items() if name.startswith("mtp.")},
        file,
    )
    return model


def test_a_trained_head_keeps_its_acceptance_after_a_picture(tmp_path, monkeypatch):
    draft_chains(monkeypatch)
    with_eyes(trained("qwen3.5"), tmp_path)
    model, text = load(tmp_path, chat_template=AS_WRITTEN), bytes(counting(b"ae", 64)).decode()
    params = SamplingParams(temperature=0, max_tokens=40, logprobs=0)

    def tokens_a_step(*before):
        chat = [turn(*before, text[:24])]
        sequence = Rig(model, MtpDrafter(model.head), draft_nodes=DEPTH).run(chat, params)
        assert sequence.answer == plain(model, chat, params)
        assert sequence.answer.text == text[24:]
        return 40 / sequence.steps

    alone, after = tokens_a_step(), tokens_a_step(PICTURE)
    print(f"\n{after:.2f} tokens a step after a picture, and {alone:.2f} without")
    assert after >= 0.95 * alone > 3


def test_the_head_reads_a_pictures_vectors_at_the_models_positions(tmp_path, monkeypatch):
    draft_chains(monkeypatch)
    rope = vision.FAMILIES["qwen3.5"].config["text_config"]["rope_parameters"]
    pair = QwenPair(vision.families.make("qwen3.5", rope_parameters=dict(rope)))
    oracle = with_eyes(pair, tmp_path)
    model = load(tmp_path, weights="bf16")
    drafter, params = WatchedMtp(model), SamplingParams(max_tokens=4, seed=0, logit_bias={SLOT: -100})
    sequence = Rig(model, drafter, draft_nodes=1).run([turn(PICTURE, "Hi")], params)
    row, given = drafter.scored[0], {}
    text_model = oracle.model.language_model
    text_model.register_forward_pre_hook(lambda _, __, named: given.update(named), with_kwargs=True)
    inputs = vision.oracle_inputs("qwen3.5", sequence.tokens[: row.length], [PICTURE])
    states = oracle.model(**inputs, use_cache=False).last_hidden_state[:, :-1]
    positions, count = given["position_ids"][-3:, :, 1:], row.length - 1
    assert positions[0, 0, -1] < count - 20
    mask = torch.full((1, 1, count, count), -torch.inf).triu(1)
    guessed = pair.head(
        given["inputs_embeds"][:, 1:],
        states,
        text_model.rotary_emb(states, positions),
        mask,
        positions[0],
        None,
    )
    assert np.abs(row.logits - oracle.lm_head(guessed[0, -1]).numpy()).max() < 0.01


def test_gemmas_assistant_drafts_after_a_two_way_picture(saved, tmp_path):
    folder = saved("gemma4, as 31B")[1]
    GemmaPair(vision.families.make("gemma4", sliding_window=40)).head.save_pretrained(tmp_path)
    model, chat = load(folder, draft=tmp_path), [turn(PICTURE, "Hi")]
    params = SamplingParams(max_tokens=30, seed=0, logprobs=0, ignore_eos=True)
    sequence = Rig(model, MtpDrafter(model.head)).run(chat, params)
    assert sequence.drafted and sequence.answer == plain(model, chat, params)
