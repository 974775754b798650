"""The chat page, in a real Chromium against a real server.

They are all in one file because Playwright's loop holds the main thread for as long as the browser is open.
"""

import json
import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.page.browser import Proxy, chromium
from tests.server.harness import CHAT, FIXED_COSTS, Server, body_for, eventually, patched
from tests.support.models import chain, scripted_model

KEY = "open-sesame"
CONTEXT = 8192
# The prompt ends in the question's last word, which so chooses the scripted answer.
TEMPLATE = "{% for message in messages %}{{ '<|im_start|>' + message.content }}{% endfor %}"
# An endless answer lasts until it is stopped. While the gate's file exists, a long prompt stays half read.
SLOWED = """
import os, time
from longstride.engine.step import Engine
def slowed(self, step=Engine.step):
    time.sleep(0.01)
    if not (os.path.exists(os.environ["GATE"]) and any(one.cursor > 1000 for one in self.scheduler.running)):
        step(self)
Engine.step = slowed
"""
CODE = 'print("<b>&amp;</b>")'
HOSTILE = (
    "<script>window.ran = 1</script>\n\n<img src='URL/img' onerror='window.ran = 1'>\n\n",
    "a <code><img src=URL/raw onerror=window.ran=1></code> <svg onload=window.ran=1>\n\n",
    "<style>@import 'URL/css';</style><link rel=prefetch href=URL/link><iframe src=URL/frame></iframe>\n\n",
    "<meta http-equiv=refresh content='0;url=URL/meta'><form action=URL/form><input autofocus></form>\n\n",
    "![secret <img src=URL/alt>](URL/picture) ![][far]\n\n[far]: URL/reference\n\n",
    "[run](javascript:window.ran=1) [run](JaVa&#115;cript:window.ran=1) [data](data:text/html,x) ",
    "[own](/metrics) [fine](URL/fine 'a\" onmouseover=\"window.ran=1')\n\n",
    '```"><img src=URL/language>\ncode\n```\n\nThe end.',
)
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def listener():
    """Where hostile Markdown points. Nothing may ever connect to it."""
    with Proxy(None) as running:
        yield running


@pytest.fixture(scope="module")
def gate(tmp_path_factory):
    return tmp_path_factory.mktemp("gate") / "closed"


@pytest.fixture(scope="module")
def server(tmp_path_factory, listener, gate):
    table = (
        chain("hi!", "Hello", " there")
        | chain("bye!", "Good", "bye")
        | chain("code!", "# Title\n\n", "Some **bold**", " text\n\n```py", f"thon\n{CODE}", "\n```")
        | chain("think!", "<think>", "Let me see", "</think>", "Seen")
        | chain("loop!", "red ", "green ", "blue ", "red ")
        | chain("deep!", *(">" * length for length in range(400, 420)), " far down")
        | chain("attack!", *(part.replace("URL", listener.url) for part in HOSTILE))
        | {"dice!": {"1": 0.5, "2": 0.5}, "1": {"1": 0.5, "2": 0.5}, "2": {"1": 0.5, "2": 0.5}}
    )
    folder = tmp_path_factory.mktemp("page") / "scripted"
    scripted_model(folder, table, template=TEMPLATE, max_position_embeddings=CONTEXT)
    flags = "--threads", "1", "--weights", "bf16", "--max-draft", "2", "--api-key", KEY
    with Server(folder, *flags, command=patched(SLOWED, FIXED_COSTS), env={"GATE": str(gate)}) as running:
        yield running


@pytest.fixture(scope="module")
def context():
    with chromium() as browser:
        yield browser.new_context(permissions=["clipboard-read", "clipboard-write"], reduced_motion="reduce")


@pytest.fixture(scope="module")
def tab(context):
    return context.new_page()


