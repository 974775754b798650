"""Input files as people save them, and templates."""

import codecs
import csv
import gzip
import io
import json
import re
import tempfile
import zipfile
from contextlib import ExitStack
from datetime import datetime

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from openpyxl import Workbook

from longstride import OptionError, RequestError
from longstride.batch import csv_items, json_items
from longstride.batch.items import MAX_CHARACTERS
from longstride.batch.requests import custom_id, read_request
from longstride.batch.source import InputFile, Source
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
    "UTF-32": lambda text: text.encode("utf-32"),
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
    "title that names a column": "Full text\n" + table(),
    "title with a comma": "Full text, May 2024\n" + table(delimiter=";"),
    "title with a year": "Full text,2024\n" + table(),
    "padded title": "Full text,,\n,,\n" + table(("id", "full_text", "n"), [[*row, 1] for row in ROWS]),
    "title as wide as the table": "Export, May 2024\n,\n" + table(),
    "last cells left out": table(("id", "full_text", "note")),
    "empty rows and columns": table(("id", "full_text", ""), [*([*row, ""] for row in ROWS), [""] * 3]),
    "spaces": table().replace("d,f", "d, f").replace("0,", "0, ").replace("1,", "1, ").replace("2,", "2, "),
}


@pytest.fixture
def read(tmp_path):
    """Each item's line and id, and its prompt or its error."""

    def read(data, template=None, name="input", **options):
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        with ExitStack() as files:
            source = Source(
                InputFile(tmp_path / name, **options),
                lambda: files.enter_context(tempfile.TemporaryFile()),
                template and Template(template),
            )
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
        items = list(json_items.read_json(io.StringIO(text), text))
    assert [(item.fields, item.fault) for item in items] == [(fields, None) for fields in objects]


BAD_JSON = {
    "at column 12": b'{"prompt": "hi',
    "not valid JSON": b'{"prompt": hi}',
    "Extra data": b'{"prompt": "a"}{"prompt": "b"}',
    "--encoding cp1252": b'{"prompt": "caf\xe9"}',
    "must be a JSON object": b'["hi"]',
    "nested too deeply": b"[" * 100_000,
    "too many digits": b'{"n": %s}' % (b"1" * 5000),
    "needs prompt": b'{"text": "hi"}',
    "must be a string": b'{"prompt": 5}',
    "is empty": b'{"prompt": ""}',
    "both prompt and messages": b'{"prompt": "a", "messages": []}',
    "url must be one of": b'{"url": "/v1/moderations", "body": {}}',
    "method must be POST": b'{"method": "GET", "url": "/v1/completions", "body": {}}',
    "over the limit": b'{"prompt": "%s"}' % (b"a" * MAX_CHARACTERS),
}
BAD_ROWS = {
    "not closed": b'2,"open',
    "not doubled": b'2,"say "hi" now"',
    "with a ',' in it": b"2,one,two",
    "line break": b"2",
    "repeats the header": codecs.BOM_UTF8 + b"ID,Text",
    "--encoding cp1252": b"2,caf\xe9",
    "over the limit": b"2," + b"a" * MAX_CHARACTERS,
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


@pytest.mark.parametrize("cause", ["not valid JSON", "--encoding cp1252", "over the limit"])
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
        ("Prompt\n\nprompt\nHi\nprompt\n", ["Hi", "prompt"]),
        ("id,prompt\n1,prompt\n", ["prompt"]),
        ("Export\nprompt\nHi\n", ["Hi"]),
        ("prompt\nHi\nKind, prompt, cheap\nBad\n", ["Hi", "Kind, prompt, cheap", "Bad"]),
        ('prompt\n"Hi\nKind; prompt"\n', ["Hi\nKind; prompt"]),
        ("Prompt\nprompt,note\nHi\n", ["Hi"]),
        ('Prompt\nMay\nid,prompt\n1,"a\nb\nc\nd"\n', ["a\nb\nc\nd"]),
    ],
    ids=[
        "one column",
        "tabs without quoting",
        "leading space",
        "JSON",
        "title",
        "a column's name",
        "short title",
        "a column's name in a list",
        "a column's name in a quoted cell",
        "title over short rows",
        "title over long cells",
    ],
)
def test_text_in_cells_stays_as_it_is(read, data, prompts):
    assert [item[2] for item in read(data)] == prompts


