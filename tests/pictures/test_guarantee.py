"""With pictures too there is one answer, and caches tell pictures apart."""

import hashlib
import random
import threading
from collections import Counter

import pytest

from longstride import LLM, SamplingParams, _native
from longstride.engine import picture_encoder
from longstride.speculation.drafters.lookup import LookupDrafter
from tests.support.drafters import RandomTrees
from tests.support.drafting import model_drafter
from tests.support.engine import Rig, load, plain
from tests.support.models import random_model
from tests.support.vision import FAMILIES, SLOT, file_of, noise, turn

ISAS = _native.instruction_sets()
SAMPLED = SamplingParams(max_tokens=12, seed=5, logprobs=2, ignore_eos=True)
# The first two have one shape, and so the same tokens.
PICTURES = [noise(60, 90), noise(60, 90, 1), noise(100, 30)]
HARD_PATHS = {
    "request preempted",
    "full page shared",
    "partial page copied",
    "page evicted",
    "guess rejected",
}
GOLDEN = {
    "smolvlm": "7b85edc05832987c66451547ea0a4cf5",
    "gemma3": "65c3d33cd821ebdfd5e9f29343f70d66",
    "gemma4, as E2B": "c56e2ae8f59ef07014740a5521e09e28",
    "gemma4, as 31B": "380678adb582f0148278512cf0dcafe8",
    "gemma4, unified": "ea44790694d305b8fa6acb6fbeb1ec42",
    "qwen3.5": "a813637db048e28d1da5678bb18ef1b7",
}


def random_workload(rng, reference):
    """Conversations that share their openings and pictures, each with its plain answer."""
    workload = []
    for index in range(6):
        parts = [
            rng.choice(["", "Look closely at this. "]),
            *rng.choices(PICTURES, k=rng.choice([1, 1, 2])),
            rng.choice("ab"),
        ]
        scored = {"prompt_logprobs": 0} if rng.random() < 0.2 else {}
        params = SamplingParams(
            max_tokens=70 if index < 2 else 9, seed=index, logprobs=1, ignore_eos=True, **scored
        )
        workload.append(([turn(*parts)], params, plain(reference, [turn(*parts)], params)))
    return workload


@pytest.mark.parametrize("name", FAMILIES)
def test_nothing_changes_the_answer(saved, name):
    rng, folder, seen = random.Random(name), saved(name)[1], Counter()
    workload = random_workload(rng, load(folder))
    for attempt in range(40):  # when a picture is ready depends on timing, and so do the paths that are taken
        if attempt >= len(ISAS) and set(seen) >= HARD_PATHS:
            break
        model = load(folder, isa=ISAS[attempt % len(ISAS)], threads=rng.randint(1, 3))
        rig = Rig(
            model,
            RandomTrees(rng),
            LookupDrafter(),
            pages=rng.choice([9, 9, 11, 100]),
            prefill_rows=rng.choice([7, 33, 128]),
            prefill_rows_beside_decoding=rng.choice([3, 56]),
        )
        expected = {}
        for chat, params, answer in rng.sample(workload, len(workload)):
            if rng.random() < 0.3:
                cancelled = rig.add(chat, params)
                rig.step(rng.randrange(6))
                rig.engine.remove(cancelled)
            expected[rig.add(chat, params, truth=answer.token_ids)] = answer
            rig.step(rng.choice([0, 1, 5]))
        rig.finish()
        assert [sequence.answer for sequence in expected] == list(expected.values())
        assert not any(encoding.users for encoding in model.vision.encoder._encodings.values())
        seen += rig.seen
    assert set(seen) >= HARD_PATHS


@pytest.mark.parametrize("name", FAMILIES)
def test_logits_hash_to_the_golden_value(saved, name):
    digest = hashlib.sha256()
    for weights in ("q8", "bf16"):
        digest.update(
            b"".join(plain(load(saved(name)[1], weights=weights), [turn(*PICTURES[1:])], SAMPLED).logits)
        )
    assert digest.hexdigest()[:32] == GOLDEN[name]


@pytest.mark.parametrize("name", ["gemma3", "gemma4, as 31B"])
def test_a_two_way_picture_of_which_only_the_start_is_still_cached(saved, name):
    model, chat = load(saved(name)[1]), [turn("Look at it.", PICTURES[0])]
    rig = Rig(model)
    first = rig.run(chat, SAMPLED)
    while rig.pool.cached > 1:
        rig.pool._evicted(page := next(iter(rig.pool._cached)))
        rig.pool._recycled.append(rig.pool._cached.pop(page))
    again, [grid] = rig.run(chat, SAMPLED), first.table.grids
    assert grid.start < again.cached_tokens < grid.end
    assert again.answer == first.answer