@pytest.fixture
def page(tab, server):
    """The page with no chats, and with the key given. It may raise nothing, and break no policy."""
    faults = []

    def note(event):
        text = getattr(event, "text", None)
        if text is None or re.search("Content.Security.Policy|Trusted", text):
            faults.append(event)

    tab.on("pageerror", note)
    tab.on("console", note)
    tab.goto(f"{server.url}/health")
    forget = """async (key) => {
        localStorage.clear(); sessionStorage.clear();
        sessionStorage["longstride:/:1:key"] = JSON.stringify(key);
        await new Promise((done) => (indexedDB.deleteDatabase("longstride:/").onsuccess = done));
    }"""
    tab.evaluate(forget, KEY)
    tab.goto(server.url)
    expect(tab.get_by_label("Model")).to_have_text("scripted")
    yield tab
    tab.unroute_all()
    tab.remove_listener("pageerror", note)
    tab.remove_listener("console", note)
    assert not faults


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def send(page, text):
    """Types a message and presses Enter. Returns the request's body."""
    expect(page.locator("#send")).to_be_visible()
    page.fill("#message", text)
    with page.expect_request("**/chat/completions") as sent:
        page.press("#message", "Enter")
    return sent.value.post_data_json


def chat(page, text, answer):
    body = send(page, text)
    expect(page.locator(".answer[aria-busy=false] .text").last).to_have_text(answer)
    expect(page.locator("#send")).to_be_visible()
    return body


def configure(page, **values):
    button(page, "Settings").click()
    for name, value in values.items():
        page.fill(f"[name={name}]", value)
    button(page, "Done").click()
    expect(page.locator("#open-settings.marked")).to_be_visible()


def give_key(page, key):
    page.get_by_label("Key", exact=True).fill(key)
    page.keyboard.press("Enter")


def exported(page, trigger):
    with page.expect_download() as download:
        trigger.click()
    return Path(download.value.path()).read_text()


def with_records(page, script, argument=None):
    """Runs a function of the page's object store, and gives the result of the request that it returns."""
    wrapped = f"""(argument) => new Promise((done) => {{
        indexedDB.open("longstride:/").onsuccess = ({{ target: {{ result: database }} }}) => {{
            const transaction = database.transaction("chats", "readwrite");
            const request = ({script})(transaction.objectStore("chats"), argument);
            transaction.oncomplete = () => (database.close(), done(request.result));
        }};
    }})"""
    return page.evaluate(wrapped, argument)


def stored_questions(page):
    records = with_records(page, "(records) => records.getAll()")
    return sorted([turn["question"] for turn in record["turns"]] for record in records)


def test_a_chat_is_shown_as_markdown_and_survives_a_reload(page, server):
    chat(page, "<b>hi!", "Hello there")
    body = chat(page, "code!", re.compile(r"Title\s+Some bold text"))
    assert [message["content"] for message in body["messages"]] == ["<b>hi!", "Hello there", "code!"]
    page.fill("#message", "half a thought")
    page.reload()
    expect(page.locator(".bubble")).to_have_text(["<b>hi!", "code!"])
    expect(page.locator("#message")).to_have_value("half a thought")
    expect(page.locator(".text :is(h1, strong, figcaption)")).to_have_text(["Title", "bold", "python"])
    expect(page.locator(".figures").first).to_have_text(
        re.compile(r"tokens/s1\.\d\d tokens per step3 tokens")
    )
    button(page, "Copy code").click()
    assert page.evaluate("navigator.clipboard.readText()") == CODE
    loaded = page.evaluate("performance.getEntriesByType('resource').map((entry) => entry.name)")
    assert all(name.startswith(server.url) for name in loaded)
    page.set_viewport_size({"width": 320, "height": 600})
    assert page.evaluate("[document.documentElement, scroller].every((it) => it.scrollWidth <= 320)")
    button(page, "Chats").click()
    button(page, "New chat").click()
    expect(page.locator("#sidebar")).to_be_hidden()
    expect(page.locator("article")).to_have_count(0)
    page.set_viewport_size({"width": 1280, "height": 720})