@pytest.mark.parametrize(
    ("data", "template", "cause"),
    [
        (table(), "{txet}", "no column 'txet' for the template, among 'id', 'full_text'"),
        (table(delimiter=";"), "{txet}", "among 'id', 'full_text'"),
        ("id,word\n1,text\n2,b\n", "{text}", "no column 'text'.*If line 2 is the header"),
        ("café,text\n1,a".encode("cp1252"), "{text}", "Line 1: The header .*--encoding"),
        ('id\ttext\tnote\n1\t"best tv\n2\tfine\n3\tit is 55"\n', "{text}", "Line 2: .*--no-quotes"),
        ('id,text\n1,"Big\nat 55" wide\nand, alas, heavy"\n2,fine', "{text}", "Line 2: .*not doubled"),
        ('id,text\n1,"Big\nso, 55" wide"\n2,fine', "{text}", "Line 2: .*not doubled"),
        (table(("Text", "TEXT")), "{text}", "fits both 'Text' and 'TEXT'"),
        (table(("text", "text")), "{text}", "fits both"),
        (table(), "{full_text:>9}", "names no column"),
        (table(), "Summarise", "names no column"),
        (table(), None, "needs a --template"),
        ("id,café\n1,a".encode("cp1252"), "{café}", "Windows-1252"),
        (gzip.compress(LINES.encode()), None, "not UTF-8 text.*such as .xls or .gz"),
        (b"PK\x05\x06" + bytes(18), "{text}", "zip archive, but no workbook"),
        (json.dumps(OBJECTS)[:-1], None, "Line 1: Its array is not closed"),
        (json.dumps(OBJECTS)[:-1] + ",\n", None, "Line 2: The file ends before its array is closed"),
        ('[\n{"prompt": "a"},\n{"prompt": b}, {"prompt": "c"}]', None, "Line 3: It is not valid JSON"),
        ('id\ttext\n1\t"best tv\n2\tfine\n3\tit is 55"\n4\tok\n', "{text}", "Line 2: .*line 4.*--no-quotes"),
        (
            'id,text\n1,"She said "no" and left.\nLater, she came\nBob"\n2,fine',
            "{text}",
            "Line 2: .*not doubled",
        ),
        ('id,text\n1,"It is 55" wide\nand, alas, heavy"\n2,fine', "{text}", "Line 2: .*not doubled"),
        ('id\ttext\n1\t"Say "no" now\nor never"\n2\tfine', "{text}", "Line 2: .*not doubled"),
        (table(("id", "Price (USD)")), "{id} {Price (EUR)}", "no column 'Price .EUR.'"),
        (table(("id", "2024 sales, net")), "{id} {2024 sale, net}", "no column '2024 sale, net'"),
        (table(), "{id} {user.name}", "no column 'user.name'"),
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
        ("{b:>9} {list!r} {yes|no} {a, b} %(b)s $b {b}", "{b:>9} {list!r} {yes|no} {a, b} %(b)s $b x"),
        ('{{b.c}} {{f(x)}} {{"k": 1}} {"list"} {b}', '{b.c} {f(x)} {{"k": 1}} {"list"} x'),
        ("{user.name} {User.Home.Town}", "Ada Leeds"),
        ("{{b}} {{other}} { B }", "{b} {other} x"),
        ("{price ($)}|{none}|{list}", '1.5||["é", true]'),
    ],
)
def test_braces_and_specifiers_stay_text(read, template, prompt):
    fields = {"a": "{b} %s \\1 {0}", "b": "x", "Price ($)": 1.5, "none": None, "list": ["é", True]}
    fields["user"] = {"name": "Ada", "home": {"town": "Leeds"}}
    assert read(json.dumps(fields), template)[0][2] == prompt


@pytest.mark.parametrize("name", ["user.nme", "b.__class__", "b[0]"])
def test_a_path_that_leads_nowhere_is_an_error(read, name):
    [(_, _, error)] = read('{"b": "x", "user": {"name": "Ada"}}', f"{{b}} {{{name}}}")
    assert f"no field {name!r}" in str(error)


@pytest.mark.parametrize(
    ("data", "options", "prompts"),
    [
        ("id,text\n1,café €".encode("cp1252"), {"encoding": "cp1252"}, ["café €"]),
        ("text,id\né,1".encode("utf-8-sig"), {"encoding": "utf-8"}, ["é"]),
        ('"text","id"\n"é","1"'.encode("utf-8-sig"), {"encoding": "utf-8"}, ["é"]),
        ("id:text\n1:a,b", {"delimiter": ":"}, ["a,b"]),
        ('id\ttext\n1\t"tv\n2\tfine\n3\t55"', {"quotes": False}, ['"tv', "fine", '55"']),
        ('id\ttext\n1\t"tv\n2\tfine\n3\t55"', {"quotes": True}, ["tv\n2\tfine\n3\t55"]),
    ],
    ids=str,
)
def test_options_settle_what_is_ambiguous(read, data, options, prompts):
    assert [item[2] for item in read(data, "{text}", **options)] == prompts


@pytest.mark.parametrize(
    "options", [{"encoding": "latin-99"}, {"encoding": "hex"}, {"delimiter": ";;"}], ids=str
)
def test_a_bad_option_is_named(read, options):
    with pytest.raises(OptionError, match=f"--{min(options)}"):
        read(table(), "{id}", **options)


def test_a_quote_joins_no_rows_of_a_tsv_with_one_column(read):
    with pytest.raises(RequestError, match=r"Line 2: .*line 4.*--no-quotes"):
        read('text\n"best tv\nfine\nit is 55"\nok\n', "{text}", "in.tsv")


