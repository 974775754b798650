"""A program's named inputs and outputs."""

import numpy as np
import pytest

from longstride.graph import Graph, Program, Span
from longstride.loading.load import pack_model
from longstride.loading.options import EngineOptions
from longstride.loading.recording import open_target, record_passes
from tests.support.engine import all_logits, load
from tests.support.hybrids import HYBRIDS
from tests.support.models import random_model

OPTIONS = EngineOptions(threads=1, drafters="none")
TOKENS = [5, 80, 33, 7, 120, 9]
SPAN = Span(TOKENS, len(TOKENS), (), (0,), 1, window_pages=(0,))
MODELS = {"llama": {}, "gemma4": HYBRIDS["gemma4, shared layers"], "qwen3.5": HYBRIDS["qwen3.5"]}


def rows(program, name):
    return program.outputs[name].array()[: len(TOKENS)]


@pytest.mark.parametrize("config", MODELS.values(), ids=MODELS)
def test_any_layers_state_is_an_output_that_another_program_can_take(tmp_path, config):
    target = open_target(random_model(tmp_path, **config), OPTIONS, False)
    model = target.architecture
    layers = [f"model.layers.{index}" for index in range(len(model.blocks))]
    recording = record_passes(target, None, target.weights, outputs=[*layers, "model.norm"])
    program = pack_model(recording, OPTIONS).program
    assert program.run([SPAN])
    assert np.array_equal(program.logits.array()[0], all_logits(load(tmp_path), TOKENS)[-1])
    assert len({rows(program, name).tobytes() for name in layers}) == len(layers)  # no buffer was reused

    graph = Graph(target.weights, beside=recording.target.graph)
    graph.outputs["normed"] = model.norm(graph, graph.input("state", model.hidden), "model.norm")
    norm = Program(graph, program.runtime, pages=0, max_rows=len(TOKENS), beside=program)
    assert norm.run([SPAN], {"state": rows(program, layers[-1])})
    assert np.array_equal(rows(norm, "normed"), rows(program, "model.norm"))
    with pytest.raises(ValueError, match="reshape"):
        norm.run([SPAN], {"state": rows(program, layers[-1])[:1]})


def test_a_span_without_its_window_pages_is_refused(tmp_path):
    program = load(random_model(tmp_path, **MODELS["gemma4"])).program
    with pytest.raises(ValueError, match="page table is too short"):
        program.run([SPAN._replace(window_pages=())])