@pytest.mark.parametrize("name", FAMILIES)
def test_pictures_that_differ_in_one_pixel_share_nothing(saved, name):
    model, other = load(saved(name)[1]), PICTURES[0].copy()
    other.putpixel((50, 30), (255, 255, 255))
    rig = Rig(model)
    first, second = (
        rig.run([turn("A long enough opening to fill a page.", each)], SAMPLED)
        for each in (PICTURES[0], other)
    )
    assert first.request.prompt == second.request.prompt
    assert second.cached_tokens <= first.request.prompt.index(SLOT)
    assert second.answer.logits != first.answer.logits
    assert rig.run(first.request.prompt, SAMPLED).cached_tokens <= first.request.prompt.index(SLOT)


@pytest.mark.parametrize("name", ["smolvlm", "gemma3", "qwen3.5"])
def test_a_conversation_encodes_a_picture_once(saved, name, monkeypatch):
    monkeypatch.setattr(picture_encoder, "KEPT_BYTES", 0)
    model = load(saved(name)[1])
    rig, chat = Rig(model), [turn(PICTURES[0], "What is it?")]
    for question in ("Why?", "And?"):
        last = rig.run(chat, SAMPLED)
        chat += [turn("A cat.", role="assistant"), turn(question)]
    assert last.cached_tokens >= last.table.grids[-1].end
    assert model.vision.encoder.encoded == 1


def test_a_picture_is_known_after_other_text_and_in_another_file_but_not_under_another_salt(saved):
    model = load(saved("smolvlm")[1])
    rig, encoder = Rig(model), model.vision.encoder
    rig.run([turn("One", PICTURES[0])], SAMPLED)
    rig.run([turn("Two", file_of(PICTURES[0], "WEBP", lossless=True))], SAMPLED)
    assert encoder.encoded == 1
    assert rig.run([turn("One", PICTURES[0])], SAMPLED, salt="other").cached_tokens == 0
    assert encoder.encoded == 2


def test_the_disk_cache_spares_the_encoder_and_tells_pictures_apart(saved, tmp_path):
    def ask(picture):
        with LLM(saved("gemma3")[1], disk_cache=tmp_path) as llm:
            [result] = llm.chat(
                [turn(picture, "Say what is in this picture, in as few words as you can.")], SAMPLED
            )
            return result, llm._session.model.vision.encoder.encoded

    (first, _), (again, encoded), (other, _) = map(ask, [PICTURES[0], PICTURES[0], PICTURES[1]])
    assert (again.logprobs, encoded) == (first.logprobs, 0)
    assert other.cached_tokens == 0


def test_other_streams_go_on_while_a_picture_is_encoded(saved, monkeypatch):
    model, go_on = load(saved("smolvlm")[1]), threading.Event()
    encode = model.vision.encoder._encode
    monkeypatch.setattr(model.vision.encoder, "_encode", lambda *given: (go_on.wait(), encode(*given))[1])
    rig = Rig(model)
    seeing, writing = rig.add([turn(PICTURES[0])], SAMPLED), rig.add([turn("Hello")], SAMPLED)
    try:
        rig.step(20)
        assert writing.ended and not seeing.ended
    finally:
        go_on.set()
    rig.finish()
    assert seeing.answer == plain(model, [turn(PICTURES[0])], SAMPLED)


def test_a_tile_of_many_patches_gives_the_same_in_turns_on_any_threads(saved):
    """Past 512 rows, each op is cut into runs."""
    chat, folder = [turn(noise(90, 90))], saved("gemma4, as 31B")[1]
    assert load(folder).vision.recording.architecture.max_patches > 512
    assert plain(load(folder, threads=1), chat, SAMPLED) == plain(load(folder, threads=3), chat, SAMPLED)


def test_grammars_samples_and_a_draft_model_work_after_a_picture(saved, tiny_folder):
    params = SamplingParams(regex="(red|blue) [a-z]{8}", n=3, seed=2, logprobs=0)

    def ask(**options):
        with LLM(saved("qwen3.5")[1], **options) as llm:
            results = llm.chat([turn(PICTURES[0], "Colour?")], params)
            assert llm._session.model.vision.encoder.encoded == 1
            return [(result.text, result.logprobs) for result in results]

    drafted = ask(draft=tiny_folder)
    assert drafted == ask(drafters="none")
    assert all(text.split()[0] in ("red", "blue") for text, _ in drafted)


def test_a_draft_model_that_lacks_the_slot_token_drafts_after_a_picture(saved, tmp_path):
    """Gemma 3's 1B is one."""
    model = load(saved("smolvlm")[1], draft=random_model(tmp_path, vocab_size=SLOT))
    chat = [turn(PICTURES[0], "Hi")]
    params = SamplingParams(max_tokens=12, seed=5, logit_bias=dict.fromkeys(b"abc", 50))
    expected = plain(model, chat, params)
    sequence = Rig(model, model_drafter(model)[0]).run(chat, params)
    assert sequence.drafted and sequence.answer == expected
