"""The table that a job writes, and the same rows from Python."""

import asyncio
import json
import zipfile
from datetime import datetime

import pandas as pd
import pytest
from openpyxl import Workbook, load_workbook
from pydantic import BaseModel

from longstride import OptionError, RequestError, answer_rows
from longstride.batch.columns import AnswerColumns
from longstride.batch.table import Table
from tests.batch.jobs import Silent, read_table, run_job, write
from tests.server.harness import COMPLETIONS, RESPONSES
from tests.support.models import chain, scripted_model

ANSWER = {"product": {"name": "=café"}, "stars": 4, "tags": ["a", "é"]}
FORMULAS = ["=1+1", "+A1", "-A1", "@SUM(A1)", "\t=1", "\r=1", " =1", "\n=1", "＝1", "-2+3+cmd|' /C x'!A0"]
QUICK = {"threads": 1, "drafters": "none"}


class Product(BaseModel):
    name: str
    price: float | None = None


class Review(BaseModel):
    product: Product | None
    stars: int
    tags: list[str]


class Tree(BaseModel):
    name: str
    parent: "Tree | None"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Answers a chat with ANSWER, and continues 1 with 23."""
    text = json.dumps(ANSWER, ensure_ascii=False)
    after_forced = chain(" ", text.removeprefix('{"product": '))  # a schema spells out the first key
    table = chain("\n", text) | after_forced | chain(*"123")
    return scripted_model(tmp_path_factory.mktemp("model"), table)


@pytest.fixture
def tabulate(model, tmp_path):
    def tabulate(lines, name="table.csv", **settings):
        source = write(tmp_path / "in", lines)
        run_job(model, source, tmp_path / "out", table=tmp_path / name, **settings)
        return read_table(tmp_path / name)

    return tabulate


def test_the_inputs_columns_then_the_schemas_fields_then_the_end(tabulate, tmp_path):
    lines = [",id,text,Stars,id", '0,007,"two\nlines",1e5,x', "1,2,a,b,c,d", "2,3,short"]
    settings = {"template": "{text}", "json_schema": Review}
    error = "Its cells number 6, and the header's 5. A cell with a ',' in it must be quoted."
    fields = ["product.name", "product.price", "stars_out", "tags"]
    assert tabulate(lines, **settings) == [
        ["", "id", "text", "Stars", "id", *fields, "finish_reason", "error"],
        ["0", "007", "two\nlines", "1e5", "x", "'=café", "", "4", '["a", "é"]', "stop", ""],
        ["1", "2", "a", "b", "c,d", "", "", "", "", "error", error],
        ["2", "3", "short", "", "", "'=café", "", "4", '["a", "é"]', "stop", ""],
    ]
    assert (tmp_path / "table.csv").read_bytes().startswith(b"\xef\xbb\xbf")
    row = ["0", "007", "two\nlines", "1e5", "x", "=café", None, 4, '["a", "é"]', "stop", None]
    assert tabulate(lines, "table.xlsx", **settings)[1] == row


def test_the_same_records_saved_in_other_ways_give_the_same_table(model, tmp_path):
    saved = [
        b'id,text\n007,"a, b"\n8,\xc3\xa9\n',
        "\ufefftext;;\r\n;;\r\nid;text;\r\n007;a, b;\r\n;;\r\n8;é;".encode(),
        "Export\r\rid\ttext\r007\ta, b\r8\té\r".encode("utf-16"),
        '[{"id": "007", "text": "a, b"}, {"id": 8, "text": "é"}]'.encode(),
    ]
    for number, data in enumerate(saved):
        (tmp_path / "in").write_bytes(data)
        output = tmp_path / f"{number}.jsonl"
        run_job(model, tmp_path / "in", output, table=output.with_suffix(".csv"), template="{TEXT}")
    assert len({path.read_bytes() for path in tmp_path.glob("*.csv")}) == 1
    assert [row[:2] for row in read_table(tmp_path / "0.csv")] == [
        ["id", "text"],
        ["007", "a, b"],
        ["8", "é"],
    ]


def test_a_row_with_too_few_cells_is_told_of(tabulate):
    observer, lines = Silent(), []
    observer.surveyed = lambda survey, tally: lines.append(survey.short_line)
    tabulate(["text,id", "whole,1", "a line", "break,2"], template="{text}", observer=observer)
    assert lines == [3]


def test_every_route_gives_its_answer(tabulate):
    lines = [
        {"prompt": "hi", "answer": "mine"},
        {"url": RESPONSES, "body": {"input": "hi"}},
        {"url": COMPLETIONS, "body": {"prompt": "1", "max_tokens": 1}},
    ]
    header, *rows = tabulate(lines)
    assert header == ["prompt", "answer", "url", "body", "answer_out", "finish_reason", "error"]
    text = json.dumps(ANSWER, ensure_ascii=False)
    assert [row[4:6] for row in rows] == [[text, "stop"], [text, "stop"], ["2", "length"]]


def test_an_answer_that_does_not_fill_the_columns_says_why(tabulate):
    lines = [{"prompt": "hi", "max_tokens": 0}, {"prompt": "hi", "guided_choice": ["7"]}]
    _, cut, other = tabulate(lines, json_schema=Review)
    assert cut[-3:] == ["", "length", "The answer was cut short by the token limit."]
    assert other[-2:] == ["stop", "The answer does not have the schema's fields: 7"]


@pytest.mark.parametrize(
    ("schema", "names"),
    [
        (Tree.model_json_schema(), ["name", "parent"]),
        ({"anyOf": [{"properties": {"a": {}}}, {"properties": {"b": True, "a": {}}}]}, ["a", "b"]),
        ({"properties": {"a": {"anyOf": [{"properties": {"b": {}}}, {"type": "string"}]}}}, ["a"]),
        ({"properties": {"error": {"$ref": "#"}}}, ["error"]),
        ({"type": "array"}, ["answer"]),
        ({"$ref": "#"}, ["answer"]),
        ({}, ["answer"]),
    ],
)
def test_a_schemas_columns(schema, names):
    assert AnswerColumns(schema, []).names[:-2] == names


def test_no_cell_of_a_csv_is_a_formula(tmp_path):
    calls, harmless = (
        ["a;=A1;+$B2", "a\n@SUM(A1)"],
        ["-5", "a\n===", "+1.5e3", "-1,5", "a=b", "a\n- good (I think)"],
    )
    Table(tmp_path / "t.csv", []).write(FORMULAS, [FORMULAS, calls, harmless])
    guarded = ["'" + text.replace("\r", "\r'").replace("\n", "\n'") for text in FORMULAS]
    assert read_table(tmp_path / "t.csv") == [guarded, guarded, ["a;'=A1;'+$B2", "a\n'@SUM(A1)"], harmless]


def test_text_in_a_workbook_is_text(tmp_path):
    texts = [*FORMULAS[:5], "{=1}", "#N/A", "007", "1/2", "TRUE", "http://a.b", "</t></is><f>1</f>", " a "]
    awkward = ["\x1b[0m", "_x0041_", "\0\ud800", 2**60, float("inf"), "🦊" * 20_000]
    Table(tmp_path / "t.xlsx", []).write(texts, [texts, awkward])
    sheet = load_workbook(tmp_path / "t.xlsx").active
    assert [[(cell.value, cell.data_type) for cell in row] for row in sheet[1:2]] == [
        [(t, "s") for t in texts]
    ] * 2
    *escaped, long = (cell.value for cell in sheet[3][:6])
    assert escaped == ["_x001B_[0m", "_x005F_x0041_", "\ufffd\ufffd", str(2**60), "Infinity"]
    assert long == "🦊" * 16_373 + "… [cut to fit a cell]"
    assert b"<f>" not in zipfile.ZipFile(tmp_path / "t.xlsx").read("xl/worksheets/sheet1.xml")


def test_a_workbooks_numbers_and_dates_stay_so(model, tmp_path):
    rows, book = [["id", "n", "day", "ok"], ["007", 1.5, datetime(2024, 2, 1), True]], Workbook()
    for row in rows:
        book.active.append(row)
    book.save(tmp_path / "in.xlsx")
    run_job(model, tmp_path / "in.xlsx", tmp_path / "out", table=tmp_path / "t.xlsx", template="{id}")
    assert [row[:4] for row in read_table(tmp_path / "t.xlsx")] == rows


def test_only_a_table_as_we_wrote_it_is_replaced(tabulate, tmp_path):
    lines = [{"prompt": text} for text in "abc"]

    def refused(name, cause, **settings):
        with pytest.raises(OptionError, match=cause):
            tabulate(lines, name, **settings)

    table = tmp_path / "table.csv"
    table.write_text("mine")
    refused("table.csv", "did not write it")
    assert (table.read_text(), (tmp_path / "out").exists()) == ("mine", False)
    table.unlink()
    tabulate(lines[:1])
    table.chmod(0o600)
    assert (len(tabulate(lines[:2])), table.stat().st_mode & 0o777) == (3, 0o600)

    editor = Silent()
    editor.started = lambda: table.write_text("my notes")
    refused("table.csv", "has changed since", observer=editor)
    assert table.read_text() == "my notes"
    (tmp_path / "link.csv").symlink_to("in")
    refused("link.csv", "is the input or the output")
    refused("table.ods", "must end in .csv or .xlsx")
    refused("missing/table.csv", "folder is missing")
    with pytest.raises(OptionError, match=r"Give --table a \.csv"):
        Table(tmp_path / "t.xlsx", []).check_size(1 << 20, 3)


def test_a_table_that_fails_midway_leaves_the_old_one(tmp_path):
    def rows():
        yield ["new"]
        raise KeyboardInterrupt

    Table(tmp_path / "t.csv", []).write(["a"], [["old"]])
    with pytest.raises(KeyboardInterrupt):
        Table(tmp_path / "t.csv", []).write(["a"], rows())
    assert read_table(tmp_path / "t.csv") == [["a"], ["old"]]
    assert sorted(path.name for path in tmp_path.iterdir()) == [".t.csv.longstride", "t.csv"]


def test_a_dataframe_goes_in_and_comes_out(model):
    frame = pd.DataFrame({"id": ["007", None], "n": [1, 2], "day": [pd.Timestamp("2024-02-01"), pd.NaT]})
    rows = answer_rows(frame.to_dict("records"), "{id} {n} {day}", model=model, json_schema=Review, **QUICK)
    answers = {"product.name": "=café", "product.price": None, "stars": 4, "tags": [["a", "é"]] * 2}
    assert pd.DataFrame(rows).equals(frame.assign(**answers, finish_reason="stop", error=None))
    with pytest.raises(RequestError, match="to_dict"):
        answer_rows(frame, "{id}", model=model)
    with pytest.raises(TypeError, match="max_token"):
        answer_rows([{"prompt": "a"}], model=model, max_token=1)


def test_from_python_a_job_resumes_and_runs_inside_an_event_loop(model, tmp_path):
    async def in_a_notebook(texts):
        files = {"output": tmp_path / "out", "table": tmp_path / "t.csv"}
        return answer_rows(({"prompt": text} for text in texts), model=model, raw=True, **files, **QUICK)

    asyncio.run(in_a_notebook("1"))
    before = (tmp_path / "out").read_bytes()
    assert [row["answer"] for row in asyncio.run(in_a_notebook("12"))] == ["23", "3"]
    assert (tmp_path / "out").read_bytes().startswith(before)
    assert read_table(tmp_path / "t.csv")[1:] == [["1", "23", "stop", ""], ["2", "3", "stop", ""]]
