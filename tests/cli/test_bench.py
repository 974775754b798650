"""`longstride bench` reports every figure. What they come to is no matter for a test."""

import json
import math

import pytest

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
