"""Any history is answered under any real template, and none of its text is lost."""

import json
import random

import pytest

from longstride import RequestError, SamplingParams
from longstride.session.history import template_messages
from longstride.session.prompt import encode, make_requests
from longstride.session.query import Attachment, Call, Chat, Message
from longstride.text.tools import Tool
from tests.support.engine import load
from tests.support.models import random_model
from tests.support.queries import chat, query
from tests.support.shared import shared_file
from tests.support.tokens import CHATML, write_tokenizer

ENDS = {
    "HuggingFaceTB-SmolLM3-3B": "<|im_end|>",
    "LFM2-8B-A1B": "<|im_end|>",
    "LFM2.5-Instruct": "<|im_end|>",
    "Mistral-Small-3.2-24B-Instruct-2506": "<|im_end|>",  # its end is the eos_token
    "Qwen-Qwen2.5-7B-Instruct": "<|im_end|>",
    "Qwen-Qwen3-0.6B": "<|im_end|>",
    "Qwen3-Coder": "<|im_end|>",
    "Qwen3.5-4B": "<|im_end|>",
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": "<｜end▁of▁sentence｜>",
    "google-gemma-2-2b-it": "<end_of_turn>",
    "google-gemma-4-31B-it": "<turn|>",
    "ibm-granite-granite-4.0": "<|end_of_text|>",
    "meta-llama-Llama-3.2-3B-Instruct": "<|eot_id|>",
    "microsoft-Phi-3.5-mini-instruct": "<|end|>",
    "mistralai-Ministral-3-14B-Reasoning-2512": "<|im_end|>",
    "mistralai-Mistral-Nemo-Instruct-2407": "<|im_end|>",
    "openai-gpt-oss-120b": "<|return|>",
    "unsloth-mistral-Devstral-Small-2507": "<|im_end|>",
}
TOOLS = [Tool("tide", "Tells the tide.", {"type": "object", "properties": {"port": {"type": "string"}}})]


@pytest.fixture(scope="module")
def under(tmp_path_factory):
    def model(name, template=None):
        folder = random_model(tmp_path_factory.mktemp("model"), max_position_embeddings=8192)
        template = template or shared_file(f"templates/{name}.jinja").read_text()
        write_tokenizer(
            folder, words=sorted(set(ENDS.values()) - {"<|im_end|>"}), bos=True, template=template
        )
        return load(folder, drafters="none")

    return model


def prompt(model, messages, **options):
    return model.tokenizer.decode(encode(model, Chat(messages, **options)))


def history(rng):
    """Roles in any order, calls with any ids and arguments, and results that may answer nothing."""
    messages, texts = [], []

    def text():
        texts.append(f"word{len(texts)}x")
        return texts[-1]

    for _ in range(rng.randint(1, 7)):
        match rng.choice(
            ["system", "developer", "user", "assistant", "call", "call", "tool", "tool", "empty"]
        ):
            case "call":
                shapes = ['{"port": "%s"}', '{"port": "%s', '{"port": "a "%s" b"}', '["%s"]', "%s"]
                calls = [
                    Call(rng.choice(["", "a", "b"]), "tide", rng.choice(shapes) % text())
                    for _ in range(rng.randint(1, 2))
                ]
                messages.append(Message("assistant", calls=calls))
            case "tool":
                messages.append(Message("tool", [text()], call_id=rng.choice([None, "a", "b", "c"])))
            case "empty":
                messages.append(Message(rng.choice(["user", "assistant", "system", "tool"])))
            case role:
                messages.append(Message(role, [text()]))
    return messages, texts


@pytest.mark.parametrize("name", ENDS)
def test_any_history_is_shown_whole(under, name):
    model, rng = under(name), random.Random(1)
    for _ in range(120):
        (messages, texts), tools = history(rng), rng.choice([[], TOOLS])
        try:
            shown = prompt(model, messages, tools=tools)
            # These show the text beside a call once the turn is over.
            if any(part in name for part in ("gemma-4", "Nemo", "Small-3.2")):
                shown = prompt(model, [*messages, Message("user", ["Go on."])], tools=tools)
        except RequestError as error:
            pytest.fail(f"{error}\n{messages}")
        assert [text for text in texts if text not in shown] == [], (messages, bool(tools), shown[-900:])
    assert model.defaults.eos_tokens == {model.tokenizer.token_id(end) for end in ("<|im_end|>", ENDS[name])}


