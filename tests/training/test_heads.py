"""A head that was trained here drafts in the engine as it did in the trainer."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from longstride import LLM, SamplingParams
from longstride._native import PANEL
from longstride.cache import pages_for
from longstride.graph import Span
from longstride.loading.options import EngineOptions
from longstride.loading.recording import open_target
from longstride.speculation.costs import StepCosts
from longstride.training.learning.batches import Vocabulary
from longstride.training.learning.network import Network
from longstride.training.learning.objective import DEPTH
from longstride.training.samples import SampleStore
from longstride.training.sizes import shape_for
from longstride.training.teacher import vocabulary_matrices
from tests.support.drafting import Watcher
from tests.support.engine import Rig, load, plain
from tests.support.hybrids import HYBRIDS
from tests.support.models import edit_tensors, random_model
from tests.support.mtp import WatchedMtp, draft_chains, score_everything
from tests.training.runs import Sitting, shorten_samples

WINDOW = 12
TARGETS = {
    "llama": {},
    "tied, all sliding": {"model_type": "mistral", "sliding_window": 8, "tie_word_embeddings": True},
    "gemma4": HYBRIDS["gemma4, shared layers"],
    "qwen3.5": HYBRIDS["qwen3.5"],
}


def weaken_layers(tensors):
    """The last token then says enough of the next for a head to learn in a second."""
    ends = ("o_proj.weight", "out_proj.weight", "down_proj.weight")
    return {name: values * (0.1 if name.endswith(ends) else 1) for name, values in tensors.items()}


@pytest.fixture(scope="module", params=TARGETS)
def trained(request, tmp_path_factory):
    """The model's folder, its head's, the held-out samples, and the trainer's acceptance on those."""
    model = random_model(tmp_path_factory.mktemp("model"), **TARGETS[request.param])
    edit_tensors(model, weaken_layers)
    head, held_out = tmp_path_factory.mktemp("head"), []

    def keep_held_out(sitting):
        if sitting.losses and not held_out:
            store = SampleStore(head / "unfinished")
            held_out.extend(store.read(entry) for entry in store.entries if entry.held_out)

    with pytest.MonkeyPatch.context() as patch:
        shorten_samples(patch)
        patch.setattr("longstride.training.sizes._WINDOW", WINDOW)
        sitting = Sitting(model, head, 150, each_tick=keep_held_out, weights="bf16")
    assert sitting.losses[-1] < sitting.losses[0]
    return model, head, held_out, sitting.ending


@pytest.fixture(autouse=True)
def _no_drafter_fails(caplog):
    yield
    assert not [record for record in caplog.get_records("call") if record.name == "longstride"]


def prompt_of(sample):
    return sample.tokens[: np.argmax(sample.candidates[:, 0] >= 0) + 1].tolist()


def test_the_engines_acceptance_is_the_trainers(trained, monkeypatch):
    folder, head, held_out, expected = trained
    draft_chains(monkeypatch)
    model, watcher = load(folder, draft=head, drafters="mtp", weights="bf16"), Watcher()
    rig = Rig(model, WatchedMtp(model), watcher, draft_nodes=DEPTH)
    # No guess is checked, so that a draft starts from every token.
    monkeypatch.setattr(rig.speculator.planner, "choose", lambda budget: [[] for _ in budget.drafts])
    answers = {}
    for sample in held_out:
        answer = sample.candidates[sample.candidates[:, 0] >= 0, 0].tolist()
        settings = {"max_tokens": len(answer) + DEPTH + 1, "temperature": 0, "ignore_eos": True}
        answers[rig.add(prompt_of(sample), **settings)] = answer
    rig.finish()
    assert all(sequence.completion.token_ids[: len(answer)] == answer for sequence, answer in answers.items())

    tried, right = np.zeros(DEPTH), np.zeros(DEPTH)
    for seen in watcher.seen:
        to_come = answers[seen.subject][seen.emitted :]
        for step, (guess, token) in enumerate(zip(seen.tree.tokens, to_come, strict=False)):
            tried[step] += 1
            if guess != token:
                break
            right[step] += 1
    assert tried[0] > 200 and right[0] > 0.1 * tried[0]
    # The stored weights have 16 bits, which turns a few near ties.
    np.testing.assert_allclose(right, tried * expected, atol=3, rtol=0.02)