def test_stop_frees_the_server_and_a_reload_keeps_half_an_answer(page, server):
    send(page, "loop!")
    expect(page.locator(".text")).to_contain_text("red green blue red")
    page.keyboard.press("Escape")
    expect(page.locator(".note")).to_have_text("Stopped.")
    headers = {"x-api-key": KEY}
    eventually(lambda: re.search(r"sequences_running\S* 0", server.send("/metrics", headers=headers).text))
    button(page, "Regenerate").click()
    saved = "(records) => records.getAll()"
    eventually(
        lambda: (a := with_records(page, saved)[0]["turns"][0]["answer"])["tokens"] and not a["finish"]
    )
    page.reload()
    expect(page.locator(".text")).to_contain_text("red ")
    expect(page.locator(".note")).to_have_text("Unfinished.")


def test_editing_replaces_the_last_turn_and_branches_from_an_earlier_one(page):
    def edit(text):
        page.get_by_label("Edited message").fill(text)
        page.keyboard.press("Enter")

    chat(page, "hi!", "Hello there")
    chat(page, "think!", "Seen")
    expect(page.get_by_text("Let me see")).to_be_hidden()
    page.locator("summary").last.click()
    expect(page.get_by_text("Let me see")).to_be_visible()
    page.press("#message", "ArrowUp")
    edit("bye!")
    expect(page.locator(".answer[aria-busy=false] .text")).to_have_text(["Hello there", "Goodbye"])
    button(page, "Edit").first.click()
    edit("x" * CONTEXT)
    expect(page.get_by_role("alert")).to_contain_text("too long")
    expect(page.get_by_label("Edited message")).to_have_value("x" * CONTEXT)
    edit("and bye!")
    expect(page.locator(".answer[aria-busy=false] .text")).to_have_text(["Goodbye"])
    assert stored_questions(page) == [["and bye!"], ["hi!", "bye!"]]


def test_compare_repeats_the_request_without_speculation(page):
    configure(page, system="Be brief.", max_tokens="30")
    first = chat(page, "dice!", re.compile(r"^[12]{30}\s*$"))
    assert (first["system"], first["max_tokens"]) == ("Be brief.", 30)
    configure(page, system="", temperature="0")
    with page.expect_request("**/chat/completions") as second:
        button(page, "Compare").click()
    assert second.value.post_data_json == first | {"speculate": False}
    expect(page.locator(".verdict")).to_contain_text("Identical text")
    expect(page.locator(".time")).to_have_text([re.compile(r"\d\.\d\d s")] * 2)

    another = second.value.post_data_json | {"seed": first["seed"] + 1}
    page.route("**/chat/completions", lambda route: route.continue_(post_data=another))
    button(page, "Compare").click()
    expect(page.locator(".verdict")).to_contain_text("The text differs")


def test_tokens_take_their_drafters_colours_and_a_schema_holds(page):
    configure(page, max_tokens="30")
    text = "red green blue " * 10
    chat(page, "loop!", text)
    page.get_by_role("switch").check()
    assert page.locator(".drafts").text_content() == text
    guessed = page.locator(".drafts mark.lookup").count()
    assert guessed > 5
    expect(page.locator(".legend")).to_contain_text(f"lookup {guessed}")
    page.get_by_role("switch").uncheck()
    configure(page, json_schema='{"const": "*a*"}')
    chat(page, "hi!", 'json"*a*"')


def test_hostile_markdown_neither_runs_nor_fetches(page, listener):
    chat(page, "attack!", re.compile(r"<script>window.ran = 1</script>.*The end\.", re.DOTALL))
    inside = page.locator(".text *:not(figcaption *)")
    tags = set(inside.evaluate_all("(all) => all.map((it) => it.localName)"))
    assert tags <= {"div", "p", "a", "figure", "figcaption", "pre", "code"}
    names = set(inside.evaluate_all("(all) => all.flatMap((it) => it.getAttributeNames())"))
    assert names <= {"class", "dir", "href", "target", "rel", "title"}
    links = page.locator(".text a[href]").evaluate_all("(all) => all.map((it) => it.href)")
    assert f"{listener.url}/picture" in links
    assert all(link.startswith(listener.url) for link in links)
    page.get_by_role("switch").check()
    assert page.locator(".drafts").text_content() == "".join(HOSTILE).replace("URL", listener.url)
    page.get_by_role("switch").uncheck()
    chat(page, "deep!", re.compile("far down"))
    assert (page.evaluate("window.ran"), listener.connections) == (None, 0)


