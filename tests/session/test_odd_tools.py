"""A tool that is not strict is answered whatever its schema, by any door and under the real templates."""

import json

import pytest

from longstride import RequestError
from longstride.protocols.body import parse_json
from longstride.protocols.chat import ChatBody
from longstride.protocols.python import chat_query
from longstride.session.prompt import make_requests
from tests.support.engine import load
from tests.support.grammars import record
from tests.support.models import random_model
from tests.support.shared import shared_file

TEMPLATES = ["Qwen3.5-4B", "google-gemma-4-31B-it"]  # one prints a schema, and the other walks it
HI = [{"role": "user", "content": "Hi."}]


@pytest.fixture(scope="module", params=TEMPLATES)
def model(request, tmp_path_factory):
    template = shared_file(f"templates/{request.param}.jinja").read_text()
    folder = random_model(
        tmp_path_factory.mktemp("model"), bos=True, template=template, max_position_embeddings=1 << 16
    )
    return load(folder, drafters="none")


def nested(levels, inner):
    for _ in range(levels):
        inner = {"type": "object", "properties": {"a": inner}}
    return inner


def tools(schema, **options):
    return [{"type": "function", "function": {"name": "f", "parameters": schema, **options}}]


def prompts(model, messages, **fields):
    """The prompt over HTTP and from Python."""
    body = ChatBody.read(parse_json(json.dumps({"messages": messages, **fields}).encode()))
    queries = body.query(), chat_query(messages, None, fields)
    return [model.tokenizer.decode(make_requests(model, query)[0].prompt) for query in queries]


def test_a_schema_of_any_depth_is_shown_unless_it_is_strict(model):
    for levels in (35, 300):
        schema = nested(levels, {"const": "BOTTOM"})
        over_http, from_python = prompts(model, HI, tools=tools(schema))
        assert "BOTTOM" in over_http and over_http == from_python
        with pytest.raises(RequestError, match="in tool 'f', its schema is nested more than 64 levels"):
            prompts(model, HI, tools=tools(schema, strict=True))


@pytest.mark.parametrize("levels", [6, 30])
def test_definitions_that_add_up_to_a_great_depth(model, levels):
    definitions = {f"d{n}": nested(levels, {"$ref": f"#/$defs/d{n + 1}"}) for n in range(8)}
    schema = record(top={"$ref": "#/$defs/d0"}) | {"$defs": definitions | {"d8": {"const": "BOTTOM"}}}
    assert "BOTTOM" in prompts(model, HI, tools=tools(schema))[0]


@pytest.mark.parametrize("spell", [json.dumps, dict])
def test_deep_arguments_in_a_history(model, spell):
    for levels in (48, 300):
        calls = [{"id": "a", "function": {"name": "f", "arguments": spell(nested(levels, "BOTTOM"))}}]
        assert "BOTTOM" in prompts(model, [*HI, {"role": "assistant", "tool_calls": calls}, *HI])[0]
