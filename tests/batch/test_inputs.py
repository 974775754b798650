"""Input files as people save them, and templates."""

import codecs
import csv
import gzip
import io
import json
import tempfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from longstride import RequestError
from longstride.batch import json_items
from longstride.batch.items import MAX_CHARACTERS
from longstride.batch.requests import custom_id, read_request
from longstride.batch.source import Source
from longstride.batch.template import Template

TEXTS = ["plain", 'é漢🦊, "quoted"; {id} \\', "two\nlines\tand\u2028more ]}"]
ROWS = [[f"r{number}", text] for number, text in enumerate(TEXTS)]
OBJECTS = [{"custom_id": name, "prompt": text} for name, text in ROWS]
LINES = "".join(json.dumps(fields, ensure_ascii=False) + "\n" for fields in OBJECTS)


def table(header=("id", "full_text"), rows=ROWS, **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows([header, *rows])
    return text.getvalue()


SAVED = {
    "clean": str.encode,
    "BOM": lambda text: codecs.BOM_UTF8 + text.encode(),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 BE": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "no last newline": lambda text: text.rstrip("\n").encode(),
    "blank lines": lambda text: f"\n \n{text}\n\t\n\x1a".encode(),
}
JSON_FORMS = {
    "lines": LINES,
    "files joined": LINES.replace("\n", "\n\ufeff", 1),
    "commas": LINES.replace("\n", ",\n"),
    "letter case": LINES.replace("prompt", "Prompt").replace("custom_id", "ID"),
    "array": json.dumps(OBJECTS),
    "indented array": json.dumps(OBJECTS, indent=2, ensure_ascii=False),
    "indented objects": "\n".join(json.dumps(fields, indent=2) for fields in OBJECTS),
}
TABLE_FORMS = {
    "commas": table(),
    "semicolons": table(delimiter=";"),
    "tabs": table(delimiter="\t"),
    "bars": table(delimiter="|"),
    "all quoted": table(quoting=csv.QUOTE_ALL),
    "header": table((" ID", "Full Text\xa0")),
    "hint": "sep=;\n" + table(delimiter=";"),
    "title": "Export,\n,\n" + table(),
    "empty rows and columns": table(("id", "full_text", ""), [*([*row, ""] for row in ROWS), [""] * 3]),
    "spaces": table().replace("d,f", "d, f").replace("0,", "0, ").replace("1,", "1, ").replace("2,", "2, "),
}


@pytest.fixture
def read(tmp_path):
    """Each item's line and id, and its prompt or its error."""

    def read(data, template=None, name="input"):
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        with tempfile.TemporaryFile() as scratch:
            source = Source(tmp_path / name, scratch, template and Template(template))
            return [(item.line, custom_id(item), prompt(item, source)) for item in source.items()]

    def prompt(item, source):
        try:
            return read_request(item, source.template, raw=True).data["prompt"]
        except RequestError as error:
            return error

    return read


@pytest.mark.parametrize("saved", SAVED)
def test_every_way_of_saving_gives_the_same_requests(read, saved):
    for forms, template in ((JSON_FORMS, None), (TABLE_FORMS, "{full_text}")):
        for form, text in forms.items():
            assert [list(item[1:]) for item in read(SAVED[saved](text), template)] == ROWS, form


def test_lines_are_numbered_as_an_editor_does(read):
    assert [item[0] for item in read("\r\n" + table(rows=ROWS[::-1]), "{id}")] == [3, 5, 6]
    assert [item[0] for item in read(JSON_FORMS["indented array"])] == [2, 6, 10]
    assert [item[0] for item in read(LINES.replace("\n", "\n\n"))] == [1, 3, 5]


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    st.lists(
        st.dictionaries(st.text('\\"[]{},\n', max_size=3), st.lists(st.text('\\"]},a'), max_size=2)),
        max_size=4,
    ),
    st.sampled_from([None, 1]),
    st.integers(1, 9),
)
def test_an_array_is_read_whole_wherever_its_chunks_end(objects, indent, chunk):
    text = json.dumps(objects, indent=indent)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_items, "_CHUNK", chunk)
        items = list(json_items.read_json(io.StringIO(text), text, "input"))
    assert [(item.fields, item.fault) for item in items] == [(fields, None) for fields in objects]


BAD_JSON = {
    "at column 12": b'{"prompt": "hi',
    "Extra data": b'{"prompt": "a"}{"prompt": "b"}',
    "Windows-1252": b'{"prompt": "caf\xe9"}',
    "must be a JSON object": b'["hi"]',
    "nested too deeply": b"[" * 100_000,
    "too many digits": b'{"n": %s}' % (b"1" * 5000),
    "needs prompt": b'{"text": "hi"}',
    "must be a string": b'{"prompt": 5}',
    "is empty": b'{"prompt": ""}',
    "both prompt and messages": b'{"prompt": "a", "messages": []}',
    "url must be one of": b'{"url": "/v1/moderations", "body": {}}',
    "method must be POST": b'{"method": "GET", "url": "/v1/completions", "body": {}}',
    "over the limit": b'{"prompt": "%s"}' % (b"a" * 2 * MAX_CHARACTERS),
}
BAD_ROWS = {
    "not closed": b'2,"open',
    "not doubled": b'2,"say "hi" now"',
    "with a ',' in it": b"2,one,two",
    "line break": b"2",
    "Windows-1252": b"2,caf\xe9",
    "over the limit": b"2," + b"a" * 2 * MAX_CHARACTERS,
}


