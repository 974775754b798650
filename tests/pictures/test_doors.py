"""A picture gives one answer by every door, and a bad one gets the same refusal."""

import base64
import json
import socket
from dataclasses import replace

import pytest
from PIL import Image

from longstride import LLM, OptionError, RequestError, SamplingParams, answer_rows
from longstride.cli.pictures import typed_paths
from longstride.protocols import limits
from longstride.protocols.body import picture_bytes
from longstride.protocols.python import chat_query
from longstride.session.pictures import MAX_PICTURES, MAX_TOTAL_PIXELS
from tests.batch import jobs
from tests.cli.conftest import longstride, start  # noqa: F401
from tests.cluster.fleets import Fleet, loaded, on_calls, told
from tests.pictures.test_files import png_that_claims
from tests.server.harness import CHAT, MESSAGES, RESPONSES, Server, user
from tests.support.queries import events_of, run
from tests.support.vision import SLOT, data_url, file_of, noise, turn

PICTURE = noise(40, 56)
PNG, OTHER = file_of(PICTURE), file_of(noise(40, 56, 1))
ASK, LENGTH = "What is it?", 12
GREEDY = SamplingParams(temperature=0, max_tokens=LENGTH)
OLLAMA = {"temperature": 0, "num_predict": LENGTH}


@pytest.fixture(scope="module")
def folder(saved):
    return saved("qwen3.5")[1]


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(folder, threads=1) as llm:
        yield llm


@pytest.fixture(scope="module")
def server(folder):
    with Server(folder, "--threads", "1") as server:
        yield server


@pytest.fixture(scope="module")
def expected(llm):
    [own], [other] = (llm.chat([turn(picture, ASK)], GREEDY) for picture in (PNG, OTHER))
    assert own.text.strip() and own.text != other.text
    return own


def block(route, source):
    """A picture as each protocol writes it. `source` is a file's bytes, or an address."""
    url = source if isinstance(source, str) else data_url(source)
    if route == MESSAGES:
        inline = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
        return {"type": "image", "source": {"type": "url", "url": url} if url is source else inline}
    if route == RESPONSES:
        return {"type": "input_image", "image_url": url, "detail": "auto"}
    return {"type": "image_url", "image_url": {"url": url}}


def question(route, *sources):
    text = {"type": "input_text" if route == RESPONSES else "text", "text": ASK}
    return user([*(block(route, source) for source in sources), text])


def body(route, messages):
    if route == RESPONSES:
        return {"input": messages, "max_output_tokens": LENGTH, "temperature": 0}
    return {"messages": messages, "max_tokens": LENGTH, "temperature": 0}


def test_python_takes_a_path_bytes_or_an_image(llm, expected, tmp_path):
    (path := tmp_path / "a photo.png").write_bytes(PNG)
    for given in (path, str(path), bytearray(PNG), PICTURE, Image.open(path), data_url(PNG)):
        forms = [turn(ASK) | {"images": [given]}, *user([{"type": "image", "image": given}, ASK])]
        assert [each.text for each in llm.chat([[form] for form in forms], GREEDY)] == [expected.text] * 2


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("absent.png", r"content\[0\], 'absent.png', cannot be read: No such file"),
        ("http://localhost/cat.png", "is a URL"),
        (object(), "a path, bytes or a Pillow image"),
        (PNG[:-200], "cut short"),
    ],
    ids=["path", "URL", "object", "bytes"],
)
def test_python_says_what_is_wrong(llm, given, cause):
    with pytest.raises(RequestError, match=cause):
        llm.chat(user([{"type": "image", "image": given}]), GREEDY)


def test_a_user_cannot_write_a_slot(llm):
    [result] = llm.chat([turn("<|image_pad|>", PNG, "<|vision_start|><|image_pad|>")], GREEDY)
    assert result.prompt_token_ids.count(SLOT) == 5 * 7


def test_the_official_clients(server, expected):
    asked = {"model": "any", **body(CHAT, question(CHAT, PNG))}
    assert server.openai.chat.completions.create(**asked).choices[0].message.content == expected.text
    asked = {"model": "any", **body(RESPONSES, question(RESPONSES, PNG))}
    assert server.openai.responses.create(**asked).output_text == expected.text
    asked = {"model": "any", "messages": question(MESSAGES, PNG)}
    reply = server.anthropic.messages.create(**asked, max_tokens=LENGTH, extra_body={"temperature": 0})
    assert reply.content[0].text == expected.text
    assert server.anthropic.messages.count_tokens(**asked).input_tokens == len(expected.prompt_token_ids)
    messages = [{"role": "user", "content": ASK, "images": [PNG]}]
    assert server.ollama.chat("any", messages, options=OLLAMA).message.content == expected.text
    assert server.ollama.generate("any", ASK, images=[PNG], options=OLLAMA).response == expected.text