def test_the_engines_logits_are_the_trainers(trained, monkeypatch):
    folder, head, held_out, _ = trained
    monkeypatch.setattr("longstride.training.sizes._WINDOW", WINDOW)
    network, tensors = Network(shape_for(held_out[0].states.shape[1])), load_file(head / "model.safetensors")
    listed = tensors.pop("shortlist").long()
    network.load_state_dict(tensors)
    vocabulary = Vocabulary(*vocabulary_matrices(open_target(folder, EngineOptions(), False)), listed.device)
    sample = max(held_out, key=lambda sample: len(sample.tokens))
    text, tokens = vocabulary.batch([sample]), sample.tokens.tolist()
    with torch.no_grad():
        steps = list(network.unroll(text.embedded, text.before, text.lengths, DEPTH))
    model, pages = load(folder, draft=head, weights="bf16"), range(pages_for(len(tokens)))
    options = {"shortlist": (listed // PANEL).unique().tolist(), "window_pages": pages}
    for length in (2, WINDOW, len(tokens) - DEPTH):
        prefill = Span(tokens[: length - 1], length - 1, (), pages, 1, window_pages=pages)
        assert model.program.run([prefill])
        for step, predicted in enumerate(steps):
            token = tokens[length - 1 + step]
            assert model.head.run([Span([token], length, range(-1, step - 1), pages, 1, **options)])
            expected = (predicted[length - 2 + step] @ vocabulary.output(listed).T).numpy()
            found = model.head.logits.array()[0, listed]
            np.testing.assert_allclose(found, expected, rtol=0, atol=0.01 * expected.std())


@pytest.mark.parametrize("temperature", [0, 0.8])
def test_its_trees_change_no_answer(trained, monkeypatch, temperature):
    folder, head, held_out, _ = trained
    score_everything(monkeypatch)
    params = SamplingParams(max_tokens=24, temperature=temperature, seed=3, logprobs=2, ignore_eos=True)
    prompts, headless = [prompt_of(sample) for sample in held_out[:3]], load(folder, drafters="none")
    model = load(folder, draft=head, drafters="mtp")
    drafter = WatchedMtp(model)
    rig = Rig(model, drafter, draft_nodes=8)
    sequences = [rig.add(prompt, params) for prompt in prompts]
    rig.finish()
    assert [sequence.answer for sequence in sequences] == [plain(headless, p, params) for p in prompts]
    assert rig.speculator.accepted["mtp"] > 0
    assert any(len(row.path) > 1 for row in drafter.scored)


def test_draft_names_it_with_the_default_drafters_or_alone(trained, monkeypatch):
    folder, head, held_out, _ = trained
    monkeypatch.setattr(StepCosts, "measure", lambda program: StepCosts({1: 1e6, 16: 2e6}))
    monkeypatch.setattr(StepCosts, "record", lambda *arguments: None)  # so timing picks no guess
    prompts = [prompt_of(sample) for sample in held_out]
    params = SamplingParams(max_tokens=24, temperature=0)
    with LLM(folder, drafters="none", threads=1) as llm:
        expected = [result.token_ids for result in llm.complete(prompts, params)]
    with LLM(folder, draft=head, threads=1) as llm:
        assert [result.token_ids for result in llm.complete(prompts, params)] == expected
    with LLM(folder, draft=head, drafters="mtp", threads=1) as llm:
        assert sum(result.speculation.accepted for result in llm.complete(prompts, params)) > 0
