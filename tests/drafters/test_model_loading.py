"""Which draft models are accepted, and the memory that they count for."""

import json
import random

import pytest

from longstride import LLM, SamplingParams
from longstride.cache import PAGE_SLOTS
from longstride.errors import ModelError, OptionError
from longstride.loading import budget
from longstride.loading.options import EngineOptions
from tests.support.drafters import RandomTrees
from tests.support.drafting import Watcher, model_drafter
from tests.support.engine import Rig, load, plain
from tests.support.models import VOCABULARY, random_model


def test_a_different_vocabulary_is_refused(tiny_folder, tmp_path):
    file = random_model(tmp_path) / "tokenizer.json"
    tokenizer = json.loads(file.read_text())
    tokenizer["model"]["vocab"] |= {"a": ord("b"), "b": ord("a")}
    file.write_text(json.dumps(tokenizer))
    with pytest.raises(ModelError, match=r"cannot draft for .* 2 differ"):
        LLM(tiny_folder, draft=tmp_path)


@pytest.mark.parametrize("size", [260, 2 * VOCABULARY], ids=["less padded", "more padded"])
def test_padding_may_differ(tiny_folder, tmp_path, caplog, size):
    model, watcher = load(tiny_folder, draft=random_model(tmp_path, vocab_size=size)), Watcher()
    prompts = [[1, 2, 3], [1, VOCABULARY - 1, 3]]
    params = SamplingParams(max_tokens=60, seed=0, ignore_eos=True)
    answers = [plain(model, prompt, params) for prompt in prompts]
    assert max(answers[0].token_ids) >= 260
    decoys = RandomTrees(random.Random(0), decoys=[VOCABULARY - 1])
    rig = Rig(model, decoys, model_drafter(model)[0], watcher)
    sequences = [rig.add(prompt, params) for prompt in prompts]
    rig.finish()
    assert [sequence.answer for sequence in sequences] == answers
    assert rig.speculator.drafted["model"] > 0
    assert max(token for seen in watcher.seen for token in seen.tree.tokens) < VOCABULARY
    assert not caplog.records


def test_a_draft_model_that_overflows_spoils_nothing(tiny_folder, tmp_path, caplog):
    model = load(tiny_folder, draft=random_model(tmp_path, poison=range(VOCABULARY)))
    params = SamplingParams(max_tokens=20, seed=0, ignore_eos=True)
    answer = plain(model, [1, 2, 3], params)
    rig = Rig(model, model_drafter(model)[0])
    spoiled = rig.run([1, 2, 3], params)
    assert (spoiled.answer, spoiled.drafted) == (answer, 0)
    assert not caplog.records


def test_its_pages_come_out_of_the_cache_memory(tiny_folder):
    memory = 10 * load(tiny_folder).program.page_bytes
    assert load(tiny_folder, cache_memory=memory).context == 10 * PAGE_SLOTS
    model = load(tiny_folder, cache_memory=memory, draft=tiny_folder)
    assert (model.program.store.pages, model.draft.program.store.pages) == (5, 5)


def test_its_weights_count_against_the_machines_memory(tiny_folder, monkeypatch):
    program = load(tiny_folder).program
    available = budget._WORKING_BYTES + 2 * program.weight_bytes + 2 * program.page_bytes
    monkeypatch.setattr("longstride.machine.available_memory", lambda: available)
    assert load(tiny_folder, draft=tiny_folder).context == PAGE_SLOTS
    available -= 1
    assert load(tiny_folder).context >= PAGE_SLOTS
    with pytest.raises(OptionError, match="Not enough memory"):
        load(tiny_folder, draft=tiny_folder)


@pytest.mark.parametrize("options", [{"drafters": "none"}, {"drafters": "lookup"}, {"max_draft": 0}], ids=str)
def test_one_that_would_not_be_used_is_not_loaded(tiny_folder, options):
    assert load(tiny_folder, draft=tiny_folder, **options).draft is None


def test_the_drafter_needs_a_model(tiny_folder):
    for draft in (None, "none"):
        with pytest.raises(OptionError, match="needs a draft model"):
            EngineOptions(drafters="lookup,model", draft=draft)
    with pytest.raises(OptionError, match="needs a draft model"):
        load(tiny_folder, drafters="lookup,model")


def test_a_drafter_named_twice_runs_once_and_in_its_turn():
    options = EngineOptions(drafters=["model", "auto", len, "lookup"], draft="small")
    assert options.drafter_choices() == [len, "lookup", "prediction", "recycle", "grammar", "mtp", "model"]