def spoils_only_itself(items, first_line, cause):
    before, bad, *after = items
    assert (bad[0], cause in str(bad[2])) == (first_line + 1, True), bad
    assert [(item[0] - first_line, item[2]) for item in (before, *after)] == [(0, "a"), (2, "b"), (3, "c")]


@pytest.mark.parametrize("cause", BAD_JSON)
def test_a_bad_line_spoils_only_itself(read, cause):
    lines = b'{"prompt": "a"}\n%s\n{"prompt": "b"}\n{"prompt": "c"}' % BAD_JSON[cause]
    spoils_only_itself(read(lines), 1, cause)


@pytest.mark.parametrize("template", [None, "{prompt}"])
def test_a_bad_first_line_spoils_only_itself_in_a_file_with_no_suffix(read, template):
    bad, *rest = read('ompt": "cut"}\n' + LINES, template)
    assert "not valid JSON" in str(bad[2])
    assert [item[2] for item in rest] == TEXTS


@pytest.mark.parametrize("cause", BAD_ROWS)
def test_a_bad_row_spoils_only_itself(read, cause):
    spoils_only_itself(read(b'id,text\n1,a\n%s\n3,b\n4,"c"' % BAD_ROWS[cause], "{text}"), 2, cause)


@pytest.mark.parametrize("cause", ["must be a JSON object", "Windows-1252", "over the limit"])
def test_a_bad_element_spoils_only_itself(read, cause):
    array = b'[{"prompt": "a"},\n%s,\n{"prompt": "b"},\n{"prompt": "c"},]' % BAD_JSON[cause]
    spoils_only_itself(read(array), 1, cause)


@pytest.mark.parametrize(
    ("data", "prompts"),
    [
        ("prompt\nHello, world; again\n", ["Hello, world; again"]),
        ('id\tprompt\n1\t"Hi" she said\n2\t"open\n', ['"Hi" she said', '"open']),
        ("id,prompt\n1, indented\n", [" indented"]),
        ('prompt\n{"a": 1}\n', ['{"a": 1}']),
    ],
    ids=["one column", "tabs without quoting", "leading space", "JSON"],
)
def test_text_in_cells_stays_as_it_is(read, data, prompts):
    assert [item[2] for item in read(data)] == prompts


@pytest.mark.parametrize(
    ("data", "template", "cause"),
    [
        (table(), "{txet}", "no column 'txet' for the template, among 'id', 'full_text'"),
        (table(delimiter=";"), "{txet}", "among 'id', 'full_text'"),
        ("id,word\n1,text\n2,b\n", "{text}", "no column 'text'"),
        (table(("Text", "TEXT")), "{text}", "fits both 'Text' and 'TEXT'"),
        (table(("text", "text")), "{text}", "fits both"),
        (table(), "{full_text:>9}", "names no column"),
        (table(), "Summarise", "names no column"),
        (table(), None, "needs a --template"),
        ("id,café\n1,a".encode("cp1252"), "{café}", "Windows-1252"),
        (LINES.encode("utf-16-le"), None, "unmarked UTF-16"),
        (gzip.compress(LINES.encode()), None, "gzip"),
        (b"PK\x03\x04", "{text}", "Excel"),
        (json.dumps(OBJECTS)[:-1], None, "before its array is closed"),
        ('[\n{"prompt": "a"},\n{"prompt": "b",\n{"prompt": "c"}', None, "starts on line 3"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_read_gets_its_cause(read, data, template, cause):
    with pytest.raises(RequestError, match=cause):
        read(data, template)


@pytest.mark.parametrize(
    ("template", "prompt"),
    [
        ("{a} {b}", "{b} %s \\1 {0} x"),
        ('{"k": {"v": {b}}} {} {0} }{', '{"k": {"v": x}} {} {0} }{'),
        ("{b:>9} {b!r} {b.__class__} {b[0]} %(b)s $b {b}", "{b:>9} {b!r} {b.__class__} {b[0]} %(b)s $b x"),
        ("{{b}} {{other}} { B }", "{b} {other} x"),
        ("{price ($)}|{none}|{list}", '1.5||["é", true]'),
    ],
)
def test_braces_and_specifiers_stay_text(read, template, prompt):
    fields = {"a": "{b} %s \\1 {0}", "b": "x", "Price ($)": 1.5, "none": None, "list": ["é", True]}
    assert read(json.dumps(fields), template)[0][2] == prompt
