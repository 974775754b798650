"""`longstride bench` reports every figure. What they come to is no matter for a test."""

import json
import math

import pytest

from longstride.benchmark.passes import measure_speeds
from longstride.loading.load import make_engine
from longstride.loading.options import EngineOptions
from tests.support.engine import load
from tests.support.models import random_model


def test_json_holds_every_figure(longstride, tiny_folder):
    code, out, _ = longstride(
        "bench", tiny_folder, "--json", "--rounds", 1, "--weights", "q4", "--threads", 2
    )
    report = json.loads(out)
    assert (code, report["weights"], report["threads"]) == (0, "q4", 2)
    for name in ("prefill_tokens_per_second", "decode_tokens_per_second", "read_limit_bytes_per_second"):
        assert 0 < report[name] < math.inf
    rows = [cost["rows"] for cost in report["passes"]]
    assert rows == sorted(rows) and (rows[0], rows[-1]) == (1, 32)
    assert all(0 < cost["ratio"] < math.inf for cost in report["passes"])


@pytest.mark.parametrize("context", [64, 100])
def test_the_table_fits_a_short_context(longstride, tmp_path, context):
    code, out, err = longstride(
        "bench", random_model(tmp_path, max_position_embeddings=context), "--rounds", 2
    )
    assert (code, err) == (0, "")
    assert all(label in out for label in ("read limit", "prefill", "decode", "rows"))


def test_a_context_too_short_to_measure_is_refused(longstride, tiny_folder):
    code, out, err = longstride("bench", tiny_folder, "--context", 16)
    assert (code, out) == (2, "")
    assert "needs a context of 64 tokens, not 16" in err


def test_at_depth_the_context_is_read_once_and_every_pass_follows_it(tmp_path):
    model = load(random_model(tmp_path, max_position_embeddings=2048), drafters="none")
    engine, spans = make_engine(model, EngineOptions(drafters="none")), []
    run = engine.program.run
    engine.program.run = lambda batch: (spans.extend(batch), run(batch))[1]
    assert measure_speeds(model, engine, 2, 700).depth == 700
    shallow = [span for span in spans if span.chain <= 700]
    assert shallow == spans[: len(shallow)] and sum(len(span.tokens) for span in shallow) <= 700
    assert max(span.chain for span in spans) > 700 + 512


def test_a_depth_beyond_the_context_is_refused(longstride, tiny_folder):
    code, _, err = longstride("bench", tiny_folder, "--depth", 500)
    assert (code, "needs a context of 564 tokens, not 512" in err) == (2, True)