def test_the_policy_stops_what_might_get_past_the_sanitiser(context, server, listener):
    tries = """async (url) => {
        const fails = (attempt) => Promise.resolve().then(attempt).then(() => false, () => true);
        const picture = Object.assign(new Image(), { src: url });
        const markup = () => (document.body.innerHTML = "<p>");
        return Promise.all([markup, () => fetch(url), () => picture.decode()].map(fails));
    }"""
    with context.new_page() as other:
        other.goto(server.url)
        assert other.evaluate(tries, listener.url) == [True] * 3
    assert listener.connections == 0


def test_a_long_prompt_shows_progress_and_a_longer_one_is_kept(page, gate):
    gate.touch()
    try:
        send(page, "p" * 1500 + "hi!")
        expect(page.locator(".note")).to_have_text(re.compile(r"Reading the prompt: 1,0\d\d of 1,502 tokens"))
        expect(page.locator("progress")).to_have_attribute("value", re.compile(r"^10\d\d$"))
    finally:
        gate.unlink()
    expect(page.locator(".text")).to_have_text("Hello there")
    expect(page.locator("progress")).to_be_hidden()
    send(page, "q" * 7000)
    expect(page.get_by_role("alert")).to_contain_text("too long for this model, which holds 8,192 tokens")
    expect(page.locator("#message")).to_have_value("q" * 7000)
    expect(page.locator("article")).to_have_count(1)


def test_a_key_a_path_prefix_and_a_lost_server(page, server):
    with Proxy(server.port) as proxy:
        page.goto(f"{proxy.url}/llm")
        expect(page.get_by_role("dialog")).to_contain_text("This server needs a key.")
        give_key(page, "wrong")
        expect(page.get_by_role("dialog")).to_contain_text("did not accept that key")
        button(page, "Cancel").click()
        send(page, "hi!")
        expect(page.get_by_role("dialog")).to_be_visible()
        expect(page.locator("#message")).to_have_value("hi!")
        give_key(page, KEY)
        expect(page.get_by_role("alert")).to_be_empty()
        page.reload()
        expect(page.get_by_label("Model")).to_have_text("scripted")
        assert KEY not in page.evaluate("JSON.stringify(localStorage)")

        send(page, "loop!")
        expect(page.locator(".text")).to_contain_text("red ")
        proxy.is_down = True
        expect(page.locator(".note")).to_have_text("The connection to the server was lost.")
        send(page, "still there?")
        expect(page.get_by_role("alert")).to_contain_text("The server cannot be reached.")
        expect(page.locator("#message")).to_have_value("still there?")
        text = exported(page, button(page, "Export all"))
        assert ("red " in text, KEY in text) == (True, False)


def test_a_model_that_is_loading_and_one_that_takes_pictures(page):
    """This model takes no pictures, so the list of models is staged. The refusal is the server's own."""
    expect(button(page, "Add a picture")).to_be_hidden()
    name = page.get_by_label("Model").input_value()
    cards = [
        {"id": name, "capabilities": ["chat", "vision"], "status": "loading"},
        {"id": "embedder", "capabilities": ["embedding"], "status": "loaded"},
    ]
    page.route("**/v1/models", lambda route: route.fulfill(json={"data": cards}))
    page.reload()
    expect(page.get_by_role("alert")).to_contain_text("still loading")
    expect(page.get_by_role("option")).to_have_text(["scripted (loading)"])
    picture = page.screenshot(clip={"x": 0, "y": 0, "width": 8, "height": 8})
    page.set_input_files("#picture-file", {"name": "a.png", "mimeType": "image/png", "buffer": picture})
    expect(page.get_by_alt_text("Picture to send")).to_be_visible()
    [part, _] = send(page, "What is this?")["messages"][0]["content"]
    assert part["image_url"]["url"].startswith("data:image/jpeg;base64,")
    expect(page.get_by_role("alert")).to_contain_text("image_url")
    expect(page.get_by_alt_text("Picture to send")).to_be_visible()