@pytest.mark.parametrize("last", ["user", "assistant", "tool"])
def test_a_later_system_message_leaves_the_earlier_prompt_as_it_was(under, last):
    model = under("Qwen3.5-4B")
    calling = Message("assistant", reasoning="Hm.", calls=[Call("a", "tide", "{}")])
    turns = {
        "user": [],
        "assistant": [Message("assistant", ["LAST"])],
        "tool": [calling, Message("tool", ["LAST"], call_id="a")],
    }
    messages = [
        Message("system", ["Be brief."]),
        Message("user", ["LAST" if last == "user" else "Hi."]),
        *turns[last],
    ]
    before = prompt(model, messages + [Message("user", ["Go."])] * (last == "assistant"), tools=TOOLS)
    after = prompt(model, [*messages, Message("system", ["Be kind."])], tools=TOOLS)
    assert after.startswith(before[: before.index("LAST") + 4])
    assert after.index("LAST") < after.index("Be kind.")


def test_a_history_that_the_template_takes_is_not_rewritten(under):
    model = under("", CHATML)
    messages = [Message(role, [role]) for role in ("assistant", "system", "user", "system")]
    assert prompt(model, messages).count("<|im_start|>") == 5


def test_results_follow_their_calls_in_the_calls_order():
    calls = [Call("a", "f", "{}"), Call("a", "g", '{"x": "\\ud83c"}'), Call("b", "h", "[1]")]
    results = [Message("tool", [text], call_id=call_id) for call_id, text in ("b3", "a1", "a2", "a4")]
    made, *rest = template_messages([Message("assistant", calls=calls), Message("user", ["Wait."]), *results])
    arguments = [call["function"]["arguments"] for call in made["tool_calls"]]
    assert arguments == [{}, {"x": "\ufffd"}, {"invalid_arguments": "[1]"}]
    assert [(each.get("name"), each["content"]) for each in rest] == [
        *zip("fgh", "123", strict=True),
        (None, "Wait.\n\nA tool's result:\n4"),
    ]
    assert [each["tool_call_id"] for each in rest[:3]] == [call["id"] for call in made["tool_calls"]]
    assert len({call["id"] for call in made["tool_calls"]}) == 3


def shown_arguments(text):
    [message] = template_messages([Message("assistant", calls=[Call("a", "f", text)])])
    return message["tool_calls"][0]["function"]["arguments"]


def test_arguments_that_are_cut_off_anywhere_are_read_as_far_as_they_go():
    whole = {"path": "a", "all": [True, False, None, 0, -1.5e-30, {}], "text": 'é "\\\n🌊', "last": {"n": 12}}
    text = json.dumps(whole)
    for end in range(len('{"path": "a'), len(text)):
        assert shown_arguments(text[:end]).get("path") == "a", text[:end]
    assert shown_arguments(text[:-1]) == whole


@pytest.mark.parametrize("rest", [' "b": 2}', ' "b', " x", "} and", ", b", ",}", ', "b": [1 2', ', "b": tx'])
def test_arguments_with_another_fault_are_shown_whole(rest):
    text = '{"a": 1' + rest
    assert shown_arguments(text) == {"invalid_arguments": text}


def test_only_a_picture_that_a_person_has_just_sent_is_refused():
    picture = Message("user", ["See: ", Attachment("image", "there")])
    with pytest.raises(RequestError, match="there is 'image'"):
        template_messages([picture])
    for messages in ([picture, Message("user", ["Never mind."])], [Message("tool", ["chart.png"]), picture]):
        assert "See: [image left out" in template_messages(messages)[0]["content"]


@pytest.mark.parametrize(
    ("effort", "level"),
    [(None, "medium"), ("high", "high"), ("low", "low"), ("max", "high"), ("none", "low")],
)
def test_an_effort_reaches_a_template_that_has_levels(under, effort, level):
    assert f"Reasoning: {level}\n" in prompt(under("openai-gpt-oss-120b"), chat("hi").messages, effort=effort)


def test_an_effort_becomes_one_that_a_strict_template_knows(under):
    strict = "{% if reasoning_effort | default('none') not in ['none', 'high'] %}"
    strict += "{{ raise_exception('No') }}{% endif %}"
    model = under("", strict + "{{ reasoning_effort }}" + CHATML)
    levels = [
        prompt(model, chat("hi").messages, effort=effort)[3:7] for effort in ("minimal", "none", "xhigh")
    ]
    assert levels == ["high", "none", "high"]


def test_a_seed_of_minus_one_is_drawn_anew(under):
    asked = query([[1]] * 3, SamplingParams(seed=-1))
    assert len({request.seed for request in make_requests(under("", CHATML), asked)}) == 3
