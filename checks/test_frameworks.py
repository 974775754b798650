"""litellm and LangChain know our context overflow for what it is, so that they can trim or fall back.

They run in a virtual environment of their own: docs/agents.md has the commands.
"""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.cluster.isolation import is_isolated
from tests.server.harness import Server
from tests.support.models import random_model

CLIENTS = Path(__file__).with_name("overflowing_clients.py")
# Without the first, litellm fetches its table of prices as it is imported.
QUIET = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_TELEMETRY": "False", "LANGSMITH_TRACING": "false"}
OVERFLOWS = {"litellm": "ContextWindowExceededError", "langchain": "ContextOverflowError"}


@pytest.fixture(scope="module")
def raised(tmp_path_factory):
    if not (is_isolated() and "LONGSTRIDE_FRAMEWORKS" in os.environ):
        pytest.skip("needs LONGSTRIDE_FRAMEWORKS, and a namespace with only loopback: see docs/agents.md")
    python = Path(os.environ["LONGSTRIDE_FRAMEWORKS"], "bin", "python").absolute()
    home = tmp_path_factory.mktemp("home")
    with Server(random_model(tmp_path_factory.mktemp("model")), "--threads", "1") as server:
        env = QUIET | {"HOME": str(home)}
        subprocess.run([python, CLIENTS, server.url, "raised.json"], cwd=home, env=env, check=True)
    return json.loads((home / "raised.json").read_text())


@pytest.mark.parametrize("mode", ["whole", "streamed"])
@pytest.mark.parametrize("protocol", ["chat", "responses", "messages"])
@pytest.mark.parametrize("framework", OVERFLOWS)
def test_only_a_long_prompt_is_an_overflow(raised, framework, protocol, mode):
    outcomes = raised[f"{framework} {protocol} {mode}"]
    assert outcomes["short"] == []
    assert OVERFLOWS[framework] in outcomes["long"]
