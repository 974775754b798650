"""Coding agents, as installed, each make a tool round trip against a real server. See docs/agents.md."""

import json
import os
import shutil
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from tests.cluster.isolation import is_isolated
from tests.server.prompts import PromptServer
from tests.server.reader import TEMPLATES, WORD, reader_model

CONTEXT = 1 << 18
TASK = "Which word is in note.txt?"


@dataclass(frozen=True)
class Agent:
    """In `env` and `files`, URL stands for the server's address. In `arguments`, NOTE is the file's path."""

    package: str
    version: str
    command: list[str]
    tool: str
    arguments: dict[str, str]
    env: dict[str, str] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)  # by their paths in the home folder


CODEX_CONFIG = f"""
model = "longstride"
model_provider = "longstride"
model_context_window = {CONTEXT}
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false

[model_providers.longstride]
name = "Longstride"
base_url = "URL/v1"
"""
QWEN_SETTINGS = {
    "privacy": {"usageStatisticsEnabled": False},
    "telemetry": {"enabled": False},
    "general": {"enableAutoUpdate": False},
}
OPENCODE_CONFIG = {
    "model": "longstride/local",
    "provider": {
        "longstride": {
            "npm": "@ai-sdk/openai-compatible",
            "options": {"baseURL": "URL/v1", "apiKey": "unused"},
            "models": {"local": {"limit": {"context": CONTEXT, "output": 8192}}},
        }
    },
    "autoupdate": False,
    "share": "disabled",
}


def pi(api, address):
    provider = {
        "baseUrl": address,
        "api": api,
        "apiKey": "unused",
        "models": [{"id": "local", "contextWindow": CONTEXT}],
    }
    return Agent(
        "@earendil-works/pi-coding-agent",
        "1.11.0",
        ["pi", "--provider", "longstride", "--model", "local", "--print"],
        "read",
        {"path": "NOTE"},
        {"PI_OFFLINE": "1", "PI_TELEMETRY": "0"},
        {".pi/agent/models.json": json.dumps({"providers": {"longstride": provider}})},
    )


AGENTS = {
    "codex": Agent(
        "@openai/codex",
        "0.177.3",
        ["codex", "exec", "--skip-git-repo-check"],
        "exec_command",
        {"cmd": "cat NOTE"},
        files={".codex/config.toml": CODEX_CONFIG},
    ),
    "codex-default": Agent(
        "@openai/codex",
        "0.177.3",
        ["codex", "exec", "--skip-git-repo-check"],
        "exec",
        {"input": 'text((await tools.exec_command({cmd: "cat NOTE"})).output)'},
        {"CODEX_API_KEY": "unused"},
        files={
            ".codex/config.toml": """
openai_base_url = "URL/v1"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
"""
        },
    ),
    "qwen-code": Agent(
        "@qwen-code/qwen-code",
        "0.24.4",
        ["qwen"],
        "read_file",
        {"file_path": "NOTE"},
        {"OPENAI_BASE_URL": "URL/v1", "OPENAI_API_KEY": "unused", "OPENAI_MODEL": "longstride"},
        {".qwen/settings.json": json.dumps(QWEN_SETTINGS)},
    ),
    "opencode": Agent(
        "opencode-ai",
        "1.19.5",
        ["opencode", "run"],
        "read",
        {"filePath": "NOTE"},
        {"OPENCODE_DISABLE_MODELS_FETCH": "1"},
        {".config/opencode/opencode.json": json.dumps(OPENCODE_CONFIG)},
    ),
    "pi": pi("openai-completions", "URL/v1"),
    "pi-responses": pi("openai-responses", "URL/v1"),
    "pi-messages": pi("anthropic-messages", "URL"),
}


@pytest.fixture(scope="module")
def modules():
    """The folder that npm installed the agents in."""
    if not (is_isolated() and "LONGSTRIDE_AGENTS" in os.environ):
        pytest.skip("needs LONGSTRIDE_AGENTS, and a namespace with only loopback: see docs/agents.md")
    return Path(os.environ["LONGSTRIDE_AGENTS"], "node_modules").resolve()


def run(agent, modules, url, home, work):
    """Runs the agent with nothing of the user's: no settings, no keys and no environment."""
    for name, text in agent.files.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(text.replace('"URL', f'"{url}'))
    path = os.pathsep.join([str(modules / ".bin"), str(Path(shutil.which("node")).parent), os.defpath])
    env = {name: value.replace("URL", url) for name, value in agent.env.items()}
    return subprocess.run(
        [*agent.command, TASK],
        cwd=work,
        env=env | {"PATH": path, "HOME": str(home)},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=90,
    )


@pytest.mark.parametrize("call_format", TEMPLATES)
@pytest.mark.parametrize("name", AGENTS)
def test_a_round_trip(modules, tmp_path, name, call_format):
    agent = AGENTS[name]
    assert json.loads((modules / agent.package / "package.json").read_text())["version"] == agent.version
    home, work = tmp_path / "home", tmp_path / "work"
    work.mkdir()
    (work / "note.txt").write_text(f"{WORD}\n")
    arguments = {key: value.replace("NOTE", str(work / "note.txt")) for key, value in agent.arguments.items()}
    model = reader_model(tmp_path / "model", call_format, {agent.tool: arguments}, CONTEXT)

    with PromptServer(model, "--weights", "bf16") as server:
        done = run(agent, modules, server.url, home, work)
        statuses = {key.split(":")[-1] for key in server.metrics() if key.startswith("requests_total:")}
        turns = [prompt for prompt in server.prompts() if f'"name": "{agent.tool}"' in prompt.text]

    assert (done.returncode, done.stdout.split()[-1:], statuses) == (0, [WORD], {"200"}), done.stderr
    first, second = turns  # an agent may also ask for a title, without tools
    assert WORD not in first.text
    assert WORD in second.text.partition("</tool_call><|im_end|>")[2].partition("<tool_response>")[2]
    assert second.cached >= first.length
