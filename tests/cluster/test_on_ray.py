"""Replicas as users start them: what is refused before Ray starts, and the scenarios of `on_ray.py`.

pytest-xdist starts files with more tests first, which is why the quick ones share this slow file.
"""

import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
import yaml

from longstride import OptionError
from longstride.cluster import build_app, loading
from longstride.cluster.arguments import read_arguments
from longstride.cluster.placement import cores_for, threads_for
from longstride.loading.options import EngineOptions
from tests.cluster.isolation import ISOLATED, run_isolated
from tests.server.harness import COMMAND, TIMEOUT, patched

SCENARIOS = Path(__file__).with_name("on_ray.py")
EXAMPLE = Path(__file__).parents[2] / "examples" / "ray-serve.yaml"


@pytest.fixture(scope="module")
def isolated():
    try:
        subprocess.run([*ISOLATED, "true"], check=True, capture_output=True, timeout=TIMEOUT)
    except (OSError, subprocess.CalledProcessError) as error:
        reason = f"No network namespace can be made with unshare and ip: {getattr(error, 'stderr', error)}"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    return ISOLATED


@pytest.fixture(scope="module")
def outcomes(isolated, tmp_path_factory):
    """Each scenario's faults, and the whole run's output."""
    folder = tmp_path_factory.mktemp("ray")
    arguments = [SCENARIOS, "--basetemp", folder / "run", "--junitxml", folder / "report.xml"]
    result = run_isolated(arguments, capture_output=True, text=True, timeout=600)
    cases = ElementTree.parse(folder / "report.xml").iter("testcase")
    return [(case.get("name"), [fault.tag for fault in case]) for case in cases], result.stdout


@pytest.mark.parametrize("scenario", re.findall(r"^def test_(\w+)", SCENARIOS.read_text(), re.MULTILINE))
def test_on_a_real_cluster(outcomes, scenario):
    cases, output = outcomes
    faults = [faults for name, faults in cases if name.partition("[")[0] == f"test_{scenario}"]
    assert faults, "It did not run, since an earlier one failed."
    assert not any(faults), output


def serve(*arguments, command=COMMAND):
    command = [*command, "serve", *arguments, "--port", "0"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)
    assert "Traceback" not in result.stderr
    return result.returncode, result.stderr.splitlines()[-1]


def test_a_missing_model_is_refused_before_ray_starts(isolated):
    code, line = serve("/no/model", "--replicas", "1", command=[*isolated, *COMMAND])
    assert (code, line.startswith("longstride: There is no folder /no/model")) == (1, True)


def test_a_cluster_that_is_not_there_is_one_line(isolated, tiny_folder):
    flags = ("--replicas", "1", "--ray-address", "127.0.0.1:6379")
    code, line = serve(tiny_folder, *flags, command=[*isolated, *COMMAND])
    assert (code, "Cannot join the Ray cluster at 127.0.0.1:6379: Connection refused" in line) == (1, True)


def test_a_missing_extra_is_named_and_nothing_else_needs_it():
    without = patched("import sys; sys.modules['ray'] = None")
    code, line = serve("/no/model", "--replicas", "2", command=without)
    assert (code, "Install the ray extra" in line) == (2, True)
    assert "There is no folder" in serve("/no/model", command=without)[1]


def test_an_address_needs_replicas():
    assert serve("/no/model", "--ray-address", "auto") == (2, "longstride: --ray-address needs --replicas.")


@pytest.mark.parametrize(
    ("replicas", "address"),
    [(0, None), (1025, None), (1, "local"), (1, "ray://head:10001"), (1, "head"), (1, "")],
)
def test_bad_flags_are_named(replicas, address):
    with pytest.raises(OptionError, match="--replicas" if address is None else "--ray-address"):
        loading.replicas_loader("model", EngineOptions(), replicas, address)


def test_replicas_are_given_whole_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "here").mkdir()
    names = map(loading._from_anywhere, ["here", "here:Q8_0", "owner/name", "owner/name:Q8_0"])
    assert list(names) == [f"{tmp_path}/here", f"{tmp_path}/here:Q8_0", "owner/name", "owner/name:Q8_0"]
    monkeypatch.setattr(loading, "_set_environment", lambda is_private: None)
    monkeypatch.setitem(
        sys.modules, "longstride.cluster.on_ray.launch", SimpleNamespace(launch=lambda *args: args[2])
    )
    options = loading.replicas_loader("model", EngineOptions(draft="here", mmproj="here"), 1, "auto")("")
    assert options.draft == options.mmproj == f"{tmp_path}/here"


@pytest.mark.parametrize(
    ("replicas", "asked", "free", "threads"),
    [
        (2, None, [8], 4),
        (2, None, [8, 3], 4),
        (3, None, [8, 3], 3),
        (2, 2, [3, 2], 2),
        (5, None, [4, 0, 1], 1),
    ],
)
def test_threads_are_the_most_that_fit(replicas, asked, free, threads):
    assert threads_for(replicas, asked, free) == threads


@pytest.mark.parametrize(
    ("replicas", "asked", "free"), [(3, 2, [3, 3]), (3, None, [2]), (1, None, [0]), (1, 1, [])]
)
def test_replicas_that_do_not_fit_are_refused(replicas, asked, free):
    with pytest.raises(OptionError, match=f"Too few CPUs for --replicas {replicas}"):
        threads_for(replicas, asked, free)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"thread": 2}, "no argument 'thread'"),
        ({"port": 80}, "no argument 'port'"),
        ({"threads": "many"}, "'threads' is invalid"),
        ({"threads": 0}, "threads must be"),
        ({"weights": "q3"}, "weights must be"),
        ({"max_queue": 0}, "max-queue must be"),
        ({"api_key": ""}, "API key must be"),
    ],
)
def test_the_builder_names_a_bad_argument(arguments, cause):
    with pytest.raises(OptionError, match=cause):
        build_app(arguments)


def test_the_builder_takes_every_engine_option_and_strings_from_a_command_line():
    given = {"weights": "q4", "threads": "3", "context": "64", "cache_memory": "1GB", "drafters": "lookup"}
    given |= {"draft": "small", "max_draft": "4", "revision": "v1", "kv": "f16"}
    given |= {"disk_cache": "prefixes", "disk_cache_size": "2GB"}
    given |= {"mmproj": "none", "lora": "tuned", "chat_template": "{{ messages }}"}
    assert set(given) == set(vars(EngineOptions()))
    model, options, settings = read_arguments(
        given | {"model": "large", "cors_origin": "*", "max_queue": "9"}
    )
    assert {name: str(value) for name, value in vars(options).items()} == given
    assert (model, options.threads, settings.cors_origins, settings.max_queue) == ("large", 3, ("*",), 9)


def test_the_example_config_names_the_builder_and_its_arguments():
    """`checks/serve_config.py` runs it."""
    [application] = yaml.safe_load(EXAMPLE.read_text())["applications"]
    module, name = application["import_path"].split(":")
    assert getattr(sys.modules[module], name) is build_app
    _, options, settings = read_arguments(application["args"])
    assert (options.threads, options.context, settings.max_queue) == (4, 8192, 256)


@pytest.mark.parametrize(
    ("reserved", "node_cpus", "cores", "threads"),
    [(16, 32, 16, 8), (8, 16, 16, 8), (4, 4, 16, 4), (1, 2, 1, 1)],
)
def test_a_replica_takes_its_share_of_the_physical_cores(reserved, node_cpus, cores, threads):
    assert cores_for(reserved, node_cpus, cores) == threads