def test_the_model_is_listed_as_one_that_sees(server):
    [card] = server.send("/v1/models").json["data"]
    assert "vision" in card["capabilities"]
    assert "vision" in server.ollama.show(card["id"]).capabilities


def test_ollamas_context_brings_back_no_slots(server, llm):
    context = server.ollama.generate("any", ASK, images=[OTHER], options=OLLAMA).context
    assert SLOT in context
    answers = [
        server.ollama.generate("any", ASK, images=[picture], context=given, options=OLLAMA)
        for picture, given in ((PNG, context), (PNG, [t for t in context if t != SLOT]), (OTHER, context))
    ]
    assert answers[0].context == answers[1].context != answers[2].context


def after_a_call(route, source):
    result = [block(route, source)]
    if route == RESPONSES:
        call = {"type": "function_call", "call_id": "c", "name": "look", "arguments": "{}"}
        return [*user(ASK), call, {"type": "function_call_output", "call_id": "c", "output": result}]
    if route == MESSAGES:
        call = {
            "role": "assistant",
            "content": [{"type": "tool_use", "id": "c", "name": "look", "input": {}}],
        }
        return [*user(ASK), call, *user([{"type": "tool_result", "tool_use_id": "c", "content": result}])]
    call = {"id": "c", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    answer = {"role": "tool", "tool_call_id": "c", "content": result}
    return [*user(ASK), {"role": "assistant", "tool_calls": [call]}, answer]


def test_a_tools_result_may_be_a_picture(server, llm):
    [own], [other], [broken] = (llm.chat(after_a_call(CHAT, each), GREEDY) for each in (PNG, OTHER, b"?"))
    assert own.prompt_token_ids.count(SLOT) == 5 * 7 and own.text != other.text
    assert "left out: it is not a PNG" in bytes(t for t in broken.prompt_token_ids if t < 128).decode()
    for route in (CHAT, RESPONSES, MESSAGES):
        reply = server.post(route, body(route, after_a_call(route, PNG)))
        assert json.dumps(own.text) in json.dumps(reply)


@pytest.mark.parametrize("route", [CHAT, RESPONSES, MESSAGES])
def test_no_address_is_followed_and_no_bad_file_is_read(server, route, tmp_path):
    (path := tmp_path / "secret.png").write_bytes(PNG)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        addresses = f"http://127.0.0.1:{listener.getsockname()[1]}/a.png", str(path), path.as_uri()
        causes = dict.fromkeys(addresses, "fetches no URL and opens no path")
        causes |= {PNG[:-200]: "cut short", png_that_claims(12_000, 12_000): "12000 x 12000 pixels"}
        for source, cause in causes.items():
            reply = server.send(route, body(route, question(route, source)))
            assert (reply.status, cause in reply.text, "[0].content[0]" in reply.text) == (400, True, True)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert "Warning" not in server.log


def test_the_limits_of_one_conversation(server):
    too_much = {
        MAX_PICTURES: [PNG] * (MAX_PICTURES + 1),
        MAX_TOTAL_PIXELS: [png_that_claims(8000, 8000)] * 17,
    }
    for limit, pictures in too_much.items():
        reply = server.send(CHAT, body(CHAT, question(CHAT, *pictures)))
        assert (reply.status, f"the limit is {limit}" in reply.text) == (400, True)


def test_only_pictures_may_take_a_body_past_its_limit(server, expected):
    large = PNG + bytes(limits.HISTORY_BYTES)  # decoders ignore what follows a file's end
    first = server.post(RESPONSES, body(RESPONSES, question(RESPONSES, large)))
    assert first["output"][0]["content"][0]["text"] == expected.text
    server.post(RESPONSES, body(RESPONSES, user("Why?")) | {"previous_response_id": first["id"]})
    encoded = base64.b64encode(large[: limits.BODY_BYTES]).decode()
    assert server.ollama.generate("any", ASK, images=[PNG, encoded], options=OLLAMA).response
    assert server.send(CHAT, body(CHAT, user(encoded))).status == 413


def test_only_long_strings_count_as_pictures():
    long = "A" * 5000
    for counted in ({"url": long}, {"source": {"data": long}}, {"images": ["AA", long]}):
        assert picture_bytes(json.dumps(counted, indent=1).encode()) > len(long)
    nested = json.dumps({"url": long})
    for other in (
        {"text": long},
        {"text": nested},
        {"images": [""] * 5000},
        {"images": ['"', [0] * 5000, ""]},
    ):
        assert picture_bytes(json.dumps(other).encode()) == 0


def test_run_and_chat(longstride, folder, server, llm, expected, tmp_path):  # noqa: F811
    (tmp_path / "a photo.png").write_bytes(PNG)
    flags = "--temperature", 0, "--max-tokens", LENGTH
    code, out, err = longstride("run", folder, "--image", "a photo.png", "-p", ASK, *flags)
    assert (code, out.removesuffix("\n")) == (0, expected.text), err
    history = [turn(PNG, ASK), turn(expected.text, role="assistant"), turn("Why?")]
    lines = f"/image a photo.png\n/image\n/image 'a photo.png'\n{ASK}\nWhy?\n/image absent.png\n".encode()
    code, out, err = longstride("chat", "--url", server.url, *flags, stdin=lines)
    assert (code, out) == (2, f"{expected.text}\n{llm.chat(history, GREEDY)[0].text}\n"), err
    assert "'absent.png' cannot be read: No such file" in err


def test_a_table_names_its_pictures_from_its_own_folder(folder, expected, tmp_path, tiny_folder):
    (tmp_path / "a.png").write_bytes(PNG)
    (source := tmp_path / "in.csv").write_text("id,Photo\n1,a.png\n2,absent.png\n3,\n4,in.csv\n")
    settings = {"template": ASK, "image_columns": ["photo"], "temperature": 0, "max_tokens": LENGTH}
    first, *others = jobs.run_job(folder, source, output := tmp_path / "out.jsonl", **settings)
    assert jobs.text_of(first) == expected.text
    for record, cause in zip(
        others, ("'absent.png', cannot be read", "no picture in", "not a PNG"), strict=True
    ):
        assert cause in record["error"]["message"]
    (tmp_path / "a.png").write_bytes(OTHER)
    with pytest.raises(OptionError, match=r"the picture 'a\.png' of line 2 has changed"):
        jobs.run_job(folder, source, output, **settings)
    (tmp_path / "a.png").unlink()
    assert jobs.run_job(folder, source, output, **settings) == [first, *others]
    (tmp_path / "a.png").write_bytes(PNG)
    assert jobs.run_job(folder, source, output, **settings) == [first, *others]
    with pytest.raises(OptionError, match="--image-column has changed"):
        jobs.run_job(folder, source, output, **settings | {"image_columns": ["photo", "id"]})
    with pytest.raises(RequestError, match="no column 'scan' for --image-column"):
        jobs.run_job(folder, source, tmp_path / "new.jsonl", **settings | {"image_columns": ["scan"]})
    with pytest.raises(OptionError, match="a model that reads pictures"):
        jobs.run_job(tiny_folder, source, tmp_path / "new.jsonl", **settings)
    rows = [{"photo": tmp_path / "a.png", "question": ASK}]
    [row] = answer_rows(
        rows, "{question}", model=folder, image_column="photo", temperature=0, max_tokens=LENGTH
    )
    assert row["answer"] == expected.text


def test_a_batch_line_has_its_pictures_inline_as_for_a_server(folder, expected, tmp_path):
    (path := tmp_path / "a.png").write_bytes(PNG)
    lines = [body(CHAT, question(CHAT, each)) for each in (PNG + bytes(limits.BODY_BYTES), str(path))]
    inline, named = jobs.run_job(folder, jobs.write(tmp_path / "in.jsonl", lines), tmp_path / "out.jsonl")
    assert jobs.text_of(inline) == expected.text
    assert "opens no path" in named["error"]["message"]


def test_replicas_hand_over_an_answer_to_a_picture(folder, expected):
    def asking(picture):
        return replace(chat_query([turn(picture, ASK)], GREEDY, {}), streamed=True)

    with loaded(folder, folder) as replicas:
        fleet = Fleet(replicas, on_calls(0, after=1))
        backend = fleet.backend()
        _, [answer] = told(run(events_of(backend.generate(asking(PNG)))))
        assert (answer.token_ids, sorted(fleet.asked)) == (expected.token_ids, ["a", "b"])
        assert run(backend.tokenize(asking(PNG).prompts[0])) == expected.prompt_token_ids
        with pytest.raises(RequestError, match=r"content\[0\] is damaged") as caught:
            run(events_of(backend.generate(asking(PNG[:-200]))))
        assert caught.value.code == "invalid_image"


def test_files_dragged_onto_a_terminal():
    assert typed_paths(r"my\ cat.png 'your dog.png'") == ["my cat.png", "your dog.png"]
    assert typed_paths("Ann's.png") == ["Ann's.png"]