def test_each_of_several_badly_quoted_rows_spoils_only_itself(read):
    items = read('id,text\n1,"a "b" c"\n2,fine\n3,"5" tv"\n4,"two\nlines"\n', "{text}")
    assert [isinstance(item[2], str) and item[2] for item in items] == [False, "fine", False, "two\nlines"]


def test_a_closing_fence_is_no_request(read):
    row, fence = read("```csv\ntext,id\na,1\n```\n", "{text}")
    assert (row, fence[0], "Markdown" in str(fence[2])) == ((3, "1", "a"), 4, True)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_half_an_emoji_in_utf_16_spoils_only_its_row(read, encoding):
    data = "\ufeffid,text\n1,a\n2,cut \ud83d\n3,b\n4,c\n".encode(encoding, "surrogatepass")
    spoils_only_itself(read(data, "{text}"), 2, "not of the file's encoding")


def test_a_bad_last_element_spoils_only_itself(read):
    good, bad = read('[\n  {"prompt": "a"},\n  {\n    "prompt": "b",\n  }\n]\n')
    assert (good[2], bad[0], "not valid JSON" in str(bad[2])) == ("a", 3, True)


def test_a_stray_quote_is_not_followed_to_the_end_of_a_file_of_them():
    lines = iter(['2,"Hi" she said\n'] * 1000)
    assert not csv_items._may_run_on(next(lines), lines, ",")
    assert len(list(lines)) > 900


def test_a_huge_cell_of_many_lines_is_one_row(read):
    cell = ("a line, of a document " * 5 + "\n") * 40_000
    huge, fine = read(table(rows=[["1", cell], ["2", "fine"]]), "{full_text}")
    assert (huge[:2], "over the limit" in str(huge[2]), fine) == ((2, "1"), True, (40_003, "2", "fine"))


@settings(max_examples=60, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.text('a ",;\t|\n', min_size=1, max_size=6), max_size=4), st.sampled_from(",;|"))
def test_whatever_a_csv_writer_saves_is_read_back(read, texts, delimiter):
    rows = [[str(number), text] for number, text in enumerate(texts)]
    assert [list(item[1:]) for item in read(table(rows=rows, delimiter=delimiter), "{full_text}")] == rows


def test_ids_as_pandas_writes_them(read):
    lines = '{"id": 2.0, "prompt": "a"}\n{"id": 2.5, "prompt": "a"}\n{"id": NaN, "prompt": "a"}'
    assert [repr(item[1]) for item in read(lines)] == ["2", "'2.5'", "None"]


def workbook(edit=lambda book: None, **sheets):
    book, file = Workbook(), io.BytesIO()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    edit(book)
    book.save(file)
    return file.getvalue()


def test_a_workbook_gives_the_requests_of_its_csv(read):
    data = workbook(
        Notes=[["Read me"]], Data=[["Full text"], [], ["id", "Full Text"], ROWS[0], [], *ROWS[1:]]
    )
    assert read(data, "{full_text}") == [(line, *row) for line, row in zip((4, 6, 7), ROWS, strict=True)]


def test_a_workbooks_values_become_the_text_that_excel_shows(read):
    values = [7, 3.0, 0.1 + 0.2, True, datetime(2024, 2, 1), datetime(2024, 2, 1, 9, 30), "a_x000D_\nb"]
    data = workbook(lambda book: setattr(book["S"]["A2"], "number_format", "000"), S=[["v"], *zip(values)])
    texts = ["007", "3", "0.3", "TRUE", "2024-02-01", "2024-02-01 09:30:00", "a\nb"]
    assert [item[2] for item in read(data, "{v}")] == texts


def test_a_formula_gives_its_saved_value_or_a_refusal(read):
    unsaved, saved = workbook(S=[["v"], ["a"], ["=1+1"]]), io.BytesIO()
    with pytest.raises(RequestError, match="Line 3: A formula has no saved value"):
        read(unsaved, "{v}")
    with zipfile.ZipFile(io.BytesIO(unsaved)) as old, zipfile.ZipFile(saved, "w") as new:
        for name in old.namelist():
            new.writestr(name, re.sub(rb"</f><v ?(/>|></v>)", b"</f><v>2</v>", old.read(name)))
    assert [item[2] for item in read(saved.getvalue(), "{v}")] == ["a", "2"]


def test_of_several_sheets_one_must_be_chosen(read):
    data = workbook(May=[["v"], ["a"]], June=[["v"], ["b"]])
    assert read(data, "{v}", sheet="June") == [(2, None, "b")]
    for options, cause in (({}, "'May' and 'June'.*--sheet"), ({"sheet": "July"}, "no sheet 'July'")):
        with pytest.raises(RequestError, match=cause):
            read(data, "{v}", **options)
    with pytest.raises(RequestError, match="no column 'w' for the template, among 'v'"):
        read(data, "{w}")
