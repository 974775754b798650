import json
import warnings

import pytest

from tests.server.harness import Server
from tests.support.models import chain, random_model, scripted_model
from tests.support.shared import shared_file
from tests.support.tokens import CHATML

# Refuses one role order, and reads a variable and past reasoning, as real templates do.
TEMPLATE = (
    "{% if messages[0].role == 'assistant' %}{{ raise_exception('A user must speak first.') }}{% endif %}"
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\n' + message.content.split('</think>')[-1] + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}"
    "{% if enable_thinking is defined %}{{ '<think>' if enable_thinking else '<think></think>' }}{% endif %}"
    "{% endif %}"
)


@pytest.fixture(autouse=True)
def _quiet_legacy_route():
    """The openai package warns on each call of /v1/completions."""
    warnings.filterwarnings("ignore", "deprecated$", DeprecationWarning)


@pytest.fixture(scope="package")
def model_folder(tmp_path_factory):
    """Random weights, with a BOS and a context of 512."""
    return random_model(tmp_path_factory.mktemp("model"), bos=True, template=TEMPLATE)


@pytest.fixture(scope="package")
def server(model_folder):
    with Server(model_folder, "--threads", "1") as running:
        yield running


@pytest.fixture(scope="package")
def long_folder(tmp_path_factory):
    """A context that takes minutes to fill, for requests that must still be running when a test acts."""
    return random_model(tmp_path_factory.mktemp("long"), max_position_embeddings=1 << 18)


@pytest.fixture(scope="package")
def scripted(tmp_path_factory):
    """No BOS, and a context of 128. A chat's answer is `Hello there`; other scripts follow a raw prompt."""
    table = (
        chain("\n", "Hello", " there")
        | chain("go:", "a ", "b ", "END", " c", " d", " e")
        | chain("split:", "x ", "EN", "D!", " z")
        | chain("red ", "blue ", "red ")
        | chain("bytes:", *"é漢🦊".encode())
        | chain("bad:", "fine", "nan")
    )
    folder = scripted_model(
        tmp_path_factory.mktemp("scripted"),
        table,
        poison=["nan"],
        generation={"do_sample": False},
        template=CHATML,
        max_position_embeddings=128,
    )
    with Server(folder, "--threads", "1", "--weights", "bf16") as running:
        yield running


@pytest.fixture(scope="package")
def validate():
    """Checks data against a named schema of OpenAI's specification."""
    from jsonschema import Draft202012Validator

    text = shared_file("openai/openapi.json").read_text(encoding="utf-8")
    components = json.loads(text, object_hook=_apply_nullable)["components"]
    return lambda data, name: Draft202012Validator(
        {"$ref": f"#/components/schemas/{name}", "components": components}
    ).validate(data)


def _apply_nullable(schema):
    """The specification still uses OpenAPI 3.0's keyword, which JSON Schema does not know."""
    return {"anyOf": [schema, {"type": "null"}]} if schema.get("nullable") is True else schema
