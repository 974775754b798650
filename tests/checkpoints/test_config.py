import re

import pytest

from longstride.checkpoints import Config
from longstride.errors import ModelError


def test_values_come_back_typed():
    values = {"size": 8, "window": 4096.0, "theta": 10000, "tied": False, "kind": "llama", "names": ["a"]}
    config = Config(values | {"eos": [0, 2], "bos": 1, "zero": 0}, "config.json")
    assert (
        repr([config.integer("size"), config.integer("window"), config.number("theta")])
        == "[8, 4096, 10000.0]"
    )
    assert (config.flag("tied", True), config.text("kind"), config.texts("names")) == (False, "llama", ["a"])
    assert (config.integers("eos"), config.integers("bos")) == ([0, 2], [1])
    assert config.integer("zero", minimum=0) == config.number("zero", minimum=0) == config.get("zero") == 0


@pytest.mark.parametrize("values", [{}, {"key": None}])
def test_null_is_absent(values):
    config = Config(values, "config.json")
    assert "key" not in config
    assert (config.integer("key", 3), config.number("key", 0.5), config.text("key", "x")) == (3, 0.5, "x")
    assert [config.integer("key", None), config.texts("key"), config.get("key")] == [None] * 3
    assert (config.flag("key", True), config.integers("key"), list(config.section("key"))) == (True, [], [])
    for getter in (config.integer, config.number, config.text):
        with pytest.raises(ModelError, match=r"config\.json: 'key' is missing"):
            getter("key")


BAD_VALUES = {
    "integer": [True, 0, 2**31, 1.5, "8", float("nan"), float("inf")],
    "integers": ["2", [1, None], [True], -1],
    "number": [True, 0, -1.0, "1", float("nan"), float("inf"), 10**400],
    "flag": [1, "true"],
    "text": [3, ["a"]],
    "texts": ["a", ["a", 1]],
    "section": [[], "a"],
}


@pytest.mark.parametrize("getter", BAD_VALUES)
def test_bad_value_names_file_and_key(getter):
    for value in BAD_VALUES[getter]:
        section = Config({"rope": {"key": value}}, "config.json").section("rope")
        with pytest.raises(ModelError, match=r"config\.json: 'rope\.key' must be"):
            getattr(section, getter)("key", *([False] if getter == "flag" else []))


def test_byte_order_mark_is_tolerated(tmp_path):
    (tmp_path / "config.json").write_text('{"size": 4}', encoding="utf-8-sig")
    assert Config.read(tmp_path / "config.json").integer("size") == 4


@pytest.mark.parametrize(
    "content", [b"", b'{"a": ', b"[1]", b"\xff\xfe", pytest.param(b"[" * 10**5, id="deep")]
)
def test_broken_json_names_the_file(tmp_path, content):
    path = tmp_path / "config.json"
    path.write_bytes(content)
    with pytest.raises(ModelError, match=re.escape(str(path))):
        Config.read(path)