def test_two_tabs_lose_nothing(page, context):
    chat(page, "hi!", "Hello there")
    with context.new_page() as other:
        other.goto(page.url)
        give_key(other, KEY)
        chat(page, "bye!", "Goodbye")
        expect(other.locator(".text")).to_have_text(["Hello there", "Goodbye"])
        send(page, "loop!")
        expect(other.locator(".bubble")).to_have_count(3)
        # This tab now changes the chat while the first is still adding to it.
        chat(other, "think!", "Seen")
        button(page, "Stop").click()
        expect(page.locator(".note").last).to_have_text("Stopped.")
    assert {tuple(questions) for questions in stored_questions(page)} == {
        ("hi!", "bye!", "loop!"),
        ("hi!", "bye!", "loop!", "think!"),
    }


def test_a_full_quota_loses_nothing(page):
    chat(page, "hi!", "Hello there")
    button(page, "New chat").click()
    page.evaluate("""() => {
        const { put, delete: remove } = IDBObjectStore.prototype;
        IDBObjectStore.prototype.put = function () { this.transaction.abort(); };
        IDBObjectStore.prototype.delete = function (id) {
            IDBObjectStore.prototype.put = put;
            return remove.call(this, id);
        };
    }""")
    chat(page, "bye!", "Goodbye")
    expect(page.get_by_role("alert")).to_contain_text("storage is full")
    rescued = exported(page, page.get_by_role("alert").get_by_text("Export all"))
    assert (len(json.loads(rescued)["chats"]), stored_questions(page)) == (2, [["hi!"]])
    page.get_by_role("link", name="hi!").hover()
    button(page, "Delete chat").click()
    eventually(lambda: stored_questions(page) == [["bye!"]])
    button(page, "Undo").click()
    expect(page.locator("#chat-list a")).to_have_text(["bye!", "hi!"])


def test_format_1_opens_and_damaged_records_are_kept(page):
    file = Path(__file__).with_name("format_1.json")
    [good] = json.loads(file.read_text())["chats"]
    bad = [good | {"id": "damaged", "turns": [None]}, good | {"id": "later", "version": 2}]
    with_records(page, "(records, all) => all.map((each) => records.put(each))[0]", bad)
    page.reload()
    expect(page.get_by_text("A chat that cannot be read")).to_have_count(2)
    for content, message in (
        (b"\xef\xbb\xbf" + file.read_bytes(), "Chats imported: 1."),
        (file.read_bytes(), "Chats imported: 0. Already here: 1."),
        (file.read_bytes()[:-9], "not JSON, or it is cut short"),
    ):
        page.set_input_files("#import-file", {"name": "a.json", "mimeType": "text/json", "buffer": content})
        expect(page.get_by_role("alert")).to_contain_text(message)
    page.get_by_role("link", name="Say hello").click()
    expect(page.locator(".text")).to_have_text("Hello there")
    expect(page.locator(".verdict")).to_have_text("Identical text, 2.0× as fast with speculation")
    assert json.loads(exported(page, button(page, "Export all")))["chats"][1:] == bad
    unguessed = json.loads(json.dumps(good).replace('"lookup"', "null"))
    with_records(page, "(records, chat) => records.put(chat)", unguessed | {"id": page.url.split("#")[1]})
    page.reload()
    expect(page.locator(".verdict")).to_have_text("Identical text, with no token guessed")
    page.once("dialog", lambda dialog: dialog.accept())
    button(page, "Delete all").click()
    expect(page.locator("#welcome")).to_be_visible()
    assert stored_questions(page) == []


def test_the_files_need_no_key_but_pass_the_other_checks(server):
    index = server.send("/")
    assert (index.status, index.headers["content-type"]) == (200, "text/html; charset=utf-8")
    assert server.send("/", headers={"If-None-Match": index.headers["etag"]}).status == 304
    assert server.send("/page/vendor/marked-LICENSE.txt").status == 200
    assert server.send("/", headers={"Origin": "http://other.test"}).status == 403
    for path in ("/page/", "/page/../__init__.py", "/page/../v1/models", "/v1/models"):
        assert server.send(path).status == 401
    assert server.send("/", body_for(CHAT, "hi")).status == 401
